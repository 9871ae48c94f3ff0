import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import collectives
import hixl
from collectives.api.communicator import runtime_of
from collectives.runtime import links
from launcher import JobError, spawn
from tests.collectives.tables import LENDING, use
from tests.support import PATHS, caught, eventually, is_gone

every_path = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def forever(comm, array):
    while True:
        comm.all_reduce(array, "max")


@every_path
@pytest.mark.parametrize(("dead", "memory"), [(0, "device"), (2, "host")])
def test_survivors_name_a_rank_killed_in_a_collective_and_go_on(options, dead, memory):
    def rank():
        comm = collectives.init()
        array = hixl.current_device().zeros(1 << 20) if memory == "device" else np.zeros(1 << 20)
        kill_time = comm.broadcast_value(time.monotonic() + 0.3)
        if comm.rank == dead:
            threading.Timer(kill_time - time.monotonic(), die).start()
        error = caught(forever, comm, array)
        delay_s = time.monotonic() - kill_time
        comm = comm.shrink()
        return error, delay_s, comm.all_gather(np.array(comm.world_ranks[comm.rank])).tolist()

    results = spawn(rank, **options, keep_going=True)
    assert isinstance(results.pop(dead), JobError)
    for error, delay_s, members in results:
        assert isinstance(error, hixl.PeerLostError) and error.ranks == (dead,)
        assert f"rank {dead} " in str(error) and "all_reduce" in str(error)
        assert delay_s < 20  # shows that no timeout ended the call; benchmarks/ measures the delay
        assert members == [rank for rank in range(4) if rank != dead]


@every_path
@pytest.mark.parametrize("moment", ["before joining", "in the middle"])
@pytest.mark.slow
def test_a_death_during_group_creation_is_named(options, moment):
    def rank():
        if os.environ["RANK"] == "1":
            if moment == "before joining":
                die()
            links.Links._share_memory = lambda *_: die()
        return caught(collectives.init)

    results = spawn(rank, **options, keep_going=True)
    del results[1]
    assert [(type(error), error.ranks) for error in results] == [(hixl.PeerLostError, (1,))] * 3


def test_a_second_death_while_shrinking_is_survived():
    def rank():
        comm = collectives.init()
        if comm.rank == 3:
            die()
        caught(comm.barrier)
        if comm.rank == 0:
            links.Links._share_memory = lambda *_: die()
        return comm.shrink().world_ranks

    assert spawn(rank, 4, keep_going=True)[1:3] == [(1, 2)] * 2


