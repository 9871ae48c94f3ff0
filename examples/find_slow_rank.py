"""Slow down one rank in the second half of a job, and then find that rank from the dumps.

The other rank of its tensor-parallel group waits for it, and is therefore late in its own
data-parallel group. The diagnosis reports only the rank that causes the delay.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import collectives
import launcher
from collectives.diagnosis import diagnose
from hixl import trace


def train():
    world = collectives.init()
    tensor, data = world.split(world.rank // 2), world.split(world.rank % 2)
    activations, gradient = np.zeros(4096, "float32"), np.zeros(65_536, "float32")
    for _ in range(40):
        trace.step()
        for _ in range(2):
            time.sleep(0.005)  # a layer
            tensor.all_reduce(activations)
        data.all_reduce(gradient)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inject", default="slow-rank=5:10ms:from=20", metavar="FAULT")
    parser.add_argument("--html", type=Path, help="write an HTML report to this file")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        print(f"running 8 ranks with {options.inject}")
        launcher.spawn(train, 8, trace=folder, inject=[options.inject])
        diagnosis = diagnose(folder)
    print(diagnosis.verdict)
    for finding in diagnosis.findings:
        print(*(f"  {line}" for line in finding.evidence), sep="\n")
    if options.html:
        options.html.write_text(diagnosis.to_html(), "utf-8")
