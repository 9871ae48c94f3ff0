"""Ranks that form one job after another, so that a surviving process sees many peers die.

A dead rank cannot rejoin its job. The other ranks shrink the group and run a few more steps, and
the replacement joins the next job. `collectives.init` joins only one job per process, so this
module uses the layer below it.
"""

import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import hixl
from collectives.api.communicator import Communicator
from collectives.api.joining import JobConnection
from collectives.bootstrap.coordinator import Coordinator
from hixl.base.settings import Settings
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.network import linger_s_for
from soak.worker import DEADLINE_S, POLL_S, NothingToDoError

_STEPS_PER_JOB, _STEPS_AFTER_SHRINKING = 8, 3
_RENDEZVOUS_S = DEADLINE_S + 2.0  # after a timeout, a rank asks the coordinator who is missing
# Closing flushes the messages to the peers, and then those to the coordinator.
_LEAVING_S = 2 * linger_s_for(DEADLINE_S)


def roles(step, servers, transport="auto"):
    """The processes of a scenario. `servers` has one letter per rank, and `step` runs one step."""
    ranks = {
        f"rank {rank}": partial(_rank, step, rank, servers, transport)
        for rank in range(len(servers))
    }
    return {**ranks, "coordinator": partial(_coordinator, len(servers))}


def _coordinator(size, worker):
    def host_a_job():
        with closing(Coordinator(Address(LOOPBACK, 0), Settings.from_environment())) as coordinator:
            worker.store.post("job", [int(worker.random.integers(1 << 62)), coordinator.address])
            # The next job starts only after every rank that joined this one has left.
            deadline = time.monotonic() + DEADLINE_S
            with worker.calling("hosting", deadline_s=float("inf")):
                while not coordinator.all_have_left() or (
                    coordinator.num_joined < size and time.monotonic() < deadline
                ):
                    time.sleep(POLL_S)

    worker.repeat(host_a_job)


def _rank(step, rank, servers, transport, worker):
    place = {"rank": rank, "world_size": len(servers), "server_id": servers[rank]}
    settings = replace(Settings.from_environment(), transport=transport, **place)

    def run_a_job():
        job, address = worker.new_value("job")
        try:
            with worker.calling("joining"):
                connection = JobConnection(Address(*address), settings, DEADLINE_S, ExitStack())
        except hixl.UsageError:  # the job has ended, or an earlier process had this rank in it
            raise NothingToDoError from None
        try:
            with worker.calling("forming a group", _RENDEZVOUS_S):
                comm = Communicator(connection.session, settings, "world", range(len(servers)))
            _run_steps(worker, step, comm, job)
        finally:
            with worker.calling("leaving", _LEAVING_S):
                connection.close()

    worker.repeat(run_a_job)


def _run_steps(worker, step, comm, job):
    try:
        for number in range(_STEPS_PER_JOB):
            step(worker, comm, [job, number])
    except hixl.PeerLostError:
        with suppress(hixl.PeerLostError):
            with worker.calling("shrink", _RENDEZVOUS_S):
                comm = comm.shrink()
            for number in range(_STEPS_AFTER_SHRINKING):
                step(worker, comm, [job, _STEPS_PER_JOB + number])
        raise
