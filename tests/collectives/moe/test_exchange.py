"""Each job runs all of `suite.py`; each check is one test."""

import functools
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import collectives
import hixl
from collectives import ExpertParallel
from collectives.moe.exchange import Exchange
from launcher import JobError, spawn
from tests.collectives.moe import suite
from tests.collectives.moe.reference import batches
from tests.support import PATHS, ZMQ, caught, shared_jobs

LAYOUTS = {
    "1": {"nprocs": 1},
    "2 shm": {"nprocs": 2},
    "5 shm": {"nprocs": 5},
    "3 zmq": {"nprocs": 3, "env": ZMQ},
    "2+2": {"nprocs": [2, 2]},
    "3+1+2": {"nprocs": [3, 1, 2]},
}

every_path = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)


@functools.cache
def results(layout):
    return spawn(suite.CHECKS.run, **LAYOUTS[layout])


@pytest.mark.parametrize("check", suite.CHECKS)
@pytest.mark.parametrize("layout", shared_jobs("moe", LAYOUTS, slow=["5 shm", "3 zmq", "3+1+2"]))
def test_suite(layout, check):
    outcomes = [each.get(check, "not reached") for each in results(layout)]
    assert set(outcomes) == {"passed"}, "\n".join(outcomes)


@every_path
@pytest.mark.slow
def test_survivors_of_a_death_go_on_with_a_new_placement(options):
    def rank():
        comm = collectives.init()
        moe, mine = ExpertParallel(comm, 11), batches(0, [200] * 4, hidden=2048)[comm.rank]
        outputs = hixl.current_device().array(moe.dispatch(mine.tokens, mine.ids).tokens)
        if comm.rank == 1:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()

        def forever():
            while True:
                moe.combine(outputs, moe.dispatch(mine.tokens, mine.ids))

        error, after = caught(forever), caught(moe.dispatch, mine.tokens, mine.ids)
        comm = comm.shrink()
        suite.round_trip(comm, ExpertParallel(comm, 11), batches(1, [20] * 3))
        return error, after, caught(moe.dispatch, mine.tokens, mine.ids)

    outcomes = spawn(rank, **options, keep_going=True)
    assert isinstance(outcomes.pop(1), JobError)
    for error in sum(outcomes, ()):
        assert isinstance(error, hixl.PeerLostError) and error.ranks == (1,)


def test_a_device_buffer_with_no_rows_may_be_freed_as_soon_as_combine_returns():
    def rank():
        comm, device = collectives.init(), hixl.current_device()
        moe, comm.timeout_s = ExpertParallel(comm, 3), 5
        routed = moe.dispatch(np.ones((0, 8), "f4"), np.zeros((0, 1), int))
        borrow = Exchange._borrow  # delays any peer that tries to map the rows
        Exchange._borrow = lambda *arguments: time.sleep(comm.rank / 2) or borrow(*arguments)
        with device.empty((1, 8)) as outputs:
            shape = moe.combine(outputs.numpy()[:0], routed).shape
        device.empty(65 << 20, "u1")  # too large for their segment, which is therefore dropped
        comm.barrier()
        return shape

    assert spawn(rank, [2, 1], env={"HIXL_DEVICE_MEMORY": "1G"}) == [(0, 8)] * 3


@every_path
@pytest.mark.slow
def test_a_rank_that_never_dispatches_is_named(options):
    def rank():
        comm = collectives.init()
        side, comm.timeout_s = comm.split(0), 0.5
        moe, mine = ExpertParallel(comm, 11), batches(0, [5])[0]
        error = None if comm.rank == 2 else caught(moe.dispatch, mine.tokens, mine.ids)
        side.barrier()
        return error

    for error in filter(None, spawn(rank, **options)):
        assert isinstance(error, hixl.WaitTimeoutError) and 2 in error.ranks
        assert "dispatch" in str(error)


@every_path
@pytest.mark.slow
def test_working_memory_stays_within_twice_the_inputs_and_outputs(options):
    """All tokens go to rank 0, so the others get back eight times as many rows as they hold."""

    def resident(field):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    def rank():
        comm, tokens = collectives.init(), np.ones((1024, 4096), np.float32)
        moe, ids = ExpertParallel(comm, 32), np.tile(np.arange(8), (1024, 1))
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        for count in (600, 800, 1024):
            routed = moe.dispatch(tokens[:count], ids[:count])
            assert (moe.combine(routed.tokens, routed)[:, ::512] == 8).all()
            nbytes = 2 * (routed.tokens.nbytes + tokens.nbytes)
            del routed
        return (resident("VmHWM") - before) / nbytes

    assert max(spawn(rank, **options)) < 2
