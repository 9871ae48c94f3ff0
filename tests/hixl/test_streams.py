import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hixl
from tests.support import caught, eventually

AXPY = """
void axpy(int64_t block, int64_t num_blocks, float* y, const float* x, float a, int64_t n) {
  for (int64_t i = n * block / num_blocks; i < n * (block + 1) / num_blocks; ++i) y[i] += a * x[i];
}
"""


@pytest.fixture
def stream():
    with hixl.Stream() as started:
        yield started


@pytest.fixture
def barrier(stream):
    """Blocks `stream` until it is set."""
    released = threading.Event()
    stream.call(released.wait, 60)
    yield released
    released.set()


def fail():
    raise OSError("the cause")


def test_work_runs_in_order_in_the_background(stream, barrier):
    source, buffer, seen = np.arange(5.0), hixl.current_device().zeros(5, "float64"), []
    stream.copy(buffer, source)
    stream.launch(lambda block, count, array: seen.append((block, count, array[block])), 3, buffer)
    stream.call(seen.append, "last")
    source += 10
    assert not stream.done() and isinstance(caught(stream.synchronize, 0.01), hixl.WaitTimeoutError)
    barrier.set()
    stream.synchronize()
    assert seen == [(0, 3, 10), (1, 3, 11), (2, 3, 12), "last"] and stream.done()


@pytest.mark.parametrize("count", [0, 1, 1000, 3_000_001])
def test_a_copy_takes_any_size_strides_and_overlap(stream, count):
    memory = np.random.default_rng(0).integers(0, 1 << 30, 2 * count + 1, "int32")
    expected = memory.copy()
    spans = slice(count), slice(count + 1, None), slice(1, count + 1), slice(1, None, 2)
    for target, source in ((0, 1), (2, 0), (1, 3)):
        stream.copy(memory[spans[target]], memory[spans[source]])
        expected[spans[target]] = expected[spans[source]].copy()
    stream.synchronize()
    assert np.array_equal(memory, expected)


def test_bad_arguments_are_refused_at_the_call(stream):
    kernel, array = hixl.Kernel(AXPY, "axpy"), np.zeros(4, "float32")
    cases = [
        (r"float64\[4\] to float32\[4\]", stream.copy, array, np.zeros(4)),
        ("read-only", stream.copy, bytes(4), bytes(4)),
        ("num_blocks", stream.launch, kernel, -1),
        ("num_blocks", stream.launch, kernel, array),
        ("a kernel is", stream.launch, AXPY, 1),
        ("contiguous", stream.launch, kernel, 1, array[::2], array, 1, 2),
        ("64 bits", stream.launch, kernel, 1, array, array, 1, 2**64),
        (r"double\*, float\*", stream.launch, kernel, 1, np.zeros(4), array, 1, 4),
        ("const float", stream.launch, kernel, 1, np.frombuffer(bytes(16), "f4"), array, 1, 4),
        ("too few arguments", stream.launch, kernel, 1, array),
        ("pointer from integer", stream.launch, kernel, 1, 7, array, 1, 4),
        ("float-conversion", stream.launch, kernel, 1, array, array, 4, 0.5),
        ("function", stream.call, None),
        ("Event", stream.wait, stream),
        ("graph", stream.replay, None),
    ]
    for cause, call, *arguments in cases:
        with pytest.raises(hixl.UsageError, match=cause):
            call(*arguments)


@pytest.mark.parametrize(("num_blocks", "count"), [(0, 9), (1, 9), (7, 1000), (500, 8_000_000)])
def test_a_c_kernel_runs_each_block_once(stream, num_blocks, count):
    x = np.random.default_rng(0).random(count, "float32")
    y = hixl.current_device().array(x)
    stream.launch(hixl.Kernel(AXPY, "axpy"), num_blocks, y, x, np.float32(0.3), count)
    stream.synchronize()
    assert np.array_equal(y.numpy(), x + np.float32(0.3) * x if num_blocks else x)


