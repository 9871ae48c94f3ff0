"""The pauses between a client's tries, while other calls hold all of the pool's memory."""

import time

from hixl.base.clock import running_s

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.02


class Retries:
    def __init__(self, wait_s: float) -> None:
        self._deadline, self._pause_s = running_s() + wait_s, _FIRST_PAUSE_S

    @property
    def is_over(self) -> bool:
        return running_s() >= self._deadline

    def pause(self) -> None:
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        time.sleep(max(0, min(self._deadline - running_s(), self._pause_s)))
