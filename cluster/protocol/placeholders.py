"""An image's placeholder: which tokens of the prompt it replaces, and with what. vLLM calls these prompt updates.

They do not depend on the rest of the prompt, which is why vLLM's processor cache can keep them for each image.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from msgspec import Struct, msgpack


class _Replacement(Struct, array_like=True):
    mode: str
    target: list[int]
    runs: list[tuple[int, int]]  # a token, and how often it repeats


def pack_placeholder(processor: Any, updates: Sequence[Any]) -> bytes | None:
    """There is none if the model finds the image's place with code of its own, and not by tokens."""
    packed = []
    for update in updates:
        as_first_image = processor._recompute_cached_prompt_update(update, 0)
        if not isinstance(as_first_image.target, list):
            return None
        runs = [(token, len(list(run))) for token, run in groupby(as_first_image.content.full)]
        packed.append(_Replacement(as_first_image.mode.value, as_first_image.target, runs))
    return msgpack.encode(packed)


def count_tokens_of(placeholder: bytes) -> int:
    """An image may have several replacements, of which one is made."""
    replacements = msgpack.decode(placeholder, type=list[_Replacement])
    return max((sum(count for _, count in each.runs) for each in replacements), default=0)


def expand_placeholders(
    processor: Any, tokens: list[int], placeholders: Sequence[bytes]
) -> tuple[list[int], list[tuple[int, int]]]:
    """Returns the prompt as the engine gets it, and the offset and length of each image in it."""
    updates = [_unpack(processor, placeholder, place) for place, placeholder in enumerate(placeholders)]
    expanded, found = processor._apply_prompt_updates(processor._postprocess_prompt(tokens), {"image": updates})
    spans = {each.item_idx: (each.start_idx, each.length) for each in found.get("image", ())}
    if len(spans) != len(placeholders):
        raise ValueError("The prompt has no place for one of its images.")
    return expanded, [spans[place] for place in range(len(placeholders))]


def _unpack(processor: Any, placeholder: bytes, place: int) -> list[Any]:
    from vllm.multimodal.processing.processor import PromptUpdateDetails, ResolvedPromptUpdate, UpdateMode

    updates = []
    for packed in msgpack.decode(placeholder, type=list[_Replacement]):
        tokens: list[int] = []
        for token, count in packed.runs:
            tokens += [token] * count
        update = ResolvedPromptUpdate("image", 0, UpdateMode(packed.mode), packed.target, PromptUpdateDetails(tokens))
        updates.append(processor._recompute_cached_prompt_update(update, place))
    return updates
