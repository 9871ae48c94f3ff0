"""Batched puts and gets of values held by another process: the pool, Mooncake Store and Redis."""

import importlib.util
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import kvpool
from benchmarks.jobs import OTHER_IP
from benchmarks.turns import in_turns
from hixl._native import copy_addresses
from hixl.base.segment import Segment
from hixl.base.units import GiB, KiB, MiB
from launcher.bench.pool import fresh_keys, timed
from launcher.bench.transfer import contents

VALUE_SIZES, BATCH_BYTES, BATCHES = (64 * KiB, 256 * KiB, MiB, 4 * MiB), 64 * MiB, 4
_MOONCAKE_HOLDER = """
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[2]), 0, "tcp", "", sys.argv[1]) == 0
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


def serve_pool(stack, *options):
    """Run `hixl pool serve`, and return its address."""
    address, program = secrets.token_hex(8), Path(sys.executable).with_name("hixl")
    command = [program, "pool", "serve", "--address", address, *map(str, options)]
    start(stack, command, stdout=subprocess.PIPE).stdout.readline()
    return address


def serve_mooncake(stack, segment_bytes=GiB):
    """Run Mooncake's master, and a client that holds the values. Returns the master's address."""
    os.environ.update(GLOG_minloglevel="2", MC_LOG_LEVEL="ERROR", MC_TCP_SLICE_SIZE=str(MiB))
    program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    program.chmod(0o755)
    port = free_port()
    start(stack, [program, f"--rpc_port={port}", f"--metrics_port={free_port()}"], port)
    master, pipes = f"127.0.0.1:{port}", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    if segment_bytes:
        command = [sys.executable, "-c", _MOONCAKE_HOLDER, master, str(segment_bytes)]
        start(stack, command, **pipes).stdout.readline()
    return master


class Hixl:
    def __init__(self, stack, values, out):
        client = stack.enter_context(self.connect(stack))
        self.put, self.get, self.clear = client.put, client.get, lambda: client.invalidate("")

    def connect(self, stack):
        return kvpool.connect(serve_pool(stack, "--capacity", GiB, "--preallocate"))


class HixlOverTcp(Hixl):
    """As a client on another host, but like Mooncake without encryption."""

    ip = "127.0.0.1"

    def connect(self, stack):
        listen = f"{self.ip}:{free_port()}"
        with patch.dict(os.environ, HIXL_TRANSPORT="zmq", HIXL_SECRET=secrets.token_hex(16)):
            serve_pool(stack, "--capacity", GiB, "--preallocate", "--listen", listen)
            return kvpool.connect(listen)


class HixlEncrypted(HixlOverTcp):
    ip = OTHER_IP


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
        self._store = store = self.connect(stack)
        stack.callback(store.close)
        self._check(
            [store.register_buffer(each.ctypes.data, each.nbytes) for each in (values, out)]
        )

    def connect(self, stack):
        return mooncake_client(serve_mooncake(stack))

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


class MooncakeOwnSegment(Mooncake):
    """Mooncake's best case: the values stay in the caller's process, so it copies them directly."""

    def connect(self, stack):
        with patch.dict(os.environ, MC_STORE_MEMCPY="1"):
            return mooncake_client(serve_mooncake(stack, 0), GiB)


class HixlAsMooncake(Mooncake):
    def connect(self, stack):
        address = serve_pool(stack, "--capacity", GiB, "--preallocate")
        return mooncake_client(address, library="kvpool.mooncake")


class PlainCopy:
    """No store, and the limit for any that copies: hixl's own copy of each batch, on all cores."""

    def __init__(self, stack, values, out):
        self._segment = Segment.create(values.nbytes, "copy")
        self._segment.reserve(0, values.nbytes)
        self._places = cycle(range(0, values.nbytes, BATCH_BYTES))

    def put(self, keys, values):
        self._copy(self._next_place(), values.ctypes.data)

    def get(self, keys, out):
        self._copy(out.ctypes.data, self._next_place())

    def clear(self):
        self._segment.view(self._segment.nbytes)[:] = 0

    def _next_place(self):
        return self._segment.mapping.address + next(self._places)

    def _copy(self, target, source):
        copy_addresses(*np.array([[target], [source], [BATCH_BYTES]]))


def mooncake_client(master, segment_bytes=0, library="mooncake"):
    store = importlib.import_module(f"{library}.store").MooncakeDistributedStore()
    if store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 * MiB, "tcp", "", master):
        raise SystemExit("Mooncake Store's setup has failed")
    return store


STORES = {
    "hixl": Hixl,
    "hixl, through Mooncake's calls": HixlAsMooncake,
    "hixl, over TCP": HixlOverTcp,
    "hixl, over TCP and encrypted": HixlEncrypted,
    "Mooncake Store": Mooncake,
    "Mooncake Store, in the caller's own segment": MooncakeOwnSegment,
    "Redis": Redis,
    "One plain copy": PlainCopy,
}


def measure(repeats):
    """GB/s, by store: put and get at the first size, then at the second, and so on."""
    values = contents(0, BATCHES * BATCH_BYTES)
    out, results = np.zeros_like(values), {}
    with ExitStack() as stack:
        stores = [(label, kind(stack, values, out)) for label, kind in STORES.items()]
        for _, store in stores:
            _sample(store, MiB, values, out)
        for size in VALUE_SIZES:
            samples = {label: [] for label in STORES}
            for label, store in in_turns(stores, repeats):
                samples[label].append(_sample(store, size, values, out))
            for label, rates in samples.items():
                medians = map(statistics.median, zip(*rates, strict=True))
                results.setdefault(label, []).extend(medians)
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
