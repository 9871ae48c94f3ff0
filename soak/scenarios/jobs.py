"""Ranks that form one job after another, so that a survivor sees many peers die.

A dead rank cannot rejoin its job. The others shrink and go on for a while, and its replacement
joins the next. `collectives.init` joins only one job in a process, so this uses the layer below.
"""

import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import hixl
from collectives.api.communicator import Communicator
from collectives.api.joining import Line
from collectives.bootstrap.coordinator import Coordinator
from hixl.base.settings import Settings
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.network import linger_s_for
from soak.actor import DEADLINE_S, POLL_S, NothingToDoError

_STEPS_PER_JOB, _STEPS_AFTER_SHRINKING = 8, 3
_MEETING_S = DEADLINE_S + 2.0  # it then asks the coordinator who is missing
_LEAVING_S = 2 * linger_s_for(
    DEADLINE_S
)  # for last words to the peers, and then to the coordinator


def cast(step, servers, transport="auto"):
    """`servers` has a letter for each rank, and `step` plays one step of a job."""
    ranks = {
        f"rank {rank}": partial(_rank, step, rank, servers, transport)
        for rank in range(len(servers))
    }
    return {**ranks, "coordinator": partial(_coordinator, len(servers))}


def _coordinator(size, actor):
    def host_a_job():
        with closing(Coordinator(Address(LOOPBACK, 0), Settings.from_environment())) as coordinator:
            actor.board.post("job", [int(actor.random.integers(1 << 62)), coordinator.address])
            # It needs nothing of its ranks, so it goes on only once all that came have left.
            deadline = time.monotonic() + DEADLINE_S
            with actor.calling("hosting", deadline_s=float("inf")):
                while not coordinator.all_have_left() or (
                    len(coordinator._routes) < size and time.monotonic() < deadline
                ):
                    time.sleep(POLL_S)

    actor.repeat(host_a_job)


def _rank(step, rank, servers, transport, actor):
    place = {"rank": rank, "world_size": len(servers), "server_id": servers[rank]}
    settings = replace(Settings.from_environment(), transport=transport, **place)

    def take_part():
        job, address = actor.news("job")
        try:
            with actor.calling("joining"):
                line = Line(Address(*address), settings, DEADLINE_S, ExitStack())
        except hixl.UsageError:  # this rank's predecessor was in the job, or the job has ended
            raise NothingToDoError from None
        try:
            with actor.calling("forming a group", _MEETING_S):
                comm = Communicator(line.session, settings, "world", range(len(servers)))
            _work(actor, step, comm, job)
        finally:
            with actor.calling("leaving", _LEAVING_S):
                line.close()

    actor.repeat(take_part)


def _work(actor, step, comm, job):
    try:
        for number in range(_STEPS_PER_JOB):
            step(actor, comm, [job, number])
    except hixl.PeerLostError:
        with suppress(hixl.PeerLostError):
            with actor.calling("shrink", _MEETING_S):
                comm = comm.shrink()
            for number in range(_STEPS_AFTER_SHRINKING):
                step(actor, comm, [job, _STEPS_PER_JOB + number])
        raise
