"""Names each media item for its tenant alone, and answers a router's questions about a request's images.

vLLM keys its processor cache and its encoder cache by an item's name, with no salt. Left to itself it takes a client's
`uuid` for the name, so one tenant could read or replace another's image.
"""

import secrets
from typing import Any

from vllm.multimodal.processing.inputs import ProcessorInputs

from cluster.config.patching import replace_name
from cluster.config.vllm_app import carry_context
from cluster.pod.front import current_request
from cluster.pod.tracker import TrackedRequest
from cluster.protocol.images import HeldImage, image_options, media_name, name_by_content, name_by_uuid
from cluster.protocol.placeholders import pack_placeholder


def name_media_by_tenant(renderer: Any) -> None:
    def get_names(inputs: Any, *args: Any, **options: Any) -> dict[str, list[str]]:
        tenant = _current_tenant()
        hashes = get_hashes(inputs, *args, **options)
        names = {modality: [media_name("item", tenant, each) for each in hashes[modality]] for modality in hashes}
        if "image" in names:
            names["image"] = _image_names(inputs, tenant, names["image"])
        return names

    carry_context(renderer)
    get_hashes = replace_name(ProcessorInputs, "get_mm_hashes", get_names)


def _current_tenant() -> str | None:
    """Work that cannot be traced to a request shares nothing."""
    tracked = current_request.get()
    return tracked.hints.scheduler_hints.tenant if tracked else secrets.token_hex(16)


def _image_names(inputs: Any, tenant: str | None, other_names: list[str]) -> list[str]:
    """The names that a router can work out too. An image with neither a uuid nor a file keeps its other name."""
    options = image_options(inputs.hf_processor_mm_kwargs, inputs.media_io_kwargs)
    items = inputs.mm_data_items["image"].get_all_items_for_hash()
    uuids = (inputs.mm_uuid_items or {}).get("image") or [None] * len(items)
    names = []
    for item, uuid, other_name in zip(items, uuids, other_names, strict=True):
        if uuid is not None:
            names.append(name_by_uuid(tenant, options, uuid))
        elif file := getattr(item, "original_bytes", None):
            names.append(name_by_content(tenant, options, file))
        else:
            names.append(other_name)
    return names


def report_images(renderer: Any) -> None:
    """vLLM's render routes would fetch each image again. The answers are left in the tracked request, by a thread."""
    processor = renderer.mm_processor

    def process_and_note(*args: Any, **options: Any) -> Any:
        result = process(*args, **options)
        if tracked := current_request.get():
            _note(tracked, processor, result)
        return result

    process = replace_name(processor, "_cached_apply_hf_processor", process_and_note)


def _note(tracked: TrackedRequest, processor: Any, result: Any) -> None:
    names = result.hashes.get("image", ())
    updates = result.prompt_updates.get("image", ())
    for question in tracked.hints.images:
        if question.place < len(names) and (placeholder := pack_placeholder(processor, updates[question.place])):
            image = HeldImage(names[question.place], placeholder)
            if image.checksum != question.checksum:
                tracked.images[question.source] = image
