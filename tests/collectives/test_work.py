"""Every kind of handle that a communicator returns supports all of `Work`."""

import asyncio
import gc
import os
import queue
import threading
import time
import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import collectives
import hixl
from collectives import ExpertParallel, Recv, Send
from collectives.runtime.backlog import Backlog
from collectives.runtime.handles import CallWork
from launcher import spawn
from tests.collectives.checklist import Checklist
from tests.support import caught, eventually

CHECKS = Checklist()
check = CHECKS.add

COLLECTIVES = ("native", "staged", "on a stream", "moe")
RECEIVES = ("recv", "recv on a stream")
IDS = np.zeros((1, 1), int)


class Starter:
    """Starts an operation of each kind on a new communicator of two ranks."""

    def __init__(self, world):
        self.comm, self.stream = world.split(0), hixl.Stream()
        self.moe, self.peer = ExpertParallel(self.comm, 2), 1 - world.rank

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.comm.__exit__(*exception)
        self.stream.__exit__(*exception)

    def start(self, kind, array=None):
        array = np.ones((1, 8), "f4") if array is None else array
        match kind:
            case "native":
                return self.comm.nonblocking.all_reduce(array)
            case "staged":  # not contiguous, so it goes through the backlog
                return self.comm.nonblocking.all_reduce(array[:, ::2])
            case "on a stream":
                return self.comm.on(self.stream).all_reduce(array)
            case "moe":
                return self.moe.nonblocking.dispatch(array, IDS)
            case "recv":
                return self.comm.nonblocking.recv(array, self.peer)
            case "recv on a stream":
                return self.comm.on(self.stream).recv(array, self.peer)

    def match(self, kind):
        """Make the peer's side of `start(kind)`."""
        if kind in RECEIVES:
            self.comm.send(np.ones((1, 8), "f4"), self.peer)
        else:
            self.start(kind).wait()

    def block_stream(self):
        """Returns the event that unblocks it."""
        self.stream.call((event := threading.Event()).wait)
        return event


def log_callbacks(works):
    log = []
    for index, work in enumerate(works):
        work.add_done_callback(lambda _, index=index: log.append(index))
    return log


def assert_in_order(log, count):
    eventually(lambda: len(log) == count)
    assert log == list(range(count))


@check
def poll_wait_await_and_callback(world):
    async def wait_for(work):
        return await work

    for kind in COLLECTIVES + RECEIVES:
        with Starter(world) as starter:
            if world.rank == 1:
                world.barrier()
                time.sleep(0.05)
                starter.match(kind)
                continue
            work, called = starter.start(kind), queue.SimpleQueue()
            work.add_done_callback(called.put)
            assert isinstance(caught(work.wait, 0.02), hixl.WaitTimeoutError), kind
            assert not work.done() and work.error() is None and called.empty()
            world.barrier()
            result = asyncio.run(wait_for(work))
            assert result is not None and result is work.wait() and work.done()
            assert called.get(timeout=20) is work
            assert not work.cancel() and work.error() is None


@check
def callbacks_of_mixed_handles_run_in_call_order(world):
    rng = np.random.default_rng(0)
    with Starter(world) as starter:
        for _ in range(40):
            log, works = [], []
            for index, kind in enumerate(rng.choice(COLLECTIVES, 8)):
                works.append(starter.start(kind))
                works[-1].add_done_callback(lambda _, index=index, log=log: log.append(index))
            for work in reversed(works):
                work.wait()
                assert all(earlier.done() for earlier in works[: works.index(work)])
            assert_in_order(log, 8)


@check
def a_queued_step_is_done_before_the_core_may_start_another(world):
    remove, states = Backlog._remove, []
    Backlog._remove = lambda backlog, work: (states.append(work.done()), remove(backlog, work))
    with Starter(world) as starter:
        for kind in COLLECTIVES[1:]:
            starter.start(kind).wait()
    Backlog._remove = remove
    assert states == [True] * 3


@check
def a_mismatch_keeps_the_order(world):
    with Starter(world) as starter:
        for _ in range(10):
            arrays = np.ones((1, 8 + world.rank), "f4"), None, None
            works = [starter.start("native", array) for array in arrays]
            log = log_callbacks(works)
            works[-1].wait()
            assert isinstance(works[0].error(), hixl.MismatchError)
            assert_in_order(log, 3)


@check
def a_pending_receive_does_not_hold_back_later_callbacks(world):
    for kind in RECEIVES:
        with Starter(world) as starter:
            log = log_callbacks([starter.start(kind), starter.start("native")])
            eventually(lambda log=log: log == [1])
            world.barrier()
            starter.match(kind)
            eventually(lambda log=log: log == [1, 0])


@check
def callbacks_may_start_and_wait_for_collectives(world):
    with Starter(world) as starter:
        kinds, sums = [*COLLECTIVES * 3], queue.SimpleQueue()

        def start_next(_=None):
            sums.put(int(starter.comm.all_reduce(np.array(len(kinds)))))
            if kinds:
                starter.start(kinds.pop()).add_done_callback(start_next)

        start_next()
        assert [sums.get(timeout=20) for _ in range(13)] == list(range(24, -1, -2))


