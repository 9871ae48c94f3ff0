"""Optional work at each operation: injecting faults, and checking inputs for NaN and infinity.

An injected fault is not recorded as such. In the trace it looks exactly like a real fault.
"""

import atexit
import logging
import os
import signal
import time
from functools import cache

import numpy as np

from hixl.base.arrays import Array, DType
from hixl.trace.faults import Fault, parse_faults
from hixl.trace.recorder import Recorder, current_recorder
from hixl.trace.records import NonFinite

_ONLY_IN_FIRST_ATTEMPT = ("hang", "kill", "nan")  # so that a restarted job can succeed

_log = logging.getLogger("hixl")


class FaultInjector:
    """Uses world ranks. Until the program marks a step, each operation counts as one step."""

    def __init__(self, recorder: Recorder, faults: list[Fault]) -> None:
        self._recorder, self._faults = recorder, faults
        self._rank, self._pid = recorder.settings.rank, os.getpid()
        self._checks_finite = recorder.settings.check_finite
        self._num_operations = 0
        self._acted: set[Fault] = set()

    def before_operation(self, may_be_late: bool = True) -> None:
        """Call this before each operation, and before its trace record begins."""
        self._num_operations += 1
        if self._active("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        while self._active("hang"):
            time.sleep(3600)
        if may_be_late:
            for fault in self._active("slow-rank"):
                time.sleep(fault.delay_s)

    def link_delay_s(self, sender: int, receiver: int, nbytes: int, is_first: bool) -> float:
        """The delay to inject for `nbytes`. Latency applies only to an operation's first bytes."""
        faults = self._active("slow-link", (sender, receiver))
        latency_s = sum(fault.delay_s for fault in faults) if is_first else 0
        return latency_s + sum(nbytes / fault.bytes_per_s for fault in faults)

    def inspect(self, values: Array, operation: str, group: int, sequence: int) -> Array:
        """Check an operation's input. Returns it, or a copy with an injected NaN."""
        if not values.size or not _is_inexact(values.dtype):
            return values
        for fault in self._active("nan"):
            self._faults = [each for each in self._faults if each is not fault]
            values = values.copy()
            values.flat[0] = np.nan
        if self._checks_finite and (
            count := values.size - int(np.count_nonzero(np.isfinite(values)))
        ):
            self._checks_finite, recorder = False, self._recorder
            recorder.sample_now()
            when = group, sequence, recorder.ring.step, time.time_ns()
            recorder.note(NonFinite(operation, *when, count, values.size))
            recorder.ask_for_dump()
        return values

    def warn_of_idle_faults(self) -> None:
        if os.getpid() == self._pid and self._num_operations:
            for fault in self._faults:
                # Either end of a link may inject the delay. Only the receiver warns, as it
                # usually does.
                if fault not in self._acted and (
                    fault.kind != "slow-link" or fault.ranks[1] == self._rank
                ):
                    _log.warning("hixl: fault %s never acted on rank %d", fault.text, self._rank)

    def _active(self, kind: str, link: tuple[int, int] | None = None) -> list[Fault]:
        step = marked if (marked := self._recorder.ring.step) >= 0 else self._num_operations
        faults = [
            fault
            for fault in self._faults
            if fault.kind == kind and link in (None, fault.ranks) and fault.acts_at(step)
        ]
        self._acted.update(faults)
        return faults


def current_injector() -> FaultInjector | None:
    """None unless a fault or the check for NaN is enabled, so that normal runs pay nothing."""
    return _injector_of(current_recorder())


@cache
def _injector_of(recorder: Recorder) -> FaultInjector | None:
    settings = recorder.settings
    faults = [
        fault
        for fault in parse_faults(settings.inject, settings.world_size)
        if settings.rank in fault.ranks
        and not (settings.attempt and fault.kind in _ONLY_IN_FIRST_ATTEMPT)
    ]
    if not faults and not settings.check_finite:
        return None
    injector = FaultInjector(recorder, faults)
    atexit.register(injector.warn_of_idle_faults)
    return injector


@cache
def _is_inexact(dtype: DType) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name
