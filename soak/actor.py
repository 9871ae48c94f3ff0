"""One process of a scene, seen from within: it plays a role in rounds, and checks all that it gets.

A *round* is a role's unit of work, and is *clean* if no error cut it short. Between rounds an
actor holds only what it keeps for life, so that is where it rests and is counted.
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
from soak import census, payloads

DEADLINE_S = 0.4  # the timeout of every wait, and the length of every lease
POLL_S = 0.004

# What a fault may cause. Any other error is a violation, even if it is one of hixl's.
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
        """In memory that forked children share, so that it outlives them."""
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class Cues(Shared):
    """From the director to all actors."""

    _fields_ = (
        ("rest", ctypes.c_bool),
        ("leave", ctypes.c_bool),
        ("resumed_at", ctypes.c_double),  # a resumption is progress, so deadlines start again
    )


class Vitals(Shared):
    """From a role's actors, one after another, to the director."""

    _fields_ = (
        ("call", ctypes.c_char * 32),
        ("began_at", ctypes.c_double),  # infinite between calls
        ("deadline_s", ctypes.c_double),
        ("worst_late_s", ctypes.c_double),
        ("num_clean", ctypes.c_int64),
        ("num_verified", ctypes.c_int64),
    )

    def late_s(self, cues):
        """How far the call under way is past its deadline."""
        return time.monotonic() - max(self.began_at, cues.resumed_at) - self.deadline_s


class NothingToDoError(Exception):
    """Ends a round that found no work, without making it clean."""


class Actor:
    def __init__(self, role, seed, board, cues, vitals):
        self.role, self.board = role, board
        self.random = np.random.default_rng(seed)
        self._cues, self._vitals = cues, vitals
        self._seen = {}

    def play(self, part):
        """The whole life of the process."""
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        threading.excepthook = sys.unraisablehook = lambda raised: self._object_to(raised.exc_value)
        log = logging.getLogger("hixl")
        log.addFilter(lambda record: record.exc_info and self._object_to(record.exc_info[1]))
        try:
            part(self)
        except Exception as error:
            self._object_to(error)

    def repeat(self, play_round, holdings=dict):
        """Until the cue to leave. `holdings` gives counts to add to the process's census."""
        while not self._cues.leave:
            if self._cues.rest:
                self.board.post(
                    f"census of {self.role}", [time.monotonic(), census.take() | holdings()]
                )
                time.sleep(0.1)
                continue
            try:
                play_round()
                self._vitals.num_clean += 1
            except (*EXPECTED, NothingToDoError):
                time.sleep(POLL_S)

    @contextmanager
    def calling(self, call, deadline_s=DEADLINE_S):
        """Every call that can wait is made in such a block, which the director watches."""
        vitals = self._vitals
        vitals.call = call.encode()
        self.restart_deadline(deadline_s)
        try:
            yield
        except EXPECTED as error:
            self.board.append("errors", type(error).__name__)
            raise
        finally:
            vitals.worst_late_s = max(vitals.worst_late_s, vitals.late_s(self._cues))
            vitals.began_at = math.inf

    def restart_deadline(self, deadline_s):
        self._vitals.began_at, self._vitals.deadline_s = time.monotonic(), deadline_s

    def verify(self, what, found, expected):
        if difference := payloads.difference(found, expected):
            self.board.append("violations", f"wrong bytes: {self.role}, {what}: {difference}")
        self._vitals.num_verified += 1

    def news(self, topic):
        """The topic's latest value, unless this process has had it before."""
        if (value := self.board.latest(topic)) == self._seen.get(topic):
            raise NothingToDoError
        self._seen[topic] = value
        return value

    def _object_to(self, error):
        trace = "".join(traceback.format_exception(error))
        self.board.append("violations", f"unexpected error: {self.role}:\n{trace}")
