"""What one engine holds in one tier, counted from its events."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from cluster.prefix.layout import Layout

DEVICE, HOST = TIERS = range(2)  # a pod's own; the shared store belongs to none
Key = Annotated[int, Meta(ge=0)]  # 64 bits of a hash


class Change(Struct, array_like=True):
    """Keys that became, or stopped being, usable in one of a layout's groups."""

    group: int
    added: list[Key]
    removed: list[Key]
    tier: int = DEVICE


class Holdings:
    """vLLM announces each physical copy of a block, and a key is usable while any copy lives. So copies are counted."""

    def __init__(self, layout: Layout, tier: int = DEVICE) -> None:
        self._tier = tier
        self._members = [group.engine_groups for group in layout.groups]
        self._group_of = {member: index for index, members in enumerate(self._members) for member in members}
        self._copies: dict[int, Counter[int]] = {member: Counter() for member in self._group_of}
        self._touched: list[set[int]] = [set() for _ in layout.groups]

    def store(self, engine_group: int, keys: list[int]) -> None:
        if engine_group in self._copies:
            self._copies[engine_group].update(keys)
            self._touched[self._group_of[engine_group]].update(keys)

    def remove(self, engine_group: int, keys: Iterable[int]) -> None:
        if engine_group in self._copies:
            copies = self._copies[engine_group]
            for key in keys:
                copies[key] -= 1
                if copies[key] <= 0:
                    del copies[key]
                    self._touched[self._group_of[engine_group]].add(key)

    def clear(self) -> None:
        for engine_group, copies in self._copies.items():
            self._touched[self._group_of[engine_group]].update(copies)
            copies.clear()

    @property
    def changed(self) -> bool:
        return any(self._touched)

    def entries(self) -> list[int]:
        """For each of the layout's groups. Its members are evicted apart, so the fewest is the most that is usable."""
        return [min(len(self._copies[member]) for member in members) for members in self._members]

    def take_changes(self) -> list[Change]:
        """The present state of every key touched since the last call. Applying a change twice does no harm."""
        changes = []
        for group, keys in enumerate(self._touched):
            if keys:
                usable = self._usable(group, keys)
                changes.append(Change(group, list(usable), list(keys - usable), self._tier))
                keys.clear()
        return changes

    def forget_changes(self) -> None:
        """For when a snapshot will follow."""
        for keys in self._touched:
            keys.clear()

    def snapshot(self) -> list[Change]:
        """The changes that lead from nothing to the present state."""
        return [
            Change(group, list(self._usable(group, set(self._copies[members[0]]))), [], self._tier)
            for group, members in enumerate(self._members)
        ]

    def _usable(self, group: int, keys: set[int]) -> set[int]:
        for member in self._members[group]:
            keys = keys & self._copies[member].keys()
        return keys
