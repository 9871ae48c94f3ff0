import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hixl
from collectives.npu import NotCoveredError, acl
from collectives.npu.acl.handles import stream_of
from tests.support import caught, script
from tests.support import hixl as run_hixl

rt = acl.rt
TO_DEVICE, TO_HOST, WITHIN_DEVICE = 1, 2, 3


def ok(result):
    value, status = result
    assert status == 0, acl.get_recent_err_msg()
    return value


def assert_fails(result, code, words):
    assert (result[-1] if isinstance(result, tuple) else result) == code
    assert words in acl.get_recent_err_msg() and acl.get_recent_err_msg() is None


@pytest.fixture(autouse=True)
def device():
    assert acl.init() == rt.set_device(1) == 0
    yield
    assert rt.reset_device(1) == acl.finalize() == 0


def test_memory_goes_to_the_device_and_back():
    data, used = bytes(range(200)), hixl.current_device().usage().used_bytes
    first, second, host = ok(rt.malloc(200, 0)), ok(rt.malloc(256, 0)), ok(rt.malloc_host(256))
    free, total, _ = rt.get_mem_info(1)
    assert total - free == used + 512 and first % 64 == host % 64 == 0
    assert rt.memset(second, 256, 7, 256) == 0
    assert rt.memcpy(first, 200, acl.util.bytes_to_ptr(data), 200, TO_DEVICE) == 0
    assert rt.memcpy(second + 6, 250, first + 100, 100, WITHIN_DEVICE) == 0
    assert rt.memcpy(host, 256, second, 256, TO_HOST) == 0
    assert acl.util.ptr_to_bytes(host, 256) == b"\7" * 6 + data[100:] + b"\7" * 150
    assert acl.util.ptr_to_numpy(host, (1, 2), 5).tolist() == [[0x07070707, 0x65640707]]

    assert_fails(rt.memcpy(host, 256, first, 200, TO_DEVICE), 107000, "target is on the host")
    assert_fails(rt.memcpy(host, 100, first, 200, TO_HOST), 107000, "do not fit")
    assert_fails(rt.memcpy(host, 256, first + 1, 200, TO_HOST), 107000, "source has 199 bytes")
    assert_fails(rt.memcpy(0, 256, first, 200, TO_HOST), 107000, "no valid pointer")
    assert_fails(rt.free(host), 107000, "not from malloc")
    assert_fails(rt.malloc(total + 1, 0), 207001, "malloc")
    assert_fails(rt.malloc(0, 0), 107000, "positive")
    assert "on the device" in str(caught(acl.util.ptr_to_bytes, first, 1))
    assert rt.free(first) == 0
    assert_fails(rt.memcpy(host, 256, first, 200, TO_HOST), 107000, "allocated device memory")
    assert_fails(rt.free(first), 107000, "free already")
    assert rt.free(second) == rt.free_host(host) == 0
    assert hixl.current_device().usage().used_bytes == used


def test_streams_run_in_the_background_and_events_order_them():
    first, second = ok(rt.create_stream()), ok(rt.create_stream())
    start, end, memory = ok(rt.create_event()), ok(rt.create_event()), ok(rt.malloc(64, 0))
    result, released = np.zeros(64, np.uint8), threading.Event()
    assert rt.record_event(start, first) == rt.synchronize_event(start) == 0
    stream_of(first).call(released.wait, 60)
    assert rt.memset_async(memory, 64, 9, 64, first) == rt.record_event(end, first) == 0
    assert rt.stream_wait_event(second, end) == 0
    assert rt.memcpy_async(acl.util.numpy_to_ptr(result), 64, memory, 64, TO_HOST, second) == 0
    assert_fails(rt.synchronize_stream_with_timeout(second, 20), 507046, "still running")
    assert_fails(rt.event_elapsed_time(start, end), 107006, "synchronize first")
    assert (ok(rt.query_event_status(end)), ok(rt.stream_query(second))) == (0, 1)
    assert not result.any()
    released.set()
    assert rt.synchronize_device() == 0 and (result == 9).all()
    assert ok(rt.event_elapsed_time(start, end)) >= 20 and ok(rt.query_event(end)) == 0
    assert rt.reset_event(end, first) == ok(rt.query_event_status(end)) == 0
    assert rt.destroy_event(start) == rt.destroy_event(end) == rt.free(memory) == 0
    assert rt.destroy_stream(first) == 0
    assert_fails(rt.synchronize_stream(first), 107000, "destroyed")
    assert_fails(rt.synchronize_event(end), 107000, "destroyed")


def test_each_thread_needs_a_context(monkeypatch):
    default, stream = ok(rt.get_context()), ok(rt.create_stream())
    with ThreadPoolExecutor(1) as other:
        assert other.submit(rt.create_stream).result() == (0, 107002)
        assert other.submit(rt.set_context, default).result() == 0
        assert other.submit(rt.get_device).result() == (1, 0)
    context = ok(rt.create_context(3))
    assert ok(rt.get_device()) == 3
    assert_fails(rt.synchronize_stream(stream), 107003, "another context")
    assert rt.destroy_context(context) == 0
    assert_fails(rt.malloc(1, 0), 107002, "no context")
    assert_fails(rt.destroy_context(default), 107000, "reset_device")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    assert ok(rt.get_device_count()) == 2
    assert_fails(rt.set_device(2), 107001, "not one of 2")
    assert_fails(acl.init(), 100002, "already")
    assert isinstance(caught(getattr, acl, "mdl"), NotCoveredError)


def test_the_stand_in_needs_no_pytorch(tmp_path):
    job = script(tmp_path, "import acl, sys; print(acl.rt.set_device(0), 'torch' in sys.modules)")
    assert run_hixl("run", "--npu", job).stdout == "[0] 0 False\n"
