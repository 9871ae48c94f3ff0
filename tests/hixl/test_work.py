"""`Work`, `Promise`, `Deferred` and the callback queue."""

import asyncio
import gc
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hixl
from hixl.base.work import (
    CallbackQueue,
    Deferred,
    Promise,
    WorkContext,
    join,
    peek_error,
    when_done,
)
from tests.support import caught, eventually

ENDINGS = {
    "succeed": lambda work: work.succeed(7),
    "fail": lambda work: work.fail(hixl.PeerLostError("lost", [3])),
    "cancel": lambda work: work.cancel(),
}


@pytest.fixture
def context():
    return WorkContext(CallbackQueue())


def drain(context):
    """Wait until the callbacks of all the operations that have ended have run."""
    last, has_run = Promise(context), threading.Event()
    last.succeed()
    last.add_done_callback(lambda _: has_run.set())
    assert has_run.wait(30)


async def awaited(work, timeout_s=30):
    return await asyncio.wait_for(work, timeout_s)


def no_more_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)


def test_a_timeout_ends_only_the_wait():
    work = Promise()
    for timeout_s in (-1, 0, 0.01):
        assert isinstance(caught(work.wait, timeout_s), hixl.WaitTimeoutError)
    assert not work.done() and work.error() is None and "running" in repr(work)
    threading.Timer(0.02, work.succeed, [7]).start()
    assert work.wait(float("inf")) == work.wait(0) == 7


@pytest.mark.parametrize("first", ENDINGS)
def test_only_the_first_outcome_counts(first):
    ENDINGS[first](work := Promise())
    error = work.error()
    work.succeed(8)
    work.fail(OSError())
    assert not work.cancel() and work.done() and work.error() is error
    assert work.wait() == 7 if first == "succeed" else type(caught(work.wait)) is type(error)


def test_every_waiting_thread_wakes_and_gets_its_own_copy_of_the_error():
    work = Promise()
    with ThreadPoolExecutor(8) as pool:
        waits = [pool.submit(caught, work.wait, 30) for _ in range(8)]
        time.sleep(0.05)
        ENDINGS["fail"](work)
    errors = [each.result() for each in waits]
    assert {(type(each), each.ranks) for each in errors} == {(hixl.PeerLostError, (3,))}
    assert len(set(map(id, errors))) == 8 and work.error().__traceback__ is None


def test_cancel_uses_the_contexts_abort():
    work = Promise(WorkContext(CallbackQueue(), abort=lambda: work.fail(hixl.AbortedError("all"))))
    assert work.cancel() and str(work.error()) == "all"
    late = Promise(WorkContext(CallbackQueue(), abort=lambda: late.succeed(7)))
    assert not late.cancel() and late.wait() == 7


def test_a_coroutine_can_give_up_and_wait_again():
    work = Promise()
    assert isinstance(caught(asyncio.run, awaited(work, 0.01)), TimeoutError)
    assert not work.done() and work._hooks == []
    threading.Timer(0.02, work.succeed, [7]).start()
    assert asyncio.run(awaited(work)) == 7
    ENDINGS["fail"](failed := Promise())
    assert caught(asyncio.run, awaited(failed)).ranks == (3,)


@pytest.mark.parametrize("look", [None, peek_error, Promise.error, lambda w: caught(w.wait)])
def test_a_failure_is_logged_only_if_the_program_never_saw_it(caplog, look):
    (work := Promise()).fail(hixl.HixlError("the unseen cause"))
    if look:
        look(work)
    del work
    gc.collect()
    assert ("the unseen cause" in caplog.text) == (look in (None, peek_error))


def test_only_the_programs_own_waits_are_traced():
    marks = []
    work = Promise(WorkContext(CallbackQueue(), lambda: marks.append("(") or end))
    end = lambda: marks.append(")")  # noqa: E731
    assert not join(work, 0, is_traced=False) and marks == []
    caught(work.wait, 0)
    when_done(work, lambda: marks.append("hook"), counts_as_wait=True)
    work.succeed()
    work.wait()
    assert marks == ["(", ")", "(", ")", "hook"]


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_callback_runs_once_on_another_thread(context, ending, has_ended):
    work, calls = Promise(context), []
    if has_ended:
        ENDINGS[ending](work)
    work.add_done_callback(lambda w: calls.append((w, w.done(), threading.get_ident())))
    for end in (ENDINGS[ending], *ENDINGS.values()):
        end(work)
    drain(context)
    ((argument, was_done, thread),) = calls
    assert argument is work and was_done and thread != threading.get_ident()
    work.error()


