"""Decide whether a series of delays, one for each step, is a fault or only noise.

A step is a *hit* if its delay reaches a threshold. An *episode* is a range of steps in which a rank
or link has far more hits than healthy ones have, measured by the likelihood ratio of the two rates.
Several thresholds are tried, each twice the last, so a large fault is found even in large noise.
"""

import math
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import Array

_MIN_SHARE_OF_STEP = 0.1
_MIN_DELAY_S = 200e-6
_NUM_THRESHOLDS = 8
_MIN_LOG_RATIO = 12.0
_MIN_ODDS_RATIO = 5.0
_MIN_GAP = 1.4  # times the lowest threshold
_MIN_COST = 0.01  # of the time since the onset
_STEADY = 0.8  # of the steps
# Rare, short delays are ignored: the operating system preempts every process now and then.
_RARE, _LONGER_THAN_PREEMPTION_S = 0.05, 0.02


class Episode(NamedTuple):
    hits: Array  # the indices of the steps
    num_steps: int  # from the first hit to the last
    delay_s: float  # the median
    is_over: bool  # the hits stopped well before the end of the trace
    log_ratio: float

    @property
    def is_steady(self) -> bool:
        return len(self.hits) >= _STEADY * self.num_steps


class Baseline:
    """The normal rate of hits at each threshold, from the half of `others` with the fewest hits.

    `others` holds the delay in each step for each comparable rank or link. NaN means unknown.
    """

    def __init__(self, others: list[Array] | Array, step_s: float, min_rate: float = 0) -> None:
        least_s = max(_MIN_SHARE_OF_STEP * step_s, _MIN_DELAY_S)
        self.step_s, self.thresholds_s = step_s, least_s * 2.0 ** np.arange(_NUM_THRESHOLDS)
        self.num_others = max(1, len(others))
        # A short trace may contain no hit by chance. Allow for that, less at higher thresholds.
        uncertainty = least_s / self.thresholds_s
        self.rates = min_rate * uncertainty
        known = [np.sort(delays[~np.isnan(delays)]) for delays in others]
        if known := [each for each in known if len(each)]:
            steps = np.array([len(each) for each in known])
            hits = steps[:, None] - [np.searchsorted(each, self.thresholds_s) for each in known]
            healthy = np.argsort(hits / steps[:, None], axis=0)[: max(1, len(steps) // 2)]
            seen = (np.take_along_axis(hits, healthy, 0).sum(0) + uncertainty) / (
                steps[healthy].sum(0) + 2
            )
            self.rates = np.maximum(self.rates, seen)


def find_episode(delays_s: Array, baseline: Baseline) -> Episode | None:
    known = np.flatnonzero(~np.isnan(delays_s))
    found = [
        episode._replace(hits=known[episode.hits])
        for threshold_s, rate in zip(baseline.thresholds_s, baseline.rates, strict=True)
        if (episode := _episode_above(delays_s[known], threshold_s, rate, baseline))
    ]
    return max(found, key=lambda episode: episode.log_ratio, default=None)


def _episode_above(
    delays_s: Array, threshold_s: float, usual: float, baseline: Baseline
) -> Episode | None:
    length, hits = len(delays_s), np.flatnonzero(delays_s >= threshold_s)
    min_hits = int(np.clip(0.6 * length, 3, 5))
    # Hits that occur only at the beginning are warm-up.
    if len(hits) < min_hits or hits[-1] < min(length / 2, max(5, length / 10)):
        return None

    starts = hits[: len(hits) - min_hits + 1]
    counts, spans = len(hits) - np.arange(len(starts)), length - starts
    rates = np.minimum(counts / spans, 1 - 1e-9)
    log_ratios = counts * np.log(rates / usual)
    log_ratios += (spans - counts) * np.log((1 - rates) / (1 - usual))
    log_ratios *= rates / (1 - rates) >= _MIN_ODDS_RATIO * usual / (1 - usual)
    best = int(log_ratios.argmax())
    if log_ratios[best] < _MIN_LOG_RATIO + math.log(baseline.num_others):
        return None

    hits = hits[best:]
    # Leading hits that are much larger than the rest come from start-up.
    hits = hits[np.argmax(delays_s[hits] <= 5 * np.median(delays_s[hits])) :]
    lasted, delay_s = int(hits[-1] - hits[0]) + 1, float(np.median(delays_s[hits]))
    is_over = length - 1 - hits[-1] > max(10, 5 * lasted / len(hits))
    episode = Episode(hits, lasted, delay_s, bool(is_over), float(log_ratios[best]))
    is_cheap = delays_s[hits].sum() < _MIN_COST * spans[best] * baseline.step_s
    is_preemption = rates[best] < _RARE and delay_s < _LONGER_THAN_PREEMPTION_S
    # Hits that barely exceed the steps between them are only ordinary variation.
    between_s = np.delete(delays_s[hits[0] : hits[-1] + 1], hits - hits[0]).clip(0)
    least_gap_s = _MIN_GAP * baseline.thresholds_s[0]
    is_tail = not episode.is_steady and delay_s - np.median(between_s) < least_gap_s
    return None if is_cheap or is_preemption or is_tail else episode
