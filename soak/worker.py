"""The code inside each process of a trial: it runs one role, and verifies all data that it gets.

A role works in *rounds*. A round is *clean* if no error ended it early. Between rounds a worker
holds only its long-lived resources, so its resource usage is measured there.
"""

import ctypes
import faulthandler
import logging
import math
import mmap
import signal
import sys
import threading
import time
import traceback
from contextlib import contextmanager

import numpy as np

import hixl
import kvpool
from soak import payloads, usage

DEADLINE_S = 0.4  # the timeout of every wait, and the length of every lease
POLL_S = 0.004

# The errors that a fault may cause. Any other error is a violation, even if it is one of hixl's.
EXPECTED = (
    hixl.AbortedError,
    hixl.PeerLostError,
    hixl.StaleHandleError,
    hixl.WaitTimeoutError,
    kvpool.LeaseLostError,
    kvpool.OutOfBlocksError,
    kvpool.PoolFullError,
)


class Shared(ctypes.Structure):
    @classmethod
    def create(cls):
        """Allocate it in memory that forked children share, so that it survives their deaths."""
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class Control(Shared):
    """Flags that the controller sets for all workers."""

    _fields_ = (
        ("idle", ctypes.c_bool),  # stop working, and report resource usage
        ("exit", ctypes.c_bool),
        ("resumed_at", ctypes.c_double),  # all deadlines restart when a process is resumed
    )


class Status(Shared):
    """What a role reports to the controller. A replacement worker continues the same record."""

    _fields_ = (
        ("call", ctypes.c_char * 32),
        ("began_at", ctypes.c_double),  # infinite between calls
        ("deadline_s", ctypes.c_double),
        ("worst_late_s", ctypes.c_double),
        ("num_clean", ctypes.c_int64),
        ("num_verified", ctypes.c_int64),
    )

    def late_s(self, control):
        """Seconds by which the current call is past its deadline."""
        return time.monotonic() - max(self.began_at, control.resumed_at) - self.deadline_s


class NothingToDoError(Exception):
    """Ends a round that found no work. The round does not count as clean."""


class Worker:
    def __init__(self, role, seed, store, control, status):
        self.role, self.store = role, store
        self.random = np.random.default_rng(seed)
        self._control, self._status = control, status
        self._seen = {}

    def run(self, function):
        """The main function of the process. Any error that a thread raises or logs is reported."""
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        threading.excepthook = sys.unraisablehook = lambda raised: self._report_error(
            raised.exc_value
        )
        log = logging.getLogger("hixl")
        log.addFilter(lambda record: record.exc_info and self._report_error(record.exc_info[1]))
        try:
            function(self)
        except Exception as error:
            self._report_error(error)

    def repeat(self, run_round, extra_usage=dict):
        """Run rounds until told to exit. `extra_usage` returns more counts to check for leaks."""
        while not self._control.exit:
            if self._control.idle:
                self.store.post(
                    f"usage of {self.role}", [time.monotonic(), usage.measure() | extra_usage()]
                )
                time.sleep(0.1)
                continue
            try:
                run_round()
                self._status.num_clean += 1
            except (*EXPECTED, NothingToDoError):
                time.sleep(POLL_S)

    @contextmanager
    def calling(self, call, deadline_s=DEADLINE_S):
        """Wrap every call that can block in this, so that the controller checks its deadline."""
        status = self._status
        status.call = call.encode()
        self.restart_deadline(deadline_s)
        try:
            yield
        except EXPECTED as error:
            self.store.append("errors", type(error).__name__)
            raise
        finally:
            status.worst_late_s = max(status.worst_late_s, status.late_s(self._control))
            status.began_at = math.inf

    def restart_deadline(self, deadline_s):
        self._status.began_at, self._status.deadline_s = time.monotonic(), deadline_s

    def verify(self, what, found, expected):
        if difference := payloads.difference(found, expected):
            self.store.append("violations", f"wrong bytes: {self.role}, {what}: {difference}")
        self._status.num_verified += 1

    def new_value(self, topic):
        """Return the topic's latest value. Ends the round if this process has already seen it."""
        if (value := self.store.latest(topic)) == self._seen.get(topic):
            raise NothingToDoError
        self._seen[topic] = value
        return value

    def _report_error(self, error):
        trace = "".join(traceback.format_exception(error))
        self.store.append("violations", f"unexpected error: {self.role}:\n{trace}")
