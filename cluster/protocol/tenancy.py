"""Whose cache an entry is, and what a purge covers.

A purge gives its tenant a new salt, so that nothing older can be found. Entries outside the device carry a tag of their
tenant and salt in their names, by which the older ones are then deleted.
"""

import hashlib
from collections.abc import Mapping

DEFAULT_TENANT = "(default)"  # of requests with the API key, the admin key or no key; no tenant can have this name
NAME_BYTES = 8
TIME_BYTES = 6
TAG_BYTES = NAME_BYTES + TIME_BYTES


def cache_tenant(tenant: str | None, purged_at_ms: int) -> str | None:
    """What salts a tenant's cache."""
    return f"{tenant or ''}#{purged_at_ms}" if purged_at_ms else tenant


def tenant_name(tenant: str | None) -> str:
    """It takes a `cache_tenant` too."""
    return (tenant or "").partition("#")[0] or DEFAULT_TENANT


def owner_tag(tenant: str | None) -> bytes:
    """Of a `cache_tenant`."""
    purged_at_ms = (tenant or "").partition("#")[2]
    return _name_tag(tenant_name(tenant)) + int(purged_at_ms or 0).to_bytes(TIME_BYTES)


class Purges:
    def __init__(self, times_ms: Mapping[str, int]) -> None:
        """It takes the time of each tenant's last purge."""
        self.latest_ms = max(times_ms.values(), default=0)
        self._times_ms = {_name_tag(name): time_ms for name, time_ms in times_ms.items()}

    def cover(self, tag: bytes) -> bool:
        return int.from_bytes(tag[NAME_BYTES:]) < self._times_ms.get(tag[:NAME_BYTES], 0)


def _name_tag(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:NAME_BYTES]
