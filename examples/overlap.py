"""Fetch the next layer from another process while computing on this one, with two streams.

python examples/overlap.py
"""

import statistics
import subprocess
import sys
import time

import numpy as np

import hixl

NUM_LAYERS, COUNT = 32, 1 << 20
FORWARD = """
void forward(int64_t block, int64_t num_blocks, float* state, const float* layer, int64_t n) {
  for (int64_t i = n * block / num_blocks; i < n * (block + 1) / num_blocks; ++i)
    for (int pass = 0; pass < 6; ++pass) state[i] = state[i] * 0.9f + layer[i];
}
"""


def hold_layers():
    layers = np.random.default_rng(0).random((NUM_LAYERS, COUNT), "float32")
    print(hixl.Engine().register(layers).descriptor.hex(), flush=True)
    sys.stdin.read()


def plan_pass(engine, remote, state, fetcher, computer):
    kernel, slots = hixl.Kernel(FORWARD, "forward"), np.ones((2, COUNT), "float32")
    free_events = [hixl.Event(), hixl.Event()]

    def enqueue():
        for layer in range(NUM_LAYERS):
            slot, slot_is_free = slots[layer % 2], free_events[layer % 2]
            fetcher.wait(slot_is_free)
            fetcher.call(engine.read, slot, 0, remote, layer * slot.nbytes, slot.nbytes)
            computer.wait(fetcher.record())
            computer.launch(kernel, 1, state, slot, COUNT)
            computer.record(slot_is_free)

    return enqueue


def compare(descriptor):
    engine, first, second = hixl.Engine(), hixl.Stream(), hixl.Stream()
    remote, states = engine.open(descriptor), np.zeros((2, COUNT), "float32")
    ways = {
        "one stream": plan_pass(engine, remote, states[0], first, first),
        "two streams": plan_pass(engine, remote, states[1], second, first),
    }
    times = {way: [] for way in ways}
    for _ in range(15):
        for way, enqueue in ways.items():
            start = time.perf_counter()
            enqueue()
            first.synchronize()
            times[way].append(time.perf_counter() - start)
    assert np.array_equal(*states) and states.all()
    serial_ms, overlapped_ms = (statistics.median(each) * 1000 for each in times.values())
    print(f"one stream:  {serial_ms:5.1f} ms for {NUM_LAYERS} layers, by {remote.path}")
    print(f"two streams: {overlapped_ms:5.1f} ms, {serial_ms / overlapped_ms:.2f}x as fast")


if sys.argv[1:] == ["holder"]:
    hold_layers()
else:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, "holder"], **pipes) as holder:
        compare(bytes.fromhex(holder.stdout.readline()))
