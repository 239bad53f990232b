"""A model of vLLM's block pool: pages with counted references, and the free ones from the least recently used."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.prefix.layout import Layout


@dataclass(eq=False, slots=True)
class Page:
    users: int = 0
    group: int = 0  # the engine's
    keys: list[int] = field(default_factory=list)


class BlockPool:
    """It keeps this pod's `bit` current in `masks`, a router's view of the devices."""

    def __init__(self, count: int, layout: Layout, masks: list[dict[int, int]], bit: int) -> None:
        self.free: OrderedDict[Page, None] = OrderedDict.fromkeys(Page() for _ in range(count))
        self.evicting = False
        self._bit = bit
        self._held: dict[int, dict[int, list[Page]]] = {}
        self._listing: dict[int, tuple[dict[int, int], list[dict[int, list[Page]]]]] = {}
        for group, listed in zip(layout.groups, masks, strict=True):
            members = {member: dict[int, list[Page]]() for member in group.engine_groups}
            self._held |= members
            self._listing |= dict.fromkeys(members, (listed, list(members.values())))

    def find(self, group: int, key: int) -> Page | None:
        copies = self._held[group].get(key)
        return copies[0] if copies else None

    def take(self, group: int) -> Page:
        page, _ = self.free.popitem(last=False)
        if page.keys:
            self.evicting = True
            self.unlist(page)
        page.users = 1
        page.group = group
        return page

    def use(self, pages: Iterable[Page]) -> None:
        for page in pages:
            if not page.users:
                del self.free[page]
            page.users += 1

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.users -= 1
            if not page.users:
                self.free[page] = None
                if not page.keys:
                    self.free.move_to_end(page, last=False)

    def reorder(self, pages: Iterable[Page | None], last: bool) -> None:
        for page in pages:
            if page and not page.users:
                self.free.move_to_end(page, last)

    def list(self, page: Page, key: int) -> None:
        if key not in page.keys:
            page.keys.append(key)
            self._held[page.group].setdefault(key, []).append(page)
            masks, members = self._listing[page.group]
            if len(members) == 1 or all(key in member for member in members):
                masks[key] = masks.get(key, 0) | self._bit

    def unlist(self, page: Page) -> None:
        held = self._held[page.group]
        masks = self._listing[page.group][0]
        for key in page.keys:
            held[key].remove(page)
            if not held[key]:
                del held[key]
                if others := masks.pop(key, 0) & ~self._bit:
                    masks[key] = others
        page.keys = []