def test_callbacks_that_race_with_the_completion_run_exactly_once(context):
    works, calls = [Promise(context) for _ in range(1000)], []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(lambda: [work.succeed() for work in works])
        for work in works:
            work.add_done_callback(calls.append)
    eventually(lambda: len(calls) >= len(works))
    drain(context)
    assert sorted(map(id, calls)) == sorted(map(id, works))


def test_callbacks_run_in_the_order_of_the_operations(context):
    busy, release, calls = threading.Event(), threading.Event(), []
    blocker, pending, *works = (Promise(context) for _ in range(5))
    blocker.add_done_callback(lambda _: (busy.set(), release.wait(30)))
    blocker.succeed()
    assert busy.wait(30)
    pending.add_done_callback(calls.append)  # it holds back none of the later ones
    for index in (2, 0, 1):
        for letter in "ab":
            works[index].add_done_callback(lambda _, name=f"{index}{letter}": calls.append(name))
        works[index].succeed()
    release.set()
    drain(context)
    assert calls == ["0a", "0b", "1a", "1b", "2a", "2b"]


def test_a_callback_may_wait_for_another_operation_and_add_callbacks(context):
    first, second, results = Promise(context), Promise(context), queue.SimpleQueue()

    def callback(_):
        results.put(second.wait(30))
        second.add_done_callback(results.put)

    first.add_done_callback(callback)
    first.succeed()
    second.succeed(7)
    assert [results.get(timeout=30) for _ in range(2)] == [7, second]


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_a_callbacks_error_is_logged_and_stops_nothing(context, caplog, error):
    def fail(_):
        raise error("the callback's cause")

    (work := Promise(context)).add_done_callback(fail)
    work.succeed(7)
    drain(context)
    assert "the callback's cause" in caplog.text and work.wait() == 7
    assert isinstance(caught(work.add_done_callback, None), hixl.UsageError)


def test_the_callback_thread_ends_when_it_is_idle(context):
    work, threads = Promise(context), queue.SimpleQueue()
    work.add_done_callback(lambda _: threads.put(threading.current_thread()))
    work.succeed()
    (thread := threads.get(timeout=30)).join(30)
    assert not thread.is_alive()


def test_without_threads_callbacks_still_run_and_background_work_fails(context, monkeypatch):
    work, calls = Promise(context), []
    work.add_done_callback(calls.append)
    no_more_threads(monkeypatch)
    work.succeed()
    assert calls == [work]
    assert "another thread" in str(caught(Deferred(int).wait, 1))
    assert Deferred(int).wait() == 0


def test_a_forked_child_runs_its_own_callbacks_and_none_of_its_parents(start_process):
    parent = start_process()
    parent.run("""
        import threading
        from hixl.base.work import Promise

        busy, release, calls = threading.Event(), threading.Event(), []
        blocker, queued = Promise(), Promise()
        blocker.add_done_callback(lambda _: (busy.set(), release.wait()))
        queued.add_done_callback(lambda _: calls.append("parent's"))
        blocker.succeed(), busy.wait(), queued.succeed()
        if (child := os.fork()) == 0:
            own, has_run = Promise(), threading.Event()
            own.add_done_callback(lambda _: has_run.set())
            own.succeed()
            os._exit(7 * (has_run.wait(20) and calls == []))
        release.set()
    """)
    assert parent("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 7
    eventually(lambda: parent("calls") == ["parent's"])


def test_a_deferred_action_runs_once_on_the_thread_that_waits():
    threads = []
    work = Deferred(lambda: threads.append(threading.current_thread()) or 7)
    assert threads == [] and work.wait() == work.wait() == 7 and work.done()
    assert threads == [threading.current_thread()]
    assert isinstance(caught(Deferred(lambda: 1 / 0).wait), ZeroDivisionError)


@pytest.mark.parametrize(
    "start",
    [
        lambda work: work.done(),
        lambda work: caught(work.wait, 0),
        lambda work: work.add_done_callback(id),
        lambda work: caught(asyncio.run, awaited(work, 0.01)),
    ],
    ids=["done", "timed wait", "callback", "await"],
)
def test_any_other_use_runs_a_deferred_action_in_the_background(start):
    threads, release = [], threading.Event()
    work = Deferred(lambda: threads.append(threading.current_thread()) or release.wait(30))
    start(work)
    eventually(lambda: threads)
    assert not work.done()
    release.set()
    assert work.wait() is True and len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_ctrl_c_ends_the_wait_for_a_deferred_action_but_not_the_operation():
    caller = threading.current_thread()

    def action():
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        return 7

    with pytest.raises(KeyboardInterrupt):
        (work := Deferred(action)).wait()
    assert work.wait(30) == 7
