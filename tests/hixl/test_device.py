import gc
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hixl
from hixl.base import host
from hixl.base.units import MiB
from launcher import spawn
from tests.support import caught, script


@pytest.fixture
def device():
    return hixl.Device(0, 512 * MiB)


def test_usage_follows_buffers_and_their_views(device):
    buffer = device.zeros((1024,), "float32")
    view = buffer.numpy()[10:20]
    view[:] = 7
    buffer.close()
    buffer.close()
    assert device.usage() == hixl.MemoryUsage(512 * MiB, 4096, 4096, 1)
    assert (device.zeros(1024).numpy() == 0).all() and (view == 7).all()
    del view
    assert device.usage() == hixl.MemoryUsage(512 * MiB, 0, 8192, 0)
    with pytest.raises(hixl.UsageError, match="closed"):
        buffer.numpy()


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "bfloat16", "float8_e4m3fn"])
def test_pytorch_views_a_buffer_without_a_copy(device, dtype):
    import torch

    buffer = device.zeros((2, 3), getattr(torch, dtype))
    tensor = torch.from_dlpack(buffer)
    tensor[1, 2] = 1
    assert tensor.dtype == getattr(torch, dtype)
    assert buffer.numpy().astype(float).tolist() == [[0, 0, 0], [0, 0, 1]]
    assert device.array(tensor).numpy().tobytes() == buffer.numpy().tobytes()


def test_running_out_raises_with_both_figures(device):
    held = device.empty(256 * MiB, "uint8")
    held.numpy().fill(1)
    with pytest.raises(MemoryError, match=f"{300 * MiB} bytes.*requested, {256 * MiB} bytes") as e:
        device.empty(300 * MiB, "uint8")
    assert (e.value.requested_bytes, e.value.free_bytes) == (300 * MiB, 256 * MiB)
    held.close()
    assert device.empty(300 * MiB, "uint8").nbytes == 300 * MiB


def test_a_capacity_beyond_the_host_raises_before_the_oom_killer_acts():
    with pytest.raises(hixl.DeviceMemoryError, match="on the host"):
        hixl.Device(0, 1 << 60).empty(2 * host.total_bytes(), "uint8")


def test_pages_are_taken_at_allocation_and_returned_at_once(device):
    adjacent = device.array(np.arange(5))
    buffer = device.empty(8 * MiB, "uint8")
    fd = buffer._block.segment.fd
    assert os.fstat(fd).st_blocks * 512 >= 8 * MiB
    buffer.close()
    assert os.fstat(fd).st_blocks * 512 < 3 * MiB
    assert adjacent.numpy().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("shape", "dtype"), [(-1, "f4"), ((2, 1.5), "f4"), ("3", "f4"), (3, object), (3, "flaot")]
)
def test_a_bad_shape_or_dtype_is_refused(device, shape, dtype):
    with pytest.raises(hixl.UsageError):
        device.empty(shape, dtype)
    assert device.usage().num_buffers == 0


def test_threads_and_the_collector_share_the_allocator(device):
    def churn(seed):
        for count in np.random.default_rng(seed).integers(1, 5000, 500):
            cycle = [device.array(np.full(count, seed))]
            cycle.append(cycle)  # so that it is freed in the middle of something else
            assert (cycle[0].numpy() == seed).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    gc.collect()
    assert device.usage().used_bytes == 0


@pytest.mark.slow
def test_ten_thousand_buffers_need_few_descriptors():
    def rank():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        device = hixl.current_device()
        buffers = [device.array(np.full(4096, n)) for n in range(10_000)]
        opened = [hixl.open_buffer(buffer.export()) for buffer in buffers]
        return [int(buffer.numpy()[-1]) for buffer in opened], len(os.listdir("/proc/self/fd"))

    [(values, descriptors)] = spawn(rank, 1)
    assert values == list(range(10_000)) and descriptors < 50


def test_a_forked_child_neither_frees_nor_reads_its_parents_buffers():
    def rank():
        buffer = hixl.current_device().array(np.ones(MiB))
        handle = buffer.export()
        if (pid := os.fork()) == 0:
            refused = isinstance(caught(buffer.numpy), hixl.UsageError)
            buffer.close()
            os._exit(0 if refused and hixl.open_buffer(handle).numpy().all() else 1)
        return os.waitpid(pid, 0)[1], bool(buffer.numpy().all())

    assert spawn(rank, 1) == [(0, True)]


def test_a_daemon_thread_in_native_code_does_not_disturb_the_exit(tmp_path):
    job = script(
        tmp_path,
        """
        import threading, time, numpy as np
        from hixl.streams.reductions import find_kernel

        def work(array=np.zeros(1 << 16, "float32")):
            kernel = find_kernel(array.dtype, "sum")
            while True:
                kernel(array, [array, array], 2)

        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
        """,
    )
    ended = subprocess.run([sys.executable, job], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
