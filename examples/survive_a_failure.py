"""Data-parallel training that loses a rank half way, and finishes without it.

hixl run -n 4 --keep-going examples/survive_a_failure.py
"""

import os
import signal

import numpy as np

import collectives
import hixl

comm = collectives.init()
inputs = np.random.default_rng(comm.rank).normal(size=(256, 3))
targets = inputs @ [2.0, -1.0, 0.5]
weights, step = np.zeros(3), 0

while step < 100:
    if step == 50 and comm.world_ranks[comm.rank] == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
    try:
        comm.all_reduce(gradient, op="avg")
    except hixl.PeerLostError as error:
        comm = comm.shrink()
        # Some survivors may have finished a step that others did not, so all take rank 0's state.
        step, weights = comm.broadcast_value(step), comm.broadcast(weights)
        if comm.rank == 0:
            print(f"{error}; continuing with world ranks {comm.world_ranks}")
        continue
    weights -= 0.2 * gradient
    step += 1

if comm.rank == 0:
    print("learnt", weights.round(3))
