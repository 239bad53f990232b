"""The results, and their tables in Markdown."""

from dataclasses import dataclass
from itertools import groupby

MAX_GROWTH = 12  # of a time, for 10x the input
HEADS = ("Feature", "Interface", "Input", "Time", "Growth", "Against the baseline")


@dataclass
class Row:
    feature: str
    interface: str
    size: int
    unit: str  # of the size; empty for a feature that takes no input
    seconds: float
    baseline: str
    baseline_seconds: float

    @property
    def of_baseline(self):
        return self.seconds / self.baseline_seconds

    def as_json(self):
        return vars(self) | {"of_baseline": self.of_baseline}


def by_feature(rows):
    """The rows of each feature and interface, from the small input to the large."""
    features = {}
    for row in sorted(rows, key=lambda row: row.size):
        features.setdefault((row.feature, row.interface), []).append(row)
    return [features[name] for name in dict.fromkeys((row.feature, row.interface) for row in rows)]


def growth(sizes):
    """For 10x the input."""
    small, large = sizes
    assert large.size == 10 * small.size
    return large.seconds / small.seconds


def too_steep(rows):
    pairs = [sizes for sizes in by_feature(rows) if len(sizes) == 2 and growth(sizes) > MAX_GROWTH]
    return [f"{sizes[0].feature}, {sizes[0].interface}: {growth(sizes):.1f}x the time" for sizes in pairs]


def tables(rows):
    """One for each baseline."""
    ordered = sorted(rows, key=lambda row: [each.baseline for each in rows].index(row.baseline))
    parts = []
    for baseline, its_rows in groupby(ordered, lambda row: row.baseline):
        lines = [_line(HEADS), "|" + "---|" * len(HEADS), *map(_line, map(_cells, by_feature(list(its_rows))))]
        parts.append(f"{baseline}:\n\n" + "\n".join(lines))
    return "\n\n".join(parts)


def _cells(sizes):
    first = sizes[0]
    return (
        first.feature,
        f"`{first.interface}`",
        " and ".join(f"{row.size:,}" for row in sizes) + f" {first.unit}" if first.unit else "",
        " and ".join(_time(row.seconds) for row in sizes),
        f"{growth(sizes):.1f}x" if len(sizes) == 2 else "",
        " and ".join(f"{row.of_baseline:.2f}x" for row in sizes),
    )


def _time(seconds):
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"


def _line(cells):
    return f"| {' | '.join(cells)} |"
