"""How the ranks of a job on one host, knowing only its name, find its coordinator and secret."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from hixl.base.codec import Codec, DecodeError
from hixl.errors import WaitTimeoutError
from hixl.transport import unix

_POLL_S = 0.02


class Admission(NamedTuple):
    ip: str
    port: int
    secret: str
    door: str  # the name that it is handed out under
    num_visitors: int  # after whom that name is free for the next job


class Trouble(NamedTuple):
    reason: str
    is_taken: bool


DOOR = Codec(Admission, Trouble)


def door_name(job: str) -> str:
    return f"\0hixl-job/{os.geteuid()}/{job}"


def knock(job: str, timeout_s: float) -> Admission:
    deadline = time.monotonic() + timeout_s
    while (left_s := deadline - time.monotonic()) > 0:
        with suppress(OSError, DecodeError), unix.dial(door_name(job), left_s + _POLL_S) as door:
            if isinstance(answer := DOOR.decode(door.recv(4096)), Admission):
                return answer
        time.sleep(_POLL_S)
    raise WaitTimeoutError(f"rank 0 did not join the job on this host within {timeout_s:g} s", [0])
