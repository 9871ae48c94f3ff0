"""Operations make progress whatever the program's threads do, and even if a lending rank stops."""

import ctypes
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

import collectives
import hixl
from collectives import Recv, Send
from hixl.base.units import MiB
from launcher import spawn
from tests.collectives.tables import LENDING, use
from tests.support import caught, eventually

each_path = pytest.mark.parametrize("nprocs", [2, [1, 1]], ids=["shm", "zmq"])


@each_path
def test_a_large_all_reduce_ends_while_the_program_holds_the_gil(nprocs):
    def rank():
        comm, array = collectives.init(), np.ones(4 * MiB, "float32")
        sleep_holding_the_gil = ctypes.PyDLL(None).usleep
        sys.setswitchinterval(1000)
        work = comm.nonblocking.all_reduce(array)
        deadline = time.monotonic() + 20
        while array[-1] != 2 and time.monotonic() < deadline:
            sleep_holding_the_gil(1000)
        has_ended = array[-1] == 2
        sys.setswitchinterval(0.005)
        return has_ended, (work.wait() == 2).all()

    assert spawn(rank, nprocs) == [(True, True)] * 2


def test_a_rank_whose_calls_all_end_at_once_still_accepts_a_new_peer():
    def rank():
        comm, message = collectives.init(), np.zeros(1, int)
        if comm.rank == 0:
            for _ in range(1000):
                comm.send(message, 1)
                time.sleep(0.001)
        elif comm.rank == 3:
            time.sleep(0.1)
            comm.send(message, 0)  # ends once rank 0 has accepted the connection
        ended = time.monotonic()
        comm.barrier()
        return ended

    last_send, _, _, first_contact = spawn(rank, [2, 2])
    assert first_contact < last_send


@each_path
@pytest.mark.slow
def test_transfers_that_wait_behind_others_do_not_time_out(nprocs):
    def rank():
        comm, array = use(collectives.init(), LENDING), np.ones(32 * MiB, "u1")
        comm.barrier()
        comm.timeout_s, began = 0.25, time.monotonic()
        comm.batch([(Recv if comm.rank else Send)(array, 1 - comm.rank)] * 400)
        return time.monotonic() - began

    assert min(spawn(rank, nprocs)) > 0.25


def test_a_stopped_lender_holds_up_no_other_call():
    def rank():
        comm = use(collectives.init(), LENDING)
        lender = comm.broadcast_value(os.getpid())
        if comm.rank == 0:
            work = comm.nonblocking.broadcast(hixl.current_device().array(np.arange(50_000)))
            os.kill(lender, signal.SIGSTOP)
            return work.wait().numpy()[-1]
        eventually(lambda: psutil.Process(lender).status() == psutil.STATUS_STOPPED)
        work = comm.nonblocking.broadcast(np.zeros(50_000, int))
        assert isinstance(caught(work.wait, 0.3), TimeoutError)
        comm.batch([Send(np.ones(1), 1), Recv(np.empty(1), 1)])
        os.kill(lender, signal.SIGCONT)
        return work.wait()[-1]

    assert spawn(rank, 2) == [49_999] * 2


def test_a_process_that_can_no_longer_be_read_copies_instead():
    def rank():
        comm, set_dumpable = use(collectives.init(), LENDING), 4
        if os.getuid() == 0:
            os.seteuid(65534)
        ctypes.CDLL(None).prctl(set_dumpable, 0, 0, 0, 0)
        comm.barrier()
        total = comm.broadcast(np.full(50_000, 1 - comm.rank)).sum()
        os.seteuid(os.getuid())
        return total

    assert spawn(rank, 2) == [50_000] * 2


def test_a_forked_child_cannot_wait_for_its_parents_work():
    def rank():
        comm = collectives.init()
        work = comm.nonblocking.recv(np.zeros(1), 0)
        if (child := os.fork()) == 0:
            os._exit("parent process" not in str(caught(work.wait)))
        status = os.waitpid(child, 0)[1]
        comm.send(np.ones(1), 0)
        return status, work.wait()[0]

    assert spawn(rank, 1) == [(0, 1)]


def test_a_staged_receive_is_copied_out_only_once():
    def rank():
        comm, array = collectives.init(), np.zeros(20)[::2]
        work = comm.nonblocking.recv(array, 0)
        task = work._task
        comm.send(np.ones(10), 0)
        work.wait().fill(2)
        return task.result().tolist()  # as a second thread would after seeing the task end

    assert spawn(rank, 1) == [[2] * 10]


def test_a_kept_traceback_of_a_failed_call_disturbs_no_later_one():
    def rank():
        comm, kept = collectives.init(), []
        for calls, count in [(comm, 1 + comm.rank), (comm.nonblocking, 1)] * 2:
            try:  # one source line, so that both calls get the same address on the C++ stack
                assert calls.all_reduce(np.ones(count)).wait() == 2
            except hixl.HixlError as error:
                kept.append(error)
        return {type(error) for error in kept}

    assert spawn(rank, 2) == [{hixl.MismatchError}] * 2