def test_a_row_and_a_column_shrink_apart():
    def rank():
        comm = collectives.init()
        groups = [comm.split(comm.rank // 2), comm.split(comm.rank % 2)]
        if comm.rank == 0:
            die()
        return [group.shrink().world_ranks for group in groups if 0 in group.world_ranks]

    assert spawn(rank, 4, keep_going=True)[1:] == [[(1,)], [(2,)], []]


@every_path
def test_a_timeout_names_the_rank_that_never_joined(options, tmp_path):
    def rank():
        comm = collectives.init()
        for _ in range(4):
            comm.barrier()
        if comm.rank == 2:
            eventually(lambda: len(list(tmp_path.glob("timed out*"))) == 3)
            eventually(runtime_of(comm).group.error)  # until it knows, its call can still succeed
        else:
            comm.timeout_s = 1
        error = caught(comm.all_reduce, np.ones(3))
        (tmp_path / f"timed out {comm.rank}").touch()
        return error

    for error in spawn(rank, **options):
        assert isinstance(error, TimeoutError) and error.ranks == (2,)
        assert str(error).splitlines() == [
            "all_reduce (step 5 of group 'world') timed out after 1 s: rank 2 never entered it",
            "  ranks 0, 1, 3: in step 5 (all_reduce)",
            "  rank 2: finished step 4 (barrier)",
        ]


def test_only_the_absent_ranks_are_named_for_a_group_that_never_forms(tmp_path):
    def rank():
        comm = collectives.init()
        if comm.rank == 3:
            return eventually(lambda: len(list(tmp_path.glob("done*"))) == 3)
        comm.timeout_s = 1 + comm.rank / 2
        error = caught(comm.subgroup, range(4))
        (tmp_path / f"done{comm.rank}").touch()
        eventually(lambda: len(list(tmp_path.glob("done*"))) == 3)
        return error.ranks

    assert spawn(rank, 4) == [(3,), (3,), (3,), None]


@pytest.mark.parametrize("memory", ["host", "device"])
def test_a_stalled_reader_never_returns_lent_data_that_was_overwritten(memory):
    def rank():
        comm = use(collectives.init(), LENDING)
        reader = comm.broadcast_value(os.getpid(), root=1)
        array = (hixl.current_device() if memory == "device" else np).zeros(50_000)
        array = np.asarray(array)
        if comm.rank == 1:
            array.fill(1)
            work = comm.nonblocking.broadcast(array)
            time.sleep(0.5)  # by now the broadcast has started, and waits for rank 0
            os.kill(reader, signal.SIGSTOP)
            return caught(work.wait)
        eventually(lambda: psutil.Process(reader).status() == psutil.STATUS_STOPPED)
        comm.timeout_s = 0.3
        error = caught(comm.broadcast, array)
        array.fill(666)
        os.kill(reader, signal.SIGCONT)
        return error

    for error in spawn(rank, 2):
        assert isinstance(error, TimeoutError) and "no reply from rank 1" in str(error)


@every_path
def test_abort_reaches_all_pending_work_but_no_other_group(options):
    def rank():
        world = collectives.init()
        comm, works = world.split(0), []
        if comm.rank != 3:
            works = [comm.nonblocking.barrier(), comm.nonblocking.recv(np.empty(1), 3)]
        world.barrier()
        if comm.rank == 3:
            comm.abort("bad batch")
        eventually(lambda: all(work.done() for work in works))
        errors = [*(work.error() for work in works), caught(comm.barrier)]
        world.barrier()
        return {(type(error), str(error)) for error in errors}

    expected = {(hixl.AbortedError, "rank 3 aborted group 'world/0': bad batch")}
    assert spawn(rank, **options) == [expected] * 4


@every_path
@pytest.mark.slow
def test_a_signal_ends_a_wait_and_the_others_are_notified(options, tmp_path):
    def rank():
        comm = collectives.init()
        if comm.rank == 3:
            eventually((tmp_path / "interrupted").exists)
        if comm.rank != 0:
            return str(caught(forever, comm, np.ones(1)))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            forever(comm, np.ones(1))
        return (tmp_path / "interrupted").touch()

    for message in spawn(rank, **options)[1:]:
        assert "rank 0 left all_reduce" in message and "KeyboardInterrupt" in message


@every_path
@pytest.mark.slow
def test_ranks_that_finish_and_exit_do_not_fail_a_slower_one(options):
    def slowly(block, num_blocks, total, other, count):
        time.sleep(0.1)
        total += other

    def rank():
        comm = collectives.init()
        return comm.reduce(np.full(100_000, comm.rank), slowly)

    assert (spawn(rank, **options)[0] == 6).all()


@every_path
def test_a_rank_that_exits_early_is_named(options):
    def rank():
        comm = collectives.init()
        return None if comm.rank == 3 else caught(comm.barrier).ranks

    assert spawn(rank, **options) == [(3,), (3,), (3,), None]


@pytest.mark.parametrize("nprocs", [2, [1, 1]], ids=["shm", "zmq"])
class TestPointToPoint:
    def test_a_send_to_an_exited_peer_fails_but_its_last_message_arrives(self, nprocs):
        def rank():
            comm = collectives.init()
            peer = comm.broadcast_value(os.getpid(), root=1)
            if comm.rank == 1:
                return comm.send(np.arange(5), 0)
            eventually(lambda: is_gone(peer))
            last = comm.recv(np.empty(5, int), 1).tolist()
            errors = [caught(comm.recv, np.empty(1), 1), caught(comm.send, np.ones(1), 1)]
            comm.close()
            return last, {type(error) for error in errors}

        assert spawn(rank, nprocs)[0] == ([0, 1, 2, 3, 4], {hixl.PeerLostError})

    def test_many_sends_to_a_paused_peer_are_held_back_and_arrive_in_order(self, nprocs):
        def rank():
            comm = collectives.init()
            if comm.rank == 0:
                works = [comm.nonblocking.send(np.full(512, n), 1) for n in range(2000)]
                time.sleep(0.5)
                let_through = sum(work.done() for work in works)
                comm.barrier()
                return let_through, [work.wait() for work in works].count(None)
            comm.barrier()
            return [int(comm.recv(np.empty(512, int), 0)[-1]) for _ in range(2000)]

        (let_through, finished), received = spawn(rank, nprocs)
        assert let_through * 4096 <= 2 << 20 and finished == 2000
        assert received == list(range(2000))

    def test_small_sends_do_not_wait_for_a_peer_that_is_in_a_collective(self, nprocs):
        def rank():
            comm = collectives.init()
            for number in range(100 * (comm.rank == 0)):
                comm.send(np.full(2048, number), 1)
            comm.barrier()
            return [comm.recv(np.empty(2048, int), 0)[0] for _ in range(100 * comm.rank)]

        assert spawn(rank, nprocs)[1] == list(range(100))

    def test_a_timeout_or_a_mismatch_fails_only_its_own_transfer(self, nprocs):
        def rank():
            comm = collectives.init()
            peer, large = 1 - comm.rank, np.zeros(100_000 + comm.rank)
            comm.timeout_s = 0.3
            late = caught(comm.send, large, peer, tag=9), caught(comm.recv, large, peer, tag=8)
            comm.timeout_s = 60
            odd = caught(comm.recv if comm.rank else comm.send, large, peer)
            comm.batch(
                [collectives.Send(np.ones(1), peer, 9), collectives.Recv(large[:1], peer, 9)]
            )
            return [(type(error), error.ranks) for error in late], str(odd), large[0]

        for rank_, (late, odd, value) in enumerate(spawn(rank, nprocs)):
            assert late == [(hixl.WaitTimeoutError, (1 - rank_,))] * 2 and value == 1
            assert "rank 0 sends 100000 x float64 but rank 1 expects 100001 x float64" in odd

    def test_closing_fails_what_is_pending(self, nprocs):
        def rank():
            comm = collectives.init()
            works = [comm.nonblocking.recv(np.empty(1), comm.rank)]
            assert isinstance(caught(works[0].wait, 0.05), TimeoutError)
            with pytest.raises(KeyError), comm:
                raise KeyError
            return type(works[0].error())

        assert spawn(rank, nprocs) == [hixl.AbortedError] * 2


def test_a_rank_that_cannot_map_its_servers_memory_falls_back_and_warns(capfd):
    def rank():
        def refuse(*_):
            raise hixl.StaleHandleError("another container")

        if os.environ["RANK"] == "2":
            links.open_segment = refuse
        comm = collectives.init().split(0)
        return comm.path_to(0), comm.all_reduce(np.ones(9)).sum()

    assert spawn(rank, 3) == [("shm", 27), ("shm", 27), ("zmq", 27)]
    assert capfd.readouterr().err.count("falls back to ZeroMQ") == 1


def test_ranks_with_different_settings_all_raise():
    def rank():
        return str(caught(collectives.init, strict_order=os.environ["RANK"] == "1"))

    assert all("strict_order=True on rank 1" in message for message in spawn(rank, 2))


def test_a_signal_handler_cannot_deadlock_the_call_it_interrupts(tmp_path):
    def rank():
        comm, errors = collectives.init(), []
        if comm.rank == 1:
            return eventually((tmp_path / "over").exists)
        signal.signal(
            signal.SIGALRM, lambda *_: (errors.append(caught(comm.barrier)), comm.close())
        )
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        errors.append(caught(comm.barrier))
        (tmp_path / "over").touch()
        return list(map(type, errors))

    assert spawn(rank, 2)[0] == [hixl.UsageError, hixl.AbortedError]


def test_a_failure_that_nobody_waits_for_is_logged(capfd):
    def rank():
        comm = collectives.init()
        comm.nonblocking.all_reduce(np.ones(comm.rank + 1))
        comm.barrier()

    spawn(rank, 2)
    assert capfd.readouterr().err.count("nobody waited for failed: the ranks of group") == 2
