"""The times between the tokens of all answers."""

from collections import defaultdict


class TokenGaps:
    """A replay has millions of gaps, so it keeps a count of each length, to 10 µs. With no gaps, all are 0."""

    def __init__(self) -> None:
        self._counts: defaultdict[float, int] = defaultdict(int)

    def add(self, gap_s: float, count: int) -> None:
        if count:
            self._counts[round(gap_s, 5)] += count

    @property
    def count(self) -> int:
        return sum(self._counts.values())

    @property
    def mean_s(self) -> float:
        return sum(gap_s * count for gap_s, count in self._counts.items()) / max(self.count, 1)

    def count_from(self, min_s: float) -> int:
        return sum(count for gap_s, count in self._counts.items() if gap_s >= min_s)

    def quantile_s(self, share: float) -> float:
        remaining = share * self.count
        for gap_s in sorted(self._counts):
            remaining -= self._counts[gap_s]
            if remaining <= 0:
                return gap_s
        return 0.0
