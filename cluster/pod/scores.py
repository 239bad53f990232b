"""Tells a wrong restore from rounding, by what the model makes of a prompt."""

import math
from statistics import fmean
from typing import NamedTuple

Scores = dict[int, float]  # the logprobs of the likeliest next tokens, or a pooling model's vector

MAX_NOISE_RATIO = 2
MIN_NOISE_SHARE = 0.01  # of the range of the scores, since a hit may happen to round as the cold run did


class Runs(NamedTuple):
    """Of one prompt. The last two compute the same tokens from what should be the same bytes.

    So the hit shows how far rounding moves this model on this device. If the kernels are deterministic, a right restore
    is exactly as far from the cold run as the hit is.
    """

    cold: Scores
    hit: Scores
    restored: Scores

    @property
    def noise(self) -> float:
        return distance(self.cold, self.hit)

    @property
    def error(self) -> float:
        return distance(self.cold, self.restored)

    @property
    def is_suspect(self) -> bool:
        if not (self.cold and math.isfinite(self.noise)):
            return False
        score_range = max(self.cold.values()) - min(self.cold.values())
        return self.error > MAX_NOISE_RATIO * self.noise + MIN_NOISE_SHARE * score_range


def distance(cold: Scores, other: Scores) -> float:
    """The mean difference. A token that has left the likeliest has fallen at least as low as the last of them."""
    if not (cold and other and all(map(math.isfinite, [*cold.values(), *other.values()]))):
        return math.inf
    lowest = min(other.values())
    return fmean(abs(score - other.get(token, min(score, lowest))) for token, score in cold.items())
