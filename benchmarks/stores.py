"""Batched puts and gets of values held by another process: the pool, Mooncake Store and Redis."""

import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.turns import in_turns
from hixl.base.units import GiB, KiB, MiB
from launcher.bench.pool import fresh_keys, pool_process, timed
from launcher.bench.transfer import contents

VALUE_SIZES, BATCH_BYTES, BATCHES = (64 * KiB, MiB), 64 * MiB, 4
_MOONCAKE_HOLDER = """
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", 1 << 30, 0, "tcp", "", sys.argv[1]) == 0
print(flush=True), sys.stdin.read()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start(stack, command, port=None, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(subprocess.Popen(command, **{**quiet, **options}))
    stack.callback(process.kill)
    for _ in range(300 if port else 0):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.1)
    return process


class Hixl:
    def __init__(self, stack, values, out):
        client, _ = stack.enter_context(pool_process(GiB))
        self.put, self.get, self.clear = client.put, client.get, lambda: client.invalidate("")


class Redis:
    """One pipeline for a batch, with the hiredis parser and no persistence."""

    def __init__(self, stack, values, out):
        import redis

        path = stack.enter_context(TemporaryDirectory()) + "/socket"
        options = ["--bind", "127.0.0.1", "--port", str(port := free_port()), "--unixsocket", path]
        start(stack, ["redis-server", *options, "--save", ""], port)
        self._redis = redis.Redis(unix_socket_path=path)
        self.clear = self._redis.flushall

    def put(self, keys, values):
        batch = self._redis.pipeline(transaction=False)
        for key, value in zip(keys, values, strict=True):
            batch.set(key, value.data)
        batch.execute()

    def get(self, keys, out):
        batch = self._redis.pipeline(transaction=False)
        for key in keys:
            batch.get(key)
        for row, value in zip(out, batch.execute(), strict=True):
            row[:] = np.frombuffer(value, np.uint8)


class Mooncake:
    """Uses the zero-copy calls on registered buffers. Calls of more than 16 MiB fail."""

    def __init__(self, stack, values, out):
        os.environ.update(GLOG_minloglevel="2", MC_LOG_LEVEL="ERROR", MC_TCP_SLICE_SIZE=str(MiB))
        import mooncake
        from mooncake.store import MooncakeDistributedStore

        port, program = free_port(), Path(mooncake.__file__).with_name("mooncake_master")
        program.chmod(0o755)
        start(stack, [program, f"--rpc_port={port}", f"--metrics_port={free_port()}"], port)
        master, pipes = f"127.0.0.1:{port}", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        start(stack, [sys.executable, "-c", _MOONCAKE_HOLDER, master], **pipes).stdout.readline()
        self._store = store = MooncakeDistributedStore()
        statuses = [store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 * MiB, "tcp", "", master)]
        stack.callback(store.close)
        self._check(
            statuses + [store.register_buffer(a.ctypes.data, a.nbytes) for a in (values, out)]
        )

    def put(self, keys, values):
        self._move(self._store.batch_put_from, keys, values)

    def get(self, keys, out):
        self._move(self._store.batch_get_into, keys, out)

    def clear(self):
        self._store.remove_all(force=True)

    def _move(self, call, keys, rows):
        size, first = rows.shape[1], rows.ctypes.data
        for start in range(0, len(keys), step := 16 * MiB // size):
            names = [key.hex() for key in keys[start : start + step]]
            addresses = [first + (start + n) * size for n in range(len(names))]
            self._check(call(names, addresses, [size] * len(names)))

    @staticmethod
    def _check(statuses):
        if min(statuses) < 0:
            raise SystemExit(f"Mooncake Store returned {min(statuses)}")


def measure(repeats):
    """GB/s, by store: put and get at the first size, then at the second."""
    values = contents(0, BATCHES * BATCH_BYTES)
    out, results = np.zeros_like(values), {}
    with ExitStack() as stack:
        kinds = {"hixl": Hixl, "Mooncake Store": Mooncake, "Redis": Redis}
        stores = [(label, kind(stack, values, out)) for label, kind in kinds.items()]
        for size in VALUE_SIZES:
            samples = {label: [] for label in kinds}
            for label, store in in_turns(stores, 1 + repeats):
                samples[label].append(_sample(store, size, values, out))
            for label, (_warm_up, *rates) in samples.items():
                results.setdefault(label, []).extend(
                    map(statistics.median, zip(*rates, strict=True))
                )
    return results


def _sample(store, size, values, out):
    out[:] = 0
    batches = [fresh_keys(BATCH_BYTES // size) for _ in range(BATCHES)]
    seconds = [
        sum(
            timed(call, *batch)[0]
            for batch in zip(batches, memory.reshape(BATCHES, -1, size), strict=True)
        )
        for call, memory in ((store.put, values), (store.get, out))
    ]
    if not np.array_equal(values, out):
        raise SystemExit(f"{type(store).__name__} gave wrong values")
    store.clear()
    return [values.nbytes / each / 1e9 for each in seconds]
