"""Events and streams as `Work`, and in coroutines."""

import asyncio
import queue
import threading

import pytest

import hixl
from tests.support import caught, eventually


@pytest.fixture
def stream():
    with hixl.Stream() as started:
        yield started


@pytest.fixture
def block(stream):
    """Each call blocks the stream at that point, and returns the function that releases it."""
    flags = []

    def enqueue():
        flags.append(flag := threading.Event())
        stream.call(flag.wait, 60)
        return flag.set

    yield enqueue
    for flag in flags:
        flag.set()


@pytest.fixture(params=["stream", "event", "opened event"])
def mark(request, stream):
    """Each call returns an object that stands for the stream's work so far."""
    event = hixl.Event()
    seen = hixl.open_event(event.export()) if request.param == "opened event" else event
    return lambda: stream if request.param == "stream" else stream.record(event) and seen


def fail():
    raise OSError("the cause")


def waiting_threads():
    return [thread for thread in threading.enumerate() if thread.name == "hixl-event"]


async def awaited(awaitable, timeout_s=30):
    return await asyncio.wait_for(awaitable, timeout_s)


def test_a_completion_covers_the_work_so_far_and_no_later_work(block, mark):
    release, calls = block(), queue.SimpleQueue()
    work = mark().completion()
    work.add_done_callback(calls.put)
    block()
    later = mark().completion()
    assert not work.done() and isinstance(caught(work.wait, 0.01), hixl.WaitTimeoutError)
    release()
    assert calls.get(timeout=30) is work and work.wait() is None and not work.cancel()
    assert not later.done() and asyncio.run(awaited(work)) is None


def test_an_event_that_is_reached_or_was_never_recorded_is_complete(stream):
    (reached := stream.record()).synchronize()
    for event in (hixl.Event(), reached, hixl.open_event(reached.export())):
        assert event.completion().done() and asyncio.run(awaited(event)) is None


def test_cancelling_ends_only_the_wait_and_leaves_no_thread(stream, block, mark):
    release, seen = block(), []
    stream.call(seen.append, "ran")
    point = mark()
    cancelled = point.completion()
    assert cancelled.cancel() and isinstance(caught(cancelled.wait), hixl.AbortedError)
    assert isinstance(caught(asyncio.run, awaited(point, 0.01)), TimeoutError)
    eventually(lambda: not waiting_threads())
    assert point is stream or not any(point._state._completions.values())
    threading.Timer(0.05, release).start()
    asyncio.run(awaited(point))
    assert seen == ["ran"] and isinstance(cancelled.error(), hixl.AbortedError)


def test_a_completion_reports_the_failure_and_leaves_it_stored(stream, mark):
    seen = []
    stream.call(fail)
    point = mark()
    error = caught(point.completion().wait)
    assert isinstance(error, OSError if point is stream else hixl.AbortedError)
    stream.call(seen.append, "skipped")
    assert str(caught(stream.synchronize)) == "the cause" and seen == []
    mark().completion().wait()


def test_awaiting_a_stream_clears_its_failure(stream):
    seen = []
    stream.call(fail)
    assert str(caught(asyncio.run, awaited(stream))) == "the cause"
    stream.call(seen.append, "ran")
    asyncio.run(awaited(stream))
    assert seen == ["ran"]


def test_a_later_failure_does_not_fail_an_earlier_completion(stream, block):
    release, event = block(), hixl.Event()
    works = stream.record(event).completion(), stream.completion()
    stream.call(fail)
    stream.record(event)
    release()
    caught(stream.synchronize)
    assert [work.wait(0) for work in works] == [None, None]


def test_the_completion_of_an_opened_event_fails_when_its_owner_dies(start_process):
    owner = start_process()
    owner.run("stream, event = hixl.Stream(), hixl.Event(); stream.call(time.sleep, 0.3)")
    event = hixl.open_event(owner("stream.record(event).export()"))
    asyncio.run(awaited(event))
    owner.run("stream.call(time.sleep, 500), stream.record(event)")
    work = event.completion()
    owner.kill()
    assert isinstance(caught(work.wait, 20), hixl.PeerLostError)
    eventually(lambda: not waiting_threads())


def test_a_completion_that_could_never_end_is_refused(stream):
    stream.call(stream.completion)
    assert "cannot wait for the stream" in str(caught(stream.synchronize))
    with stream.capture():
        assert "capturing" in str(caught(stream.completion))
