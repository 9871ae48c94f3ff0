"""Measures KV hand-over, pool lookups and index memory, and the gain from a cached prefix."""

import statistics
import subprocess
import sys

import numpy as np
import psutil

import hixl
import kvpool
from benchmarks.weights import time_in_turns
from hixl.base.units import MiB
from kvpool.serving import Cluster
from launcher.bench.pool import fill_with_chains, lookup_seconds, pool_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC, NUM_TOKENS, NUM_BLOCKS = kvpool.CacheSpec(32, 8, 128, "bfloat16"), 4096, 320


def sequence(seed):
    """A cache whose memory can be registered too, and scattered blocks in it."""
    memory = hixl.current_device().zeros((32, 2, NUM_BLOCKS, 16, 8, 128), "bfloat16").numpy()
    cache = kvpool.PagedCache.adopt(SPEC, memory)
    blocks = np.random.default_rng(seed).permutation(cache.allocate(NUM_BLOCKS))
    return memory.view("u2"), cache, blocks[: NUM_TOKENS // 16]


def pattern(plane):
    return np.random.default_rng(plane).integers(1, 1 << 16, (NUM_TOKENS // 16, 16, 8, 128), "u2")


def hold():
    memory, cache, blocks = sequence(1)
    for plane, rows in enumerate(memory.reshape(64, *memory.shape[2:])):
        rows[blocks] = pattern(plane)
    courier = kvpool.Courier(cache)
    print(hixl.Engine().register(memory).descriptor.hex(), flush=True)
    for _ in sys.stdin:
        print(courier.lend(blocks.tolist(), NUM_TOKENS).ticket.hex(), flush=True)


def hand_over(repeats):
    """GB/s. The time includes requesting a lease, claiming it, pulling and finishing."""
    memory, cache, blocks = sequence(2)
    planes, size = memory.reshape(64, *memory.shape[2:]), memory[0, 0, 0].nbytes
    their_blocks = np.random.default_rng(1).permutation(NUM_BLOCKS)[: len(blocks)]
    here, there = (
        (np.arange(64)[:, None] * NUM_BLOCKS + each) * size for each in (blocks, their_blocks)
    )
    command = [sys.executable, "-c", "from benchmarks import kv; kv.hold()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, **pipes) as holder,
        kvpool.Courier(cache) as courier,
        hixl.Engine() as engine,
    ):
        local, remote = (
            engine.register(memory),
            engine.open(bytes.fromhex(holder.stdout.readline())),
        )

        def pull():
            print(file=holder.stdin, flush=True)
            with courier.claim(bytes.fromhex(holder.stdout.readline())) as claim:
                claim.pull(blocks.tolist())

        ways = {
            "hand-over": pull,
            "engine": lambda: engine.read(local, here, remote, there, size).wait(),
        }
        for way, run in ways.items():
            memory.fill(0), run()
            if not all(np.array_equal(rows[blocks], pattern(n)) for n, rows in enumerate(planes)):
                raise SystemExit(f"the {way} moved wrong bytes")
        return {
            way: here.size * size / seconds / 1e9
            for way, seconds in time_in_turns(ways, 4 * repeats).items()
        }


def lookups(repeats):
    with pool_process(64 * MiB) as (small, _), pool_process(64 * 1_000_192) as (large, pid):
        few = fill_with_chains(small, 1024)
        fill_with_chains(large, 256)
        before = _private_bytes(pid)
        fill_with_chains(large, 100_000)  # so that it evicts, and remembers evicted keys
        many = fill_with_chains(large, 1_000_000)
        many = [chain for chain in many if large.lookup(chain) == len(chain)]
        index_bytes = (_private_bytes(pid) - before) / large.stats()["num_values"]
        samples = [
            (lookup_seconds(small, few, 500), lookup_seconds(large, many, 500))
            for _ in range(repeats)
        ]
    few_us, many_us = (statistics.median(each) * 1e6 for each in zip(*samples, strict=True))
    return {"lookup_us": few_us, "lookup_million_us": many_us, "index_bytes": index_bytes}


def _private_bytes(pid):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def first_token(repeats):
    """Seconds, for 1,024 tokens and 16 more. The prefix is in the pool, and not in the worker."""
    rng, samples = np.random.default_rng(0), []
    with Cluster(MODEL, prefill=1, decode=1, cache_bytes=48 * MiB) as cluster:
        router, client = cluster.router, kvpool.connect(cluster.pool_address)
        prompts = rng.integers(100, 40_000, (repeats + 1, 1024 + 16)).tolist()
        computed = [router.submit(prompt, 1) for prompt in prompts]
        for request in computed:
            request.result()
        for prompt in prompts[:-1]:
            other = [*prompt[:1024], *rng.integers(100, 40_000, 16).tolist()]
            hits, cold = client.stats()["hits"], router.submit(other, 1, salt="nothing cached")
            answer, warm = cold.result(), router.submit(other, 1)
            if warm.result() != answer or client.stats()["hits"] - hits != 64 or cold.cached_tokens:
                raise SystemExit("the prefix did not come from the pool, or changed the answer")
            samples.append((cold.times_s[0], warm.times_s[0]))
    cold_s, warm_s = map(statistics.median, zip(*samples, strict=True))
    return {"recomputed_s": cold_s, "cached_s": warm_s}


def measure(repeats):
    return {**hand_over(repeats), **lookups(repeats), **first_token(repeats)}
