"""How pods and routers name an image, and how a pod tells routers what one held."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

NAME_DIGITS = 32


class HeldImage(Struct, frozen=True, gc=False):
    name: str  # as it goes into the cache keys
    placeholder: bytes  # the tokens that stand for it, packed by `cluster.protocol.placeholders`

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.name.encode() + self.placeholder)


class ImageQuestion(Struct, array_like=True):
    """The pod reports this image, unless the router already has a report with the right checksum."""

    place: int  # among the prompt's images
    source: str  # the router's hash of the URL or uuid, the tenant and the settings
    checksum: int | None = None


def media_name(*factors: object) -> str:
    text = json.dumps(factors, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:NAME_DIGITS]


def image_options(processor_options: Mapping[str, Any] | None, loader_options: Mapping[str, Any] | None) -> str:
    """Takes a request's `mm_processor_kwargs` and `media_io_kwargs`. It is empty if neither bears on images."""
    options = [processor_options or {}, (loader_options or {}).get("image") or {}]
    return media_name(*options) if any(options) else ""


def name_by_uuid(tenant: str | None, options: str, uuid: str) -> str:
    return media_name("uuid", tenant, options, uuid)


def name_by_content(tenant: str | None, options: str, file: bytes) -> str:
    """Unlike vLLM's own name, it is the same in each release, and needs no decoding."""
    return media_name("content", tenant, options, hashlib.sha256(file).hexdigest())
