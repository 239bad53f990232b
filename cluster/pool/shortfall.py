"""How much larger a tier would have had to be, to keep the entries that it evicted and then got again."""

from collections import OrderedDict, deque

SAMPLED_END = "0"  # one entry in 16, by its hash's last digit
MAX_DISTANCES = 1024
KEPT_SHARE = 0.9


class Shortfall:
    def __init__(self, slots: int) -> None:
        """It remembers as many evicted entries as the tier has slots, and so sees up to about 16 times its size."""
        self._max_remembered = slots
        self._evicted_slots = 0
        self._evicted_at: OrderedDict[str, int] = OrderedDict()  # by the count of slots evicted before
        self._distances: deque[int] = deque(maxlen=MAX_DISTANCES)
        self._slots: int | None = 0  # None until it is worked out again

    @property
    def slots(self) -> int:
        """With so many more, nine in ten of the latest such entries would have stayed."""
        if self._slots is None:
            self._slots = sorted(self._distances)[int(KEPT_SHARE * len(self._distances))]
        return self._slots

    def note_evicted(self, name: str, slots: int) -> None:
        if name.endswith(SAMPLED_END):
            self._evicted_at[name] = self._evicted_slots
            if len(self._evicted_at) > self._max_remembered:
                self._evicted_at.popitem(last=False)
        self._evicted_slots += slots

    def note_added(self, name: str) -> None:
        if name in self._evicted_at:
            self._distances.append(self._evicted_slots - self._evicted_at.pop(name))
            self._slots = None
