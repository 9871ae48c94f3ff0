"""`hixl bench pool`: batched puts, gets and lookups, with the pool in another process."""

import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import kvpool
from hixl.base.segment import round_up
from hixl.errors import HixlError
from kvpool.pool.space import ALIGNMENT
from launcher.bench.transfer import contents

LOOKUP_KEYS = 256
_SERVER = """
import kvpool, sys
from hixl.base.shortage import find_shortage
try:
    print("at", kvpool.Pool(int(sys.argv[1])).address, flush=True)
except Exception as error:
    print(find_shortage(error) or error, flush=True)
sys.stdin.read()
"""


@contextmanager
def pool_process(capacity_bytes: int) -> Iterator[tuple[kvpool.Client, int]]:
    """Start a pool in a new process. Yields a client and the pool's pid."""
    command = [sys.executable, "-P", "-c", _SERVER, str(capacity_bytes)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdout is not None
        if not (line := server.stdout.readline().strip()).startswith("at "):
            raise HixlError(f"the pool's process did not start: {line or 'it has exited'}")
        with kvpool.connect(line.removeprefix("at ")) as client:
            yield client, server.pid


def fresh_keys(count: int) -> list[bytes]:
    return [secrets.token_bytes(16) for _ in range(count)]


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def measure_values(value_bytes: int, count: int, iterations: int) -> dict[str, Any]:
    """The pool holds four batches, and is full before the timing starts, so each put evicts."""
    nbytes = value_bytes * count
    values = contents(0, nbytes + 8)[:nbytes].reshape(count, value_bytes)
    out, puts, gets, wrong = np.empty_like(values), [], [], 0
    with pool_process(4 * count * round_up(value_bytes, ALIGNMENT)) as (client, _):
        for _ in range(5 + iterations):
            keys, out[:] = fresh_keys(count), 0
            puts.append(timed(client.put, keys, values)[0])
            gets.append(timed(client.get, keys, out)[0])
            wrong += int((out != values).any(axis=1).sum())
    put_rate, get_rate = (nbytes / statistics.median(each[5:]) / 1e9 for each in (puts, gets))
    rates = {"put_gb_per_s": put_rate, "get_gb_per_s": get_rate}
    return {"value_bytes": value_bytes, "num_values": count, **rates, "wrong": wrong}


def fill_with_chains(client: kvpool.Client, num_values: int) -> list[list[bytes]]:
    chains = [fresh_keys(LOOKUP_KEYS) for _ in range(-(-num_values // LOOKUP_KEYS))]
    for chain in chains:
        client.put(chain, np.zeros((LOOKUP_KEYS, 1), np.uint8))
    return chains


def lookup_seconds(client: kvpool.Client, chains: list[list[bytes]], count: int) -> float:
    """The median time to look up a random chain of keys. Every key must be found."""
    picks = np.random.default_rng().integers(len(chains), size=count)
    samples = [timed(client.lookup, chains[pick]) for pick in picks]
    if any(found != LOOKUP_KEYS for _, found in samples):
        raise HixlError("a lookup missed keys that had been put")
    return statistics.median(seconds for seconds, _ in samples)
