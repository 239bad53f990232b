"""Finds the images, audio and video in a request's body, and puts short stand-ins in their place."""

import hashlib
import re
from collections.abc import Callable
from operator import is_not
from typing import Any, NamedTuple

from msgspec import json

TEXT_TYPES = {"text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking", "reasoning_text"}
# It fits a part's type or one of its fields, as in `input_audio` or `video_url`. Any other part is left to vLLM.
MEDIA_NAME = re.compile(r"image|audio|video|_embeds$|_url$", re.MULTILINE)
MESSAGE_LISTS = ("messages", "input")
Body = dict[str, Any]
Part = dict[str, Any]


class WithoutMedia(NamedTuple):
    body: Body  # the same object, if it had none
    urls: dict[str, str]  # of the images that are kept, by their hashes
    media_hash: int | None  # of the messages up to the first with a stand-in, which later turns of the chat share


def without_media(body: Body, stand_in: str, keep_images: bool = False) -> WithoutMedia:
    """Puts the text `stand_in` in place of each media part. A kept image gets a hash for its URL, which can be long."""
    name, messages = _messages(body)
    text = {"type": "input_text" if name == "input" else "text", "text": stand_in}
    urls: dict[str, str] = {}
    needs_stand_in = False

    def change(part: Part) -> Part:
        nonlocal needs_stand_in
        if not _is_media(part):
            return part
        if not (keep_images and _is_image(part)):
            needs_stand_in = True
            return text
        if not (url := url_of(part)):
            return part
        urls[short := hash_url(url)] = url
        return _with_url(part, short)

    changed = []
    media_hash = None
    for message in messages:
        changed.append(_change_parts(message, change))
        if needs_stand_in and media_hash is None:
            digest = hashlib.sha256(json.encode(messages[: len(changed)])).digest()
            media_hash = int.from_bytes(digest[:8])
    return WithoutMedia(body | {name: changed} if urls or needs_stand_in else body, urls, media_hash)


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


def _with_url(image: Part, url: str) -> Part:
    if image.get("type") == "image":
        return image | {"source": {"type": "url", "url": url}}
    if isinstance(image["image_url"], dict):
        return image | {"image_url": image["image_url"] | {"url": url}}
    return image | {"image_url": url}


def _is_media(part: Part) -> bool:
    kind = str(part.get("type"))
    return kind not in TEXT_TYPES and bool(MEDIA_NAME.search("\n".join([kind, *part])))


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
