"""95% intervals by Student's t. The seed is the independent unit."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Interval(NamedTuple):
    """Its ends are infinite where one seed says nothing of the spread."""

    mean: float
    low: float = -math.inf
    high: float = math.inf


def mean_interval(values: Sequence[float]) -> Interval:
    return _interval(statistics.fmean(values), values)


def difference_interval(values: Sequence[float], baseline: Sequence[float]) -> Interval:
    """Welch's, which does not take the two spreads to be equal."""
    return _interval(statistics.fmean(values) - statistics.fmean(baseline), values, baseline)


def _interval(mean: float, *samples: Sequence[float]) -> Interval:
    from scipy.special import stdtrit

    if min(map(len, samples)) < 2:
        return Interval(mean)
    parts = [(statistics.variance(sample) / len(sample), len(sample) - 1) for sample in samples]
    variance = sum(part for part, _ in parts)
    if not variance:
        return Interval(mean, mean, mean)
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts)
    reach = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Interval(mean, mean - reach, mean + reach)
