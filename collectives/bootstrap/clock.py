"""Measuring the offset between this host's clock and the coordinator's, as NTP does."""

import time
from collections import deque
from functools import partial

from collectives.bootstrap.messages import GetTime
from hixl import rpc
from hixl.trace.recorder import current_recorder

_NUM_FIRST_SAMPLES = 8  # taken without a pause
_NUM_KEPT_SAMPLES = 12
_PERIOD_S = 5.0


class ClockOffset:
    """Estimates the offset from the sample with the shortest round trip."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, int]] = deque(
            maxlen=_NUM_KEPT_SAMPLES
        )  # round trip, offset

    @property
    def needs_samples(self) -> bool:
        return len(self._samples) < _NUM_FIRST_SAMPLES

    def add(self, sent_ns: int, remote_ns: int, received_ns: int) -> int:
        """Return what to add to this host's clock. That is 0 unless the samples rule 0 out."""
        if (round_trip_ns := received_ns - sent_ns) >= 0:  # otherwise the clock was set back
            offset_ns = remote_ns - sent_ns - round_trip_ns // 2
            if any(abs(offset_ns - old) > round_trip_ns + trip for trip, old in self._samples):
                self._samples.clear()  # one of the clocks has been set
            self._samples.append((round_trip_ns, offset_ns))
        round_trip_ns, offset_ns = min(self._samples, default=(0, 0))
        return offset_ns if abs(offset_ns) > round_trip_ns // 2 else 0


def follow_clock(coordinator: rpc.Connection) -> None:
    """Keep the trace's clock offset up to date until the connection ends."""
    recorder, offset, reactor = current_recorder(), ClockOffset(), rpc.current_reactor()

    def request_time() -> None:
        coordinator.request(GetTime(), None, partial(on_reply, time.time_ns()))

    def on_reply(sent_ns: int, remote_ns: int) -> None:
        recorder.set_clock_offset(offset.add(sent_ns, remote_ns, time.time_ns()))
        reactor.call_later(0 if offset.needs_samples else _PERIOD_S, request_time)

    reactor.call_soon(request_time)