@check
def cancelling_a_collective_aborts_the_communicator_on_every_rank(world):
    for kind in COLLECTIVES:
        with Starter(world) as starter:
            array = np.ones((1, 8), "f4")
            if world.rank == 0:
                work = starter.start(kind, array)
                time.sleep(0.05)
                assert work.cancel() and work.done() and not work.cancel(), kind
                array.fill(7)
                assert isinstance(caught(work.wait), hixl.AbortedError)
                if kind == "on a stream":
                    assert isinstance(caught(starter.stream.synchronize), hixl.AbortedError)
            world.barrier()
            if world.rank == 1 and kind == "native":  # its data arrives too late to be written
                with suppress(hixl.AbortedError):
                    starter.match(kind)
            world.barrier()
            assert world.rank == 1 or (array == 7).all()
            world.barrier()
        with Starter(world) as starter:
            pending = starter.start("recv")
            world.barrier()
            assert world.rank == 1 or starter.start(kind).cancel()
            error = caught(pending.wait)
            assert isinstance(error, hixl.AbortedError) and error.ranks == (0,)
            assert "a collective was cancelled" in str(error)
            if world.rank == 0 and kind == "on a stream":
                caught(starter.stream.synchronize)


@check
def cancelling_does_not_wait_for_a_blocked_stream_and_keeps_the_order(world):
    for cancelled in range(5):
        with Starter(world) as starter:
            if world.rank == 0:
                blocker = starter.block_stream()
                kinds = "native", "native", "on a stream", "moe", "native"
                works = [starter.start(kind) for kind in kinds]
                log = log_callbacks(works)
                assert works[cancelled].cancel()
                assert all(work.done() for work in works[:cancelled])
                blocker.set()
                assert_in_order(log, 5)
                assert {type(work.error()) for work in works} == {hixl.AbortedError}
                assert isinstance(caught(starter.stream.synchronize), hixl.AbortedError)
            world.barrier()


@check
def closing_fails_a_collective_on_a_blocked_stream(world):
    with Starter(world) as starter:
        blocker, works = starter.block_stream(), [starter.start(k) for k in ("on a stream", "moe")]
        with pytest.raises(KeyError), starter.comm:
            raise KeyError
        assert [type(work.error()) for work in works] == [hixl.AbortedError] * 2
        blocker.set()
        assert isinstance(caught(starter.stream.synchronize), hixl.AbortedError)


@check
def cancelling_a_send_or_receive_leaves_the_group_and_the_stream_usable(world):
    with Starter(world) as starter:
        comm, peer, large = starter.comm, starter.peer, np.zeros(300_000)
        on_stream = comm.on(starter.stream)
        for calls, blocks in ((comm.nonblocking, False), (on_stream, False), (on_stream, True)):
            for name, arguments in {
                "recv": (large, peer, 1),
                "recv_any": (large, 1),
                "send": (large, peer, 2),
                "batch": ([Send(large, peer, 2), Recv(large, peer, 1)],),
            }.items():
                blocker = starter.block_stream() if blocks else threading.Event()
                work, called = getattr(calls, name)(*arguments), queue.SimpleQueue()
                work.add_done_callback(called.put)
                time.sleep(0.01)
                assert work.cancel() and not work.cancel(), name
                assert isinstance(work.error(), hixl.AbortedError)
                assert "was cancelled" in str(work.error()) and called.get(timeout=20) is work
                blocker.set()
            comm.barrier()
            # The same tags work again, and no data reaches the cancelled receives.
            for tag in (1, 2):
                sent, received = np.full(300_000, float(tag)), np.empty(300_000)
                calls.batch([Send(sent, peer, tag), Recv(received, peer, tag)]).wait()
                assert (received == tag).all() and not large.any()
            comm.barrier()
        starter.stream.synchronize()


@check
def arrays_are_freed_without_the_garbage_collector(world):
    gc.disable()
    for kind in COLLECTIVES + RECEIVES:
        for cancels in (False, True):
            with Starter(world) as starter:
                if world.rank == 0:
                    array, called = np.ones((1, 8), "f4"), threading.Event()
                    work, is_alive = starter.start(kind, array), weakref.ref(array)
                    work.add_done_callback(lambda _, called=called: called.set())
                    assert work.cancel() if cancels else work.wait() is not None
                    assert called.wait(20)
                    if cancels and kind == "on a stream":
                        with suppress(hixl.AbortedError):
                            starter.stream.synchronize()
                    del array
                    work = work if cancels else None  # a result may be the array
                    eventually(lambda is_alive=is_alive: is_alive() is None, 5)
                elif not cancels:
                    starter.match(kind)
                world.barrier()
    gc.enable()


@pytest.mark.parametrize("nprocs", [2, [1, 1]], ids=["shm", "zmq"])
def test_suite(nprocs):
    for rank, outcomes in enumerate(spawn(CHECKS.run, nprocs, timeout_s=200)):
        failures = [f"{name}: {each}" for name, each in outcomes.items() if each != "passed"]
        assert not failures, f"rank {rank}: {failures[0]}"
        assert outcomes.keys() == CHECKS.keys()


def test_a_handle_that_another_thread_is_completing_counts_as_done(monkeypatch):
    complete, holds_lock = hixl.Work._complete, threading.Event()

    def complete_slowly(*arguments):
        holds_lock.set()
        time.sleep(0.1)
        complete(*arguments)

    monkeypatch.setattr(hixl.Work, "_complete", complete_slowly)
    monkeypatch.setattr("collectives.runtime.handles.CHECK_INTERVAL_S", 20)
    work = CallWork(SimpleNamespace(has_succeeded=lambda: True, result=lambda: 5), {}, None)
    threading.Thread(target=work.done).start()
    assert holds_lock.wait(20) and work.done() and work.wait() == 5


def test_a_forked_child_cannot_cancel_its_parents_receive():
    def rank():
        comm = collectives.init()
        work = comm.nonblocking.recv(np.zeros(1), 0)
        if (child := os.fork()) == 0:
            os._exit("parent process" not in str(caught(work.cancel)))
        status = os.waitpid(child, 0)[1]
        comm.send(np.ones(1), 0)
        return status, work.wait()[0]

    assert spawn(rank, 1) == [(0, 1)]
