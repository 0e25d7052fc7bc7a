"""Each paper's claim as a statistic, and the rule that judges it. Both were fixed before any run.

Every statistic has a 95% interval over seeds, and a margin: the paper's own effect where it gives
one that can be measured here, and else one of ours.

    shows               the interval lies wholly on the claimed side of 0
    does not show       it does not, and it falls short of the margin
    cannot be told      it holds both 0 and the margin, or all seeds gave the very same value

No verdict is given until all the seeds of both methods have finished.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from geopo.reporting.intervals import Interval, difference_interval, mean_interval

SHOWS, DOES_NOT_SHOW, CANNOT_BE_TOLD = "shows", "does not show", "cannot be told at this scale"
UNFINISHED = "not finished"
COLLAPSED = 0.5  # Entropy has collapsed once it is below this share of the first step's.
LEAST_KL = 0.5  # For a response. Below it a model has hardly moved, and all rewards are alike.


class Scale(NamedTuple):
    """Differences are taken after `forward`, and printed by `show`."""

    forward: Callable[[float], float]
    show: Callable[[float], str]


POINTS = Scale(float, lambda x: f"{100 * x:+.1f}")
REWARD = Scale(float, lambda x: f"{x:+.3f}")
RATIO = Scale(lambda x: math.log(x) if x > 0 else math.nan, lambda x: f"×{math.exp(x):.2f}")


class Finding(NamedTuple):
    claim: str
    statistic: str
    margin: str
    measured: str = ""
    verdict: str = UNFINISHED


def late(key, run):
    """The mean over the last third of the steps."""
    values = run.points(key)[1]
    return values[-max(1, len(values) // 3) :].mean() if len(values) else math.nan


def evaluated(score, run):
    return next(run.final(key) for key in run.metrics if key.split("/")[::2] == ["eval", score])


def kept_entropy(run):
    return late("entropy", run) / run.points("entropy")[1][0]


def frontier(run):
    """Reward against KL. A step's KL is noisy, so neighbours are pooled until it only rises."""
    kl, reward = run.points("reward", "kl/unit")
    levels, which = np.unique(isotonic_regression(kl).x, return_inverse=True)
    return levels, np.bincount(which, reward) / np.bincount(which)


def reward_up_to(kl, run):
    return np.interp(np.linspace(0, kl, 101), *frontier(run)).mean()


def verdict(interval, margin):
    """The margin's sign is the claimed direction."""
    if interval.low == interval.high:  # a floor or a ceiling, which hides the spread
        return CANNOT_BE_TOLD
    low, high = sorted(math.copysign(1, margin) * end for end in interval[1:])
    return SHOWS if low > 0 else DOES_NOT_SHOW if high < abs(margin) else CANNOT_BE_TOLD


def findings(final, sentiment):
    """Takes each stage's runs by method, for the methods whose seeds have all finished."""
    entropy, norm = partial(late, "entropy"), partial(late, "grad_norm")
    accuracy, length = partial(evaluated, "pass@1"), partial(evaluated, "mean_length")
    points = "Test accuracy, in points"

    def compare(claim, statistic, measure, method, baseline, scale, margin):
        pair = final.get(method), final.get(baseline)
        return _compare(claim, statistic, measure, *pair, scale, scale.forward(margin))

    return [
        compare(
            "GOPO keeps entropy above GRPO's",
            *("Late entropy", entropy, "gopo", "grpo", RATIO, 0.134 / 0.115),
        ),
        compare(
            "GOPO keeps the gradient norm above GRPO's",
            *("Late gradient norm", norm, "gopo", "grpo", RATIO, 1.03 / 0.67),
        ),
        compare(
            "HölderPO is more accurate than GRPO",
            *(points, accuracy, "holder", "grpo", POINTS, 0.549 - 0.512),
        ),
        _no_collapse(final.get("ripo"), final.get("grpo")),
        compare(
            "RIPO keeps entropy above GRPO's",
            *("Late entropy", entropy, "ripo", "grpo", RATIO, 1.1),  # ours
        ),
        compare(
            "GraphPO is more accurate than a tree",
            *(points, accuracy, "graphpo", "tree", POINTS, 0.409 - 0.365),
        ),
        compare(
            "GraphPO is more accurate than GRPO's chains",
            *(points, accuracy, "graphpo", "grpo", POINTS, 0.409 - 0.323),
        ),
        compare(
            "GraphPO's responses are shorter than DAPO's",
            *("Length on the test split", length, "graphpo", "dapo", RATIO, 1040 / 1400),
        ),
        _at_equal_kl("GRPO with a KL penalty", sentiment.get("dar"), sentiment.get("grpo_kl")),
        _at_equal_kl("online DPO", sentiment.get("dar"), sentiment.get("online_dpo")),
    ]


def _compare(claim, statistic, measure, runs, baseline, scale, margin):
    finding = Finding(claim, statistic, scale.show(margin))
    if not (runs and baseline):
        return finding
    samples = [[scale.forward(measure(run)) for run in side] for side in (runs, baseline)]
    if not all(np.isfinite(sample).all() for sample in samples):
        return finding._replace(measured="undefined", verdict=CANNOT_BE_TOLD)
    interval = difference_interval(*samples)
    return finding._replace(measured=_show(interval, scale), verdict=verdict(interval, margin))


def _no_collapse(ripo, grpo):
    """It shows only where GRPO's entropy does collapse, or there was nothing to prevent."""
    statistic = "Late entropy over the first step's"
    finding = Finding("RIPO's entropy does not collapse", statistic, f"×{COLLAPSED:.2f}")
    if not (ripo and grpo):
        return finding
    kept, theirs = (
        mean_interval([math.log(kept_entropy(run)) for run in runs]) for runs in (ripo, grpo)
    )
    line, result = math.log(COLLAPSED), CANNOT_BE_TOLD
    if kept.high < line:
        result = DOES_NOT_SHOW
    elif theirs.mean < line < kept.low:
        result = SHOWS
    measured = f"{_show(kept, RATIO)}; GRPO {_show(theirs, RATIO)}"
    return finding._replace(measured=measured, verdict=result)


def _at_equal_kl(rival, dar, baseline):
    """Over the range of KL that every run of both methods covers. The margin is ours."""
    statistic, reach = "Mean reward over a shared range of KL", 0
    if dar and baseline:
        reach = min(frontier(run)[0][-1] for run in (*dar, *baseline))
        statistic = f"Mean reward for KL from 0 to {reach:.2f} a response"
    measure = partial(reward_up_to, reach) if reach >= LEAST_KL else lambda run: math.nan
    claim = f"DAR earns more than {rival} at the same KL"
    return _compare(claim, statistic, measure, dar, baseline, REWARD, 0.02)


def _show(interval: Interval, scale):
    mean, low, high = map(scale.show, interval)
    return f"{mean} [{low}, {high}]"
