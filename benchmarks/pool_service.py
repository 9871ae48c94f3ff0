"""The pool as a service: lookups of many clients while another is busy, and reads from the disk."""

import multiprocessing
import os
import random
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import kvpool
from benchmarks.stores import mooncake_client, serve_mooncake, serve_pool
from benchmarks.turns import in_turns
from hixl.base.units import GiB, KiB, MiB
from launcher.bench.pool import LOOKUP_KEYS, fresh_keys, timed
from launcher.bench.transfer import contents

NUM_CLIENTS, LOOKUPS_PER_S = 32, 20  # of each client
LOADS = "no load", "puts of 64 KiB", "puts of 64 B", "an invalidation"
_LOAD_S, _INVALIDATED = 2.5, 400_000
_BATCH_KEYS = {64 * KiB: 256, 64: 4096}  # Mooncake fails calls of more than 16 MiB
_DISK_BYTES, _DISK_BATCH_BYTES, DISK_VALUE_SIZES = 512 * MiB, 128 * MiB, (256 * KiB, 4 * MiB)

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


class Hixl:
    @staticmethod
    def serve(stack):
        return serve_pool(stack, "--capacity", GiB, "--preallocate")

    def __init__(self, address):
        self._client = client = kvpool.connect(address)
        self.lookup, self.clear = client.lookup, lambda: client.invalidate("load")

    @staticmethod
    def new_keys(count):
        return fresh_keys(count)

    def put(self, keys, values, is_kept=False):
        self._client.put(keys, values, version="" if is_kept else "load", pin=is_kept)


class Mooncake:
    serve = staticmethod(serve_mooncake)

    def __init__(self, master):
        self._store, self._registered = mooncake_client(master), set()
        self.lookup = lambda keys: sum(self._store.batch_is_exist(keys))
        self.clear = self._store.remove_all  # the keys that are looked up are leased, and stay

    @staticmethod
    def new_keys(count):
        return [key.hex() for key in fresh_keys(count)]

    def put(self, keys, values, is_kept=False):
        size, first = values.shape[1], values.ctypes.data
        if first not in self._registered:
            self._registered.add(first)
            self._store.register_buffer(first, values.nbytes)
        self._store.batch_put_from(
            keys, [first + n * size for n in range(len(keys))], [size] * len(keys)
        )


STORES = {"hixl": Hixl, "Mooncake Store": Mooncake}


def lookup_latencies():
    """By store and load: the median and the 99th percentile of a lookup's time, in seconds."""
    results = {}
    for label, kind in STORES.items():
        with ExitStack() as stack:
            address, pipes = kind.serve(stack), []
            loader, chain = kind(address), kind.new_keys(LOOKUP_KEYS)
            values = {size: np.ones((count, size), np.uint8) for size, count in _BATCH_KEYS.items()}
            loader.put(chain, values[64][: len(chain)], is_kept=True)
            for seed in range(NUM_CLIENTS):
                ours, theirs = _processes.Pipe()
                client = _processes.Process(
                    target=_look_up, args=(kind, address, chain, seed, theirs)
                )
                client.start()
                stack.callback(client.kill)
                pipes.append(ours)
            for pipe in pipes:
                pipe.recv()
            results[label] = [_under_load(load, loader, chain, values, pipes) for load in LOADS]
    return results


def _look_up(kind, address, chain, seed, pipe):
    """Between two messages, look up at random times. Then send the durations."""
    store, rng = kind(address), random.Random(seed)
    pipe.send(store.lookup(chain))
    while pipe.recv():
        samples = []
        while not pipe.poll(rng.expovariate(LOOKUPS_PER_S)):
            samples.append(timed(store.lookup, chain))
        pipe.recv()
        pipe.send(samples)


def _under_load(load, loader, chain, values, pipes):
    def put_batch(size):
        loader.put(loader.new_keys(len(values[size])), values[size])

    def during(action):
        for pipe in pipes:
            pipe.send(True)
        seconds, _ = timed(action)
        for pipe in pipes:
            pipe.send(True)
        return seconds, [sample for pipe in pipes for sample in pipe.recv()]

    def keep_busy():
        stop = time.monotonic() + _LOAD_S
        while time.monotonic() < stop:
            time.sleep(0.1) if load == LOADS[0] else put_batch(64 * KiB if "KiB" in load else 64)

    samples, total_s = [], 0
    while total_s < _LOAD_S / 3:
        for _ in range(_INVALIDATED // len(values[64]) if load == LOADS[-1] else 0):
            put_batch(64)
        loader.lookup(chain)
        seconds, more = during(loader.clear if load == LOADS[-1] else keep_busy)
        samples, total_s = samples + more, total_s + seconds
    loader.clear()
    if any(found != len(chain) for _, found in samples):
        raise SystemExit("a lookup missed keys that had been put")
    return np.percentile([seconds for seconds, _ in samples], [50, 99]).tolist()


def disk_rates(repeats):
    """For each size: GB/s of gets from the disk, and of reading one file. Nothing is cached."""
    data, results = contents(0, _DISK_BYTES), []
    out = np.zeros_like(data)
    for size in DISK_VALUE_SIZES:
        with TemporaryDirectory(dir="/var/tmp") as folder, ExitStack() as stack:  # not in memory
            disk = "--disk", f"{folder}/pool", "--disk-size", 2 * _DISK_BYTES
            address = serve_pool(stack, "--capacity", _DISK_BATCH_BYTES, "--preallocate", *disk)
            client, keys = kvpool.connect(address), fresh_keys(_DISK_BYTES // size)
            client.put(keys, data.reshape(-1, size))
            data.tofile(plain := Path(folder, "plain"))
            os.sync()
            readers = {
                "pool": partial(client.get, keys, out.reshape(-1, size)),
                "plain": partial(_read_whole, plain, out),
            }
            samples = {label: [] for label in readers}
            for label, read in in_turns(list(readers.items()), repeats):
                client.put(fresh_keys(1), [data[:_DISK_BATCH_BYTES]], version="evicts all")
                client.invalidate("evicts all")
                _drop_cached_pages(folder)
                out[:] = 0
                samples[label].append(data.nbytes / timed(read)[0] / 1e9)
                if not np.array_equal(data, out):
                    raise SystemExit(f"the {label} read gave wrong bytes")
            results.append([statistics.median(each) for each in samples.values()])
    return results


def _read_whole(path, out):
    with path.open("rb", buffering=0) as file:
        for start in range(0, len(out), MiB):
            file.readinto(out[start : start + MiB])


def _drop_cached_pages(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
