"""Compares sharing 1 GiB of weights with plain copies."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file, save_file

import hixl
from hixl.base.units import GiB

NUM_TENSORS, NUM_READERS = 256, 4
_READER = """
import hixl, sys
print(flush=True), input()
weights = hixl.weights.attach(sys.argv[1])
print(sum(float(tensor.max()) for tensor in weights.values()), flush=True), sys.stdin.read()
"""


def time_in_turns(functions, repeats):
    """Call the functions in turn, and return the median seconds of each."""
    samples = {label: [] for label in functions}
    for _ in range(repeats):
        for label, run in functions.items():
            start = time.perf_counter()
            result = run()
            samples[label].append(time.perf_counter() - start)
            del result  # freeing it is not timed
    return {label: statistics.median(each) for label, each in samples.items()}


def measure(repeats):
    count, name = GiB // NUM_TENSORS // 4, f"benchmark-{os.getpid()}"
    state = {f"layer{n}": np.full(count, n, "float32") for n in range(NUM_TENSORS)}
    copies = {key: tensor.copy() for key, tensor in state.items()}

    kept = []  # as the publisher keeps its versions

    def verify(weights):
        if not all(np.array_equal(weights[key], tensor) for key, tensor in state.items()):
            raise SystemExit("the weights came back wrong")

    def copy():
        for key, tensor in state.items():
            np.copyto(copies[key], tensor)

    def copy_afresh():
        kept.append([np.copy(tensor) for tensor in state.values()])

    def touch(weights):
        return [tensor[::1024].sum() for tensor in weights.values()], weights

    with hixl.weights.Publisher(name) as publisher, tempfile.TemporaryDirectory() as folder:
        fresh = {"cold": lambda: publisher.publish(state), "cold copy": copy_afresh}
        cold = time_in_turns(fresh, 2)  # from version 3 on, old memory is reused
        kept.clear()
        warm = time_in_turns({"publish": lambda: publisher.publish(state), "copy": copy}, repeats)
        save_file(state, path := Path(folder, "model.safetensors"))
        verify(hixl.weights.attach(name)), verify(load_file(path))
        loads = {
            "attach": lambda: hixl.weights.attach(name),
            "attach and touch": lambda: touch(hixl.weights.attach(name)),
            "load": lambda: load_file(path),
        }
        return {
            **cold,
            **warm,
            **time_in_turns(loads, repeats),
            "readers_gib": _readers_gib(publisher),
        }


def _readers_gib(publisher):
    """The growth in PSS. The publisher is closed, so all shared pages count for the readers."""
    command = [sys.executable, "-c", _READER, publisher.name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        readers = [
            stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(NUM_READERS)
        ]

        def pss():
            return sum(psutil.Process(reader.pid).memory_full_info().pss for reader in readers)

        before = [reader.stdout.readline() for reader in readers] and pss()
        for reader in readers:
            print(file=reader.stdin, flush=True)
            if float(reader.stdout.readline()) != sum(range(NUM_TENSORS)):
                raise SystemExit("a reader saw wrong weights")
        publisher.close()
        return (pss() - before) / GiB
