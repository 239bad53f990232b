"""Makes a dry run note a prompt's images, where vLLM would fetch, decode and process them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from cluster.config.patching import replace_name
from cluster.config.vllm_app import carry_context
from cluster.prefix.keys import GivenImage
from cluster.protocol.images import image_options

NO_DOMAINS = ["invalid"]  # a dry run's `allowed_media_domains`
IMAGES_KEY = "warmpod_images"  # in the prompt that the engine is given


def capture_images(renderer: Any) -> None:
    """The engine is then given the text's tokens, with each image's mark not yet expanded.

    vLLM has no way to render a prompt without processing its images, not even in its render server.
    """

    async def note_images_async(*args: Any, **options: Any) -> dict[str, Any]:
        return _note_images(*args, **options)

    _load_nothing()
    carry_context(renderer)
    replace_name(renderer, "_process_multimodal", _note_images)
    replace_name(renderer, "_process_multimodal_async", note_images_async)


def _note_images(
    tokens: list[int],
    media: dict[str, list[str | None]],
    mm_uuids: dict[str, list[str | None]] | None,
    mm_processor_kwargs: dict[str, Any] | None,
    media_io_kwargs: dict[str, Any] | None = None,
    **_: Any,
) -> dict[str, Any]:
    urls = media.get("image", [])
    if media.keys() != {"image"} or not all(isinstance(url, str | None) for url in urls):
        raise ValueError("Only images that come as files can be followed.")
    uuids = (mm_uuids or {}).get("image") or [None] * len(urls)
    options = image_options(mm_processor_kwargs, media_io_kwargs)
    images = [GivenImage(url, uuid, options, not mm_processor_kwargs) for url, uuid in zip(urls, uuids, strict=True)]
    return {"type": "token", "prompt_token_ids": tokens, IMAGES_KEY: images}


@cache
def _load_nothing() -> None:
    """vLLM cannot parse a chat without fetching its media. For a dry run, its two loaders return the URL itself."""
    from vllm.multimodal.media.connector import MediaConnector

    def load(connector: Any, url: str, *args: Any, **options: Any) -> Any:
        return url if connector.allowed_media_domains == NO_DOMAINS else really_load(connector, url, *args, **options)

    async def load_async(connector: Any, url: str, *args: Any, **options: Any) -> Any:
        if connector.allowed_media_domains == NO_DOMAINS:
            return url
        return await really_load_async(connector, url, *args, **options)

    really_load: Callable[..., Any] = replace_name(MediaConnector, "load_from_url", load)
    really_load_async: Callable[..., Any] = replace_name(MediaConnector, "load_from_url_async", load_async)
