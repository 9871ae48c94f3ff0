"""Telling a fault from noise, in one suspect's delay at each step.

A step is a *hit* if its delay passes a threshold. An *episode* is the stretch from some step on in
which hits come far more often than they do among the suspect's healthy fellows, by the likelihood
ratio of the two rates. Thresholds double, so that a large fault stands out of large noise.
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
# The operating system takes a core away for a few milliseconds now and then, from anyone.
_RARE, _LONGER_THAN_PREEMPTION_S = 0.05, 0.02


class Episode(NamedTuple):
    hits: Array  # the indices of the steps
    num_steps: int  # from the first hit to the last
    delay_s: float  # the median
    is_over: bool
    log_ratio: float

    @property
    def is_steady(self) -> bool:
        return len(self.hits) >= _STEADY * self.num_steps


class Background:
    """How often the calmer half of some fellows are hit. NaN is a step that is not known."""

    def __init__(self, fellows: list[Array] | Array, step_s: float, least_rate: float = 0) -> None:
        least_s = max(_MIN_SHARE_OF_STEP * step_s, _MIN_DELAY_S)
        self.step_s, self.thresholds_s = step_s, least_s * 2.0 ** np.arange(_NUM_THRESHOLDS)
        self.num_fellows = max(1, len(fellows))
        doubt = least_s / self.thresholds_s  # a hit may have been missed, though hardly a large one
        self.rates = least_rate * doubt
        known = [np.sort(delays[~np.isnan(delays)]) for delays in fellows]
        if known := [each for each in known if len(each)]:
            steps = np.array([len(each) for each in known])
            hits = steps[:, None] - [np.searchsorted(each, self.thresholds_s) for each in known]
            calm = np.argsort(hits / steps[:, None], axis=0)[: max(1, len(steps) // 2)]
            seen = (np.take_along_axis(hits, calm, 0).sum(0) + doubt) / (steps[calm].sum(0) + 2)
            self.rates = np.maximum(self.rates, seen)


def find_episode(delays_s: Array, background: Background) -> Episode | None:
    known = np.flatnonzero(~np.isnan(delays_s))
    found = [
        episode._replace(hits=known[episode.hits])
        for threshold_s, rate in zip(background.thresholds_s, background.rates, strict=True)
        if (episode := _episode_above(delays_s[known], threshold_s, rate, background))
    ]
    return max(found, key=lambda episode: episode.log_ratio, default=None)


def _episode_above(
    delays_s: Array, threshold_s: float, usual: float, background: Background
) -> Episode | None:
    length, hits = len(delays_s), np.flatnonzero(delays_s >= threshold_s)
    least_hits = int(np.clip(0.6 * length, 3, 5))
    if len(hits) < least_hits or hits[-1] < min(length / 2, max(5, length / 10)):  # warming up
        return None

    starts = hits[: len(hits) - least_hits + 1]
    counts, spans = len(hits) - np.arange(len(starts)), length - starts
    rates = np.minimum(counts / spans, 1 - 1e-9)
    log_ratios = counts * np.log(rates / usual)
    log_ratios += (spans - counts) * np.log((1 - rates) / (1 - usual))
    log_ratios *= rates / (1 - rates) >= _MIN_ODDS_RATIO * usual / (1 - usual)
    best = int(log_ratios.argmax())
    if log_ratios[best] < _MIN_LOG_RATIO + math.log(background.num_fellows):
        return None

    hits = hits[best:]
    hits = hits[np.argmax(delays_s[hits] <= 5 * np.median(delays_s[hits])) :]  # or start-up made it
    lasted, delay_s = int(hits[-1] - hits[0]) + 1, float(np.median(delays_s[hits]))
    is_over = length - 1 - hits[-1] > max(10, 5 * lasted / len(hits))
    episode = Episode(hits, lasted, delay_s, bool(is_over), float(log_ratios[best]))
    is_cheap = delays_s[hits].sum() < _MIN_COST * spans[best] * background.step_s
    is_preemption = rates[best] < _RARE and delay_s < _LONGER_THAN_PREEMPTION_S
    # Hits that hardly differ from the steps between them are the tail of an ordinary spread.
    between_s = np.delete(delays_s[hits[0] : hits[-1] + 1], hits - hits[0]).clip(0)
    least_gap_s = _MIN_GAP * background.thresholds_s[0]
    is_tail = not episode.is_steady and delay_s - np.median(between_s) < least_gap_s
    return None if is_cheap or is_preemption or is_tail else episode
