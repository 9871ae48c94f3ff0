"""What a router counts, for `/health` and `/metrics`."""

import bisect
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

BOUNDS_S = tuple(float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 5))
_NUM_RECENT = 1000


class Durations:
    """A histogram of all durations, and the latest ones for percentiles."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # up to each bound, and beyond the last
        self.total_s = 0.0
        self._recent: deque[float] = deque(maxlen=_NUM_RECENT)

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds
        self._recent.append(seconds)

    def percentiles(self) -> dict[str, float | None]:
        recent = self._recent.copy()
        return {f"p{n}": float(np.percentile(recent, n)) if recent else None for n in (50, 90, 99)}


@dataclass
class Statistics:
    """Since the router started. Its dispatcher writes them, and any thread may read them."""

    first_token: Durations = field(default_factory=Durations)
    inter_token: Durations = field(default_factory=Durations)
    finished: Counter[str] = field(default_factory=Counter)  # requests, by their finish reason
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    moved_bytes: int = 0
    recomputations: int = 0
    preemptions: int = 0
    lost_workers: int = 0
