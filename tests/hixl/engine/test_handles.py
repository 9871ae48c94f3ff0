"""Every handle that an engine returns behaves as a `Work`."""

import asyncio
import queue
import threading

import numpy as np
import pytest

import hixl
from hixl.base.units import MiB
from tests.hixl.engine.conftest import Target
from tests.support import caught, eventually

KINDS = ("small read", "large read", "write with notification", "notify", "connect")


def starter(kind, engine, target):
    """Returns a function that starts one operation."""
    descriptor, mine = target.register(8 * MiB), np.zeros(8 * MiB, "u1")
    if kind == "connect":
        return lambda: engine.start_connect(descriptor)
    local, remote = engine.register(mine), engine.open(descriptor)
    return {
        "small read": lambda: engine.read(local, 0, remote, 0, 8),
        "large read": lambda: engine.read(local, 0, remote, 0, mine.nbytes),
        "write with notification": lambda: engine.write(local, 0, remote, 0, 8 * MiB, notify="x"),
        "notify": lambda: remote.peer.notify("x"),
    }[kind]


def observe(work):
    """Add a callback. The returned queue gets its argument, its thread, and the error it saw."""
    calls = queue.SimpleQueue()
    work.add_done_callback(lambda w: calls.put((w, threading.current_thread(), w.error())))
    return calls


async def awaited(work):
    return await work


@pytest.mark.parametrize("how", ["poll", "wait", "await", "callback"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_success_is_seen_in_every_way(engine, shared_target, kind, how):
    work = starter(kind, engine, shared_target)()
    if how == "poll":
        eventually(work.done)
    elif how == "wait":
        work.wait(30)
    elif how == "await":
        asyncio.run(awaited(work))
    calls = observe(work)
    argument, thread, error = calls.get(timeout=30)
    assert argument is work and thread is not threading.current_thread() and error is None
    assert isinstance(work, hixl.Work) and work.done() and not work.cancel()
    assert work.wait(0) is (engine.peers()[0] if kind == "connect" else None) and calls.empty()


@pytest.mark.parametrize("ending", ["cancel", "kill", "close"])
@pytest.mark.parametrize("kind", ["large read", "notify", "connect"])
def test_a_failure_is_seen_in_every_way(engine, start_process, kind, ending):
    target = Target(start_process(), "zmq")
    start = starter(kind, engine, target)
    target.process.pause()
    calls = observe(work := start())
    assert isinstance(caught(work.wait, 0.01), hixl.WaitTimeoutError)
    assert not work.done() and work.error() is None and calls.empty()

    expected = hixl.AbortedError
    if ending == "cancel":
        assert work.cancel()
    elif ending == "close":
        engine.close()
    else:
        target.process.kill()
        expected = hixl.StaleHandleError if kind == "connect" else hixl.PeerLostError
    errors = calls.get(timeout=30)[2], work.error(), caught(work.wait)
    assert {type(each) for each in (*errors, caught(asyncio.run, awaited(work)))} == {expected}
    assert work.done() and calls.empty()


def test_a_cancelled_connect_leaves_the_connection_to_other_callers(engine, start_process):
    target = Target(start_process(), "zmq")
    descriptor = target.register(8)
    target.process.pause()
    cancelled, kept = engine.start_connect(descriptor), engine.start_connect(descriptor)
    assert cancelled.cancel()
    target.process.resume()
    assert kept.wait(30).is_connected and isinstance(cancelled.error(), hixl.AbortedError)