def test_a_compilers_error_is_shown_whole():
    source = (
        "void f(long block, long num_blocks) {\n"
        + "".join(f"  lost{n}++;\n" for n in range(40))
        + "}"
    )
    error = caught(hixl.Kernel, source, "f")
    assert isinstance(error, hixl.CompileError) and "f.c:2:" in str(error)
    assert all(f"lost{n}++;" in str(error) for n in range(40))
    assert "saxpy" in str(caught(hixl.Kernel, AXPY, "saxpy"))
    assert "absent" in str(caught(hixl.Kernel, "void absent(void); void f() { absent(); }", "f"))
    assert "not the name" in str(caught(hixl.Kernel, AXPY, "../axpy"))


def test_kernels_are_cached_by_source_and_flags_and_survive_a_damaged_cache(
    tmp_path, start_process
):
    calls, wrapper = tmp_path / "calls", tmp_path / "cc"
    wrapper.write_text(f'#!/bin/sh\necho >> "{calls}"\nexec cc "$@"\n')
    wrapper.chmod(0o755)

    def launch(value, **env):
        calls.write_text("")
        process = start_process(CC=str(wrapper), **env)
        process.run(f"""
            source = "void f(long block, long num_blocks, double* x) {{ *x = VALUE; }}"
            kernel = hixl.Kernel(source, "f", flags=["-DVALUE={value}"])
            with hixl.Stream() as stream:
                stream.launch(kernel, 1, x := np.zeros(1))
        """)
        return process("float(x[0])"), len(calls.read_text())

    assert [launch(1), launch(1), launch(2)] == [(1, 2), (1, 0), (2, 2)]
    for library in (tmp_path / "kernels").iterdir():
        (draft := tmp_path / "draft").write_bytes(library.read_bytes()[:5000])
        draft.replace(library)
    assert [launch(1), launch(1, HIXL_KERNEL_CACHE="/dev/null/x")] == [(1, 2), (1, 2)]
    assert start_process(CC="no-such-compiler")("hixl.Kernel('', 'f')") == "CompileError"


def test_a_failure_skips_later_work_and_surfaces_once_at_the_next_synchronize(stream):
    seen = []
    stream.call(fail)
    stream.call(seen.append, "skipped")
    event = stream.record()
    with hixl.Stream() as other:
        other.wait(event)
        other.call(seen.append, "skipped too")
        assert isinstance(caught(other.synchronize).__cause__, OSError)
    with pytest.raises(OSError, match="the cause"):
        stream.synchronize()
    stream.call(seen.append, "run")
    stream.record(event).synchronize()
    assert seen == ["run"]


def test_an_event_orders_two_streams_and_times_them(stream, barrier):
    seen, start = [], stream.record()
    stream.call(time.sleep, 0.05)
    stream.call(seen.append, "first")
    end = stream.record()
    with hixl.Stream() as other:
        other.wait(hixl.Event())  # never recorded
        other.wait(end)
        other.call(seen.append, "second")
        assert not end.done() and isinstance(caught(end.synchronize, 0.01), hixl.WaitTimeoutError)
        since = time.monotonic()
        barrier.set()
    assert seen == ["first", "second"] and end.done()
    assert 0.05 <= end.seconds_since(start) <= time.monotonic() - since
    assert "never been recorded" in str(caught(end.seconds_since, hixl.Event()))


def test_a_later_record_on_another_stream_does_not_end_an_earlier_wait(stream, barrier):
    event, seen = stream.record(), []
    with hixl.Stream() as waiter, hixl.Stream() as other:
        waiter.wait(event)
        waiter.call(seen.append, "too soon")
        other.record(event)
        other.synchronize()
        time.sleep(0.1)
        assert seen == []
        barrier.set()


