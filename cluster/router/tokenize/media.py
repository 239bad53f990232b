"""Finds the images, audio and video in a request's body, and puts short stand-ins in their place."""

import hashlib
import re
from collections.abc import Callable
from operator import is_not
from typing import Any

from msgspec import json

TEXT_TYPES = {"text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking", "reasoning_text"}
# It fits a part's type or one of its fields, as in `input_audio` or `video_url`. Any other part is left to vLLM.
MEDIA_NAME = re.compile(r"image|audio|video|_embeds$|_url$")
MESSAGE_LISTS = ("messages", "input")
Body = dict[str, Any]
Part = dict[str, Any]


def set_images_aside(body: Body) -> tuple[Body, dict[str, str]]:
    """Puts a hash in place of each image's URL, which can be megabytes. Also returns the URLs, by their hashes."""
    urls: dict[str, str] = {}

    def shorten(part: Part) -> Part:
        if not (url := url_of(part)):
            return part
        urls[short := hash_url(url)] = url
        if part.get("type") == "image":
            return part | {"source": {"type": "url", "url": short}}
        if isinstance(part["image_url"], dict):
            return part | {"image_url": part["image_url"] | {"url": short}}
        return part | {"image_url": short}

    name, messages = _messages(body)
    shortened = [_change_parts(message, shorten) for message in messages]
    return body | {name: shortened} if urls else body, urls


def without_media(body: Body, stand_in: str, keep_images: bool = False) -> tuple[Body, int | None]:
    """Puts the text `stand_in` in place of each media part.

    Also returns a hash of the messages up to the first one with media, which later turns of the chat share, or None.
    """
    name, messages = _messages(body)
    text = {"type": "input_text" if name == "input" else "text", "text": stand_in}

    def to_text(part: Part) -> Part:
        return text if _is_media(part) and not (keep_images and _is_image(part)) else part

    cleaned = [_change_parts(message, to_text) for message in messages]
    for index, message in enumerate(messages):
        if cleaned[index] is not message:
            digest = hashlib.sha256(json.encode(messages[: index + 1])).digest()
            return body | {name: cleaned}, int.from_bytes(digest[:8])
    return body, None


def url_of(part: Part) -> str | None:
    """An image's URL in any of the chat APIs. vLLM makes a data URL of the bytes that Anthropic's API takes."""
    if not _is_image(part):
        return None
    url = part.get("source" if part.get("type") == "image" else "image_url")
    if isinstance(url, dict) and url.get("type") == "base64":
        return f"data:{url.get('media_type')};base64,{url.get('data')}"
    if isinstance(url, dict):
        url = url.get("url")
    return url if isinstance(url, str) else None


def hash_url(url: str) -> str:
    return hashlib.sha256(url.encode(errors="surrogatepass")).hexdigest()


def _is_media(part: Part) -> bool:
    kind = str(part.get("type"))
    return kind not in TEXT_TYPES and any(map(MEDIA_NAME.search, [kind, *part]))


def _is_image(part: Part) -> bool:
    return part.get("type") == "image" or ("image_url" in part and str(part.get("type")) not in TEXT_TYPES)


def _messages(body: Body) -> tuple[str, list[Any]]:
    for name in MESSAGE_LISTS:
        messages = body.get(name)
        if isinstance(messages, list) and messages and isinstance(messages[0], dict):
            return name, messages
    return "", []


def _change_parts(holder: Any, change: Callable[[Part], Part]) -> Any:
    """Returns the same object if no part changes. A tool's result holds parts too."""
    for name in ("content", "output"):
        parts = holder.get(name) if isinstance(holder, dict) else None
        if isinstance(parts, list):
            changed = [_change_parts(change(part), change) if isinstance(part, dict) else part for part in parts]
            if any(map(is_not, changed, parts)):
                return holder | {name: changed}
    return holder
