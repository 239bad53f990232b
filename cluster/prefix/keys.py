"""Prompts to cache keys, as vLLM's `get_request_block_hasher` makes them (v1/core/kv_cache_utils.py)."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.prefix.layout import Scheme


class Media(NamedTuple):
    """The tokens of a prompt that stand for an image."""

    offset: int
    length: int
    name: str


class GivenImage(NamedTuple):
    """An image as a request gives it."""

    url: str | None
    uuid: str | None
    options: str  # a hash of the request's options for loading and processing it
    usual_processing: bool  # the request has no options for the processor


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    salt: str | None = None
    lora: tuple[str, str] | None = None  # name and path
    media: tuple[Media, ...] = ()  # in the order of their offsets


@dataclass
class Call:
    """One prompt, as the engine would get it."""

    prompt: Prompt
    reads_cache: bool
    text_digest: str = ""  # set if the tokens are a text's, and a pod with the same tokenizer can take them
    images: Sequence[GivenImage] = ()  # the tokens hold only a mark for each


def clients_salt(salt: str | None) -> str | None:
    """vLLM refuses an @ on the routes that routers serve. An external pod's old clients can reach others."""
    return hashlib.sha256(salt.encode(errors="replace")).hexdigest() if salt and "@" in salt else salt


def tenants_salt(tenant: str | None, salt: str | None) -> str | None:
    """No `clients_salt` has an @, so none can pass for a tenant's."""
    return salt if tenant is None else f"{tenant}@{salt or ''}"


def engine_salt(tenant: str | None, salt: str | None, own_connector: bool) -> str | None:
    """An operator's own connector may count on vLLM's rules for a salt. LMCache kills the engine over an @."""
    salt = tenants_salt(tenant, salt)
    if salt and own_connector:
        return hashlib.sha256(salt.encode()).hexdigest()
    return salt


def adapters_salt(digest: str | None, salt: str | None) -> str | None:
    """`digest` is that of the content of the request's adapter."""
    return salt if digest is None else f"{digest}@{salt or ''}"


def short_key(block_hash: bytes | int) -> int:
    """The last 8 bytes, which is how vLLM's events give a hash."""
    return block_hash if isinstance(block_hash, int) else int.from_bytes(block_hash[-8:])


def prompt_keys(prompt: Prompt, scheme: Scheme, digest: Callable[[object], bytes]) -> list[int]:
    """`digest` is vLLM's `sha256_cbor`. The chain is ours, so that one router can serve pods of several releases."""
    return list(map(short_key, chain_hashes(prompt, scheme, digest, scheme.root)))


def chain_hashes(prompt: Prompt, scheme: Scheme, digest: Callable[[object], bytes], parent: bytes) -> list[bytes]:
    tokens = prompt.tokens
    unit = scheme.unit_tokens
    lookahead = scheme.lookahead_tokens
    lora = prompt.lora and (("lora", *prompt.lora) if scheme.tagged else prompt.lora[0])
    salt = prompt.salt and (("cache_salt", prompt.salt) if scheme.tagged else prompt.salt)
    every_unit = tuple(filter(None, [lora]))
    first_unit = tuple(filter(None, [lora, salt]))
    tag = ("mm",) if scheme.tagged else ()
    hashes = []
    for end in range(unit, len(tokens) - lookahead + 1, unit):
        extra: object = (first_unit if end == unit else every_unit) or None
        if prompt.media and (media := media_between(prompt.media, end - unit, end + lookahead)):
            salts = [salt] if salt and end == unit else []
            extra = (*every_unit, *((*tag, item.name, item.offset) for item in media), *salts)
        if lookahead:
            extra = (extra, *tokens[end : end + lookahead])
        parent = digest((parent, tuple(tokens[end - unit : end]), extra))
        hashes.append(parent)
    return hashes


def media_between(media: Sequence[Media], start: int, end: int) -> tuple[Media, ...]:
    """Those that overlap these tokens, with their offsets counted from `start`."""
    overlapping = (item for item in media if item.offset < end and start < item.offset + item.length)
    return tuple(Media(item.offset - start, item.length, item.name) for item in overlapping)


def probes_of(scheme: Scheme, digest: Callable[[object], bytes]) -> tuple[int, ...]:
    return tuple(prompt_keys(prompt, scheme, digest)[-1] for prompt in probe_prompts(scheme))


def probe_prompts(scheme: Scheme) -> list[Prompt]:
    """A pod publishes its engine's last key for each of these. A router that gets other keys does not predict it."""
    tokens = [token % 97 for token in range(2 * scheme.unit_tokens + scheme.lookahead_tokens)]
    return [Prompt(tokens), Prompt(tokens, salt="salt"), Prompt(tokens, salt="salt", lora=("name", "path"))]
