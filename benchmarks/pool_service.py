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
from benchmarks.stores import serve_pool
from benchmarks.turns import in_turns
from hixl.base.units import GiB, KiB, MiB
from launcher.bench.pool import LOOKUP_KEYS, fresh_keys, timed
from launcher.bench.transfer import contents

NUM_CLIENTS, LOOKUPS_PER_S = 32, 20  # of each client
LOADS = "no load", "puts of 64 KiB", "puts of 64 B", "an invalidation"
_LOAD_S, _INVALIDATED = 2.5, 400_000
_DISK_BYTES, _DISK_BATCH_BYTES, DISK_VALUE_SIZES = 512 * MiB, 128 * MiB, (256 * KiB, 4 * MiB)

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


def lookup_latencies():
    """For each load: the median and the 99th percentile of a lookup's time, in seconds."""
    with ExitStack() as stack:
        address, pipes = serve_pool(stack, "--capacity", GiB, "--preallocate"), []
        loader, chain = kvpool.connect(address), fresh_keys(LOOKUP_KEYS)
        loader.put(chain, np.ones((LOOKUP_KEYS, 64), np.uint8), pin=True)
        for seed in range(NUM_CLIENTS):
            ours, theirs = _processes.Pipe()
            client = _processes.Process(target=_look_up, args=(address, chain, seed, theirs))
            client.start()
            stack.callback(client.kill)
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        return [_under_load(load, loader, pipes) for load in LOADS]


def _look_up(address, chain, seed, pipe):
    """Between two messages, look up at random times. Then send the durations."""
    client, rng = kvpool.connect(address), random.Random(seed)
    pipe.send(client.lookup(chain))
    while pipe.recv():
        samples = []
        while not pipe.poll(rng.expovariate(LOOKUPS_PER_S)):
            samples.append(timed(client.lookup, chain))
        pipe.recv()
        pipe.send(samples)


def _under_load(load, loader, pipes):
    values = np.ones((256, 64 * KiB) if "KiB" in load else (4096, 64), np.uint8)
    samples, total_s, is_removal = [], 0, load == LOADS[-1]

    def put_batch():
        loader.put(fresh_keys(len(values)), values, version="load")

    def keep_busy():
        stop = time.monotonic() + _LOAD_S
        while time.monotonic() < stop:
            time.sleep(0.1) if load == LOADS[0] else put_batch()

    while total_s < _LOAD_S / 3:
        for _ in range(_INVALIDATED // len(values) if is_removal else 0):
            put_batch()
        for pipe in pipes:
            pipe.send(True)
        total_s += timed(partial(loader.invalidate, "load") if is_removal else keep_busy)[0]
        for pipe in pipes:
            pipe.send(True)
        samples += [sample for pipe in pipes for sample in pipe.recv()]
    loader.invalidate("load")
    if any(found != LOOKUP_KEYS for _, found in samples):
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
