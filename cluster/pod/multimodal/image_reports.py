"""Answers a router's questions about a request's images, once vLLM has fetched and processed them."""

from typing import Any

from cluster.compat.placeholders import pack_placeholder
from cluster.compat.presence import replace_name
from cluster.pod.front import current_request
from cluster.pod.tracker import TrackedRequest
from cluster.protocol.images import HeldImage


def report_images(renderer: Any) -> None:
    """The answers are left in the tracked request, since this runs on one of the renderer's threads."""
    processor = renderer.mm_processor

    def process_and_note(*args: Any, **options: Any) -> Any:
        result = process(*args, **options)
        if tracked := current_request.get():
            _note(tracked, processor, result)
        return result

    process = replace_name(processor, "_cached_apply_hf_processor", process_and_note)


def _note(tracked: TrackedRequest, processor: Any, result: Any) -> None:
    names, updates = result.hashes.get("image", ()), result.prompt_updates.get("image", ())
    for question in tracked.hints.images:
        if question.place < len(names) and (placeholder := pack_placeholder(processor, updates[question.place])):
            image = HeldImage(names[question.place], placeholder)
            if image.checksum != question.checksum:
                tracked.images[question.source] = image