def test_an_event_crosses_processes_until_its_owner_dies(stream, start_process):
    owner = start_process()
    owner.run("""
        stream, event, buffer = hixl.Stream(), hixl.Event(), device.zeros(1)
        stream.call(time.sleep, 0.3), stream.call(buffer.numpy().fill, 5), stream.record(event)
    """)
    event, mine = hixl.open_event(owner("event.export()")), np.zeros(1, "float32")
    stream.wait(event)
    stream.copy(mine, hixl.open_buffer(owner("buffer.export()")))
    stream.synchronize()
    assert mine[0] == 5 and "only the process that made" in str(caught(stream.record, event))
    assert "not the handle of an event" in str(caught(hixl.open_event, owner("buffer.export()")))

    owner.run("stream.call(abs, None), stream.record(event)")
    assert isinstance(caught(event.synchronize), hixl.AbortedError)
    owner("stream.synchronize()")
    owner.run("stream.call(time.sleep, 500), stream.record(event)")
    stream.wait(event)
    owner.kill()
    assert isinstance(caught(stream.synchronize, 20), hixl.PeerLostError)


def test_a_stream_waits_for_its_transfers(stream):
    theirs, mine, kept = np.ones(8 << 20, "u1"), np.zeros(8 << 20, "u1"), np.zeros(8 << 20, "u1")
    with hixl.Engine(transport="zmq") as engine:
        region = engine.register(theirs)
        prepared = engine.prepare_read(mine, 0, engine.open(region.descriptor), 0, mine.nbytes)
        stream.call(prepared.post)
        stream.copy(kept, mine)
        stream.call(region.close)
        stream.call(prepared.post, timeout_s=30)
        assert isinstance(caught(stream.synchronize), hixl.StaleHandleError) and kept.all()


def test_a_replay_does_what_the_captured_calls_would(stream):
    kernel, event = hixl.Kernel(AXPY, "axpy"), hixl.Event()

    def step(x, y):
        stream.launch(kernel, 2, y, x, 2, 10)
        stream.copy(x[:5], y[5:])
        stream.call(np.negative, y, out=y)
        stream.launch(kernel, 1, x, y, 0.5, 10)
        stream.record(event)

    eager, replayed = np.ones((2, 2, 10), "float32")
    with stream.capture() as graph:
        step(*replayed)
        assert "capturing" in str(caught(stream.synchronize))
    stream.synchronize()
    assert (replayed == 1).all()
    with hixl.Stream() as other:
        for _ in range(4):
            step(*eager)
            other.replay(graph)
        event.synchronize()
        assert np.array_equal(eager, replayed) and len(np.unique(eager)) == 4

    with pytest.raises(OSError), stream.capture() as unfinished:
        fail()
    assert "without an error" in str(caught(stream.replay, unfinished))


def test_a_dropped_stream_finishes_its_work_ends_its_thread_and_logs_its_failure(caplog):
    stream, seen = hixl.Stream(), []
    stream.call(lambda: seen.append(threading.current_thread()))
    stream.call(fail)
    del stream
    gc.collect()
    eventually(lambda: seen and not seen[0].is_alive())
    assert "nobody synchronized" in caplog.text and "the cause" in caplog.text


def test_misuse_that_would_hang_is_refused(stream, start_process):
    stream.call(stream.synchronize)
    assert "cannot wait for the stream" in str(caught(stream.synchronize))
    stream.close()
    assert "closed" in str(caught(stream.call, print))

    parent = start_process()
    parent.run("from tests.support import caught; stream = hixl.Stream()")
    child = parent("os.fork() or os._exit(7 * ('parent' in str(caught(stream.synchronize))))")
    assert os.waitstatus_to_exitcode(parent(f"os.waitpid({child}, 0)[1]")) == 7


def test_every_thread_that_waited_for_skipped_work_gets_the_failure(stream, barrier):
    stream.call(fail)
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(caught, stream.synchronize) for _ in range(2)]
        eventually(lambda: stream._worker._queue.qsize() == 3)
        barrier.set()
    assert [str(each.result()) for each in waits] == ["the cause"] * 2
