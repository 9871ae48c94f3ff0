"""One-sided transfers of scattered blocks, by hixl, NIXL and Mooncake in turn."""

import json
import math
import os
import signal
import socket
import statistics
import subprocess
import sys
from contextlib import ExitStack, closing

from benchmarks.best_copy import plain_copies
from benchmarks.turns import in_turns
from hixl.base.units import KiB, MiB, format_bytes
from launcher.bench.transfer import Scatter

CASES = ((4 * KiB, 1), (4 * KiB, 4096), (32 * KiB, 2048), (MiB, 128))  # a block's size, and number
SAMPLE_S = 0.1
_QUIET = {"GLOG_minloglevel": "2", "MC_LOG_LEVEL": "ERROR", "NIXL_LOG_LEVEL": "ERROR"}
_UCX_TUNING = {"UCX_TLS": "sm,self", "UCX_MM_SEG_SIZE": "64k", "UCX_MM_FIFO_SIZE": "1024"}

LABELS = {
    "mapped": "hixl, device buffers",
    "process_vm": "hixl, ordinary arrays",
    "nixl": "NIXL",
    "zmq": "hixl, ZeroMQ",
    "mooncake": "Mooncake, TCP",
    "copy": "The best contiguous copy",
    "bare": "The best bare loop",
}

# The other libraries run in several configurations. For each case, the best one counts.
SETUPS = {
    "mapped": [{"library": "hixl", "on_device": True}],
    "process_vm": [{"library": "hixl"}],
    "zmq": [{"library": "hixl", "transport": "zmq"}],
    "nixl": [
        {"library": "nixl"},
        {"library": "nixl", "ucx_error_handling_mode": "none", "env": _UCX_TUNING},
    ],
    "mooncake": [
        {"library": "mooncake"},
        {"library": "mooncake", "env": {"MC_TCP_SLICE_SIZE": str(MiB)}},
    ],
}


class EndpointProcess:
    def __init__(self, name, env=(), **setup):
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = str(theirs.fileno()), json.dumps({"name": name, **setup})
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.endpoint", *arguments],
                env={**os.environ, **_QUIET, **dict(env)},
                pass_fds=[theirs.fileno()],
            )
        self._replies = self._socket.makefile()

    def __call__(self, *request):
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(self._replies.readline())

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self._process.kill()
        self._process.wait()


class Pair:
    def __init__(self, setup, stack):
        self._setup = setup
        self._initiator, self._target = (
            stack.enter_context(closing(EndpointProcess(name, **setup)))
            for name in ("initiator", "target")
        )
        self._initiator("connect", self._target("describe"))
        self._initiator.pause(), self._target.pause()

    def time(self, direction, case, iterations):
        """Seconds for one batch. The pair is then stopped, because some libraries spin."""
        self._initiator.resume(), self._target.resume()
        sender, receiver = (self._initiator, self._target)[:: 1 if direction == "write" else -1]
        sender("reset", True)
        receiver("reset", False)
        seconds = self._initiator("time", direction, case, iterations)
        if receiver("count_wrong", case, iterations):
            raise SystemExit(f"{self._setup} gave a wrong result for {direction} {case}")
        self._initiator.pause(), self._target.pause()
        return seconds


def measure(repeats):
    """Microseconds for one batch, by direction, library and then case."""
    results = {}
    with ExitStack() as stack:
        pairs = [(label, Pair(setup, stack)) for label in SETUPS for setup in SETUPS[label]]
        pairs += plain_copies()
        for direction in ("read", "write"):
            times = results[direction] = {label: [] for label, _ in pairs}
            print(f"\n{direction}, us\n{'':>15}" + "".join(f"{label:>12}" for label, _ in pairs))
            for case in CASES:
                # Skip the plain copies for a single block: they use every core and miss the cache.
                compared = [each for each in pairs if case[1] > 1 or each[0] in SETUPS]
                medians = _time_in_turns([pair for _, pair in compared], direction, case, repeats)
                for label, found in times.items():
                    seconds = (medians[pair] for name, pair in compared if name == label)
                    found.append(1e6 * min(seconds, default=math.nan))
                row = "".join(f"{medians[pair] * 1e6:>12.1f}" for _, pair in compared)
                print(f"{case[1]:>5} x {format_bytes(case[0]):>7}{row}", flush=True)
    return results


def _time_in_turns(pairs, direction, case, repeats):
    warmups = len(Scatter(*case).batches)  # so that every page has been touched
    iterations = {
        pair: max(2, int(SAMPLE_S / pair.time(direction, case, warmups))) for pair in pairs
    }
    samples = {pair: [] for pair in pairs}
    for pair in in_turns(pairs, repeats):
        samples[pair].append(pair.time(direction, case, iterations[pair]))
    return {pair: statistics.median(each) for pair, each in samples.items()}
