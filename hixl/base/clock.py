"""The clock of all timeouts. It does not count the time in which this process was paused.

Ctrl-Z, `scontrol suspend` and `docker pause` stop a process together with the peers that it waits
for, so a pause must not make its waits time out. Linux has no clock for that, and tells a process
nothing about a SIGSTOP or a frozen cgroup. So this clock advances by at most `MAX_ADVANCE_S`
between two readings, and every wait reads it at least once in each `STEP_S`.

Use `time.monotonic` for durations that are reported, and for times that nothing waits for.
"""

import time
from collections.abc import Callable

STEP_S = 0.2
MAX_ADVANCE_S = 0.4

_last = time.monotonic(), 0.0  # the time of the last reading, and the seconds skipped until then
_skips: dict[float, float] = {}  # the start and the end of the latest times that were skipped
_MAX_SKIPS = 16


def running_s() -> float:
    """Read the clock. Any thread or signal handler may call this, since it takes no lock."""
    global _last
    (last_s, skipped_s), now_s = _last, time.monotonic()
    if now_s - last_s > MAX_ADVANCE_S:
        _skips[last_s] = now_s - MAX_ADVANCE_S  # by key, because two threads may both see it
        skipped_s += now_s - last_s - MAX_ADVANCE_S
        for start_s in sorted(_skips)[:-_MAX_SKIPS]:
            _skips.pop(start_s, None)
    _last = now_s, skipped_s
    return now_s - skipped_s


def running_part_s(elapsed_s: float) -> float:
    """Return how far the clock has advanced in the last `elapsed_s` seconds of real time."""
    running_s()
    since_s = time.monotonic() - elapsed_s
    skipped = (end_s - max(start_s, since_s) for start_s, end_s in _skips.copy().items())
    return elapsed_s - sum(each for each in skipped if each > 0)


def wait_in_steps(wait: Callable[[float], object], timeout_s: float) -> bool:
    """Call `wait(seconds)` until its result is true. Returns False after `timeout_s`."""
    deadline = running_s() + timeout_s
    while not wait(max(0, min(timeout_s, STEP_S))):
        if not (timeout_s := deadline - running_s()) > 0:  # also for NaN
            return False
    return True


def sleep(seconds: float) -> None:
    """Like `time.sleep`, but the clock counts all of the time."""
    wait_in_steps(time.sleep, seconds)
