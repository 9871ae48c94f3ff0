"""How far this host's clock is from the coordinator's, found as NTP finds it."""

import time
from collections import deque

from collectives.bootstrap.messages import Clock

_FIRST_QUESTIONS = 8  # asked in a row
_PERIOD_S = 5.0
_REMEMBERED = 12


class ClockWatch:
    def __init__(self) -> None:
        self.due = 0.0  # on the monotonic clock
        self._answers: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)  # round trip, offset

    def ask(self) -> Clock:
        self.due = time.monotonic() + _PERIOD_S
        return Clock(time.time_ns(), 0)

    def hear(self, answer: Clock) -> int:
        """The offset to add to this clock: 0, unless the quickest answer rules that out."""
        if (round_trip_ns := time.time_ns() - answer.asked_ns) >= 0:  # or the clock was set back
            offset_ns = answer.answered_ns - answer.asked_ns - round_trip_ns // 2
            if any(abs(offset_ns - old) > round_trip_ns + trip for trip, old in self._answers):
                self._answers.clear()  # one of the clocks has been set
            self._answers.append((round_trip_ns, offset_ns))
        if len(self._answers) < _FIRST_QUESTIONS:
            self.due = 0.0
        round_trip_ns, offset_ns = min(self._answers, default=(0, 0))
        return offset_ns if abs(offset_ns) > round_trip_ns // 2 else 0
