"""The functions that the ranks of `footprint.py` run. They import hixl after taking a baseline."""

import os
import signal
import sys
import threading
import time

import numpy as np
import psutil

MiB = 1 << 20


def memory_and_idle_cpu():
    """Peak PSS, above that of the interpreter with NumPy and the arrays, and CPU while waiting."""
    source, target = np.ones(256 * MiB // 4, "float32"), np.ones(256 * MiB // 4, "float32")
    me, samples, stop = psutil.Process(), [], threading.Event()
    before = me.memory_full_info().pss
    if "collectives" in sys.modules:
        raise SystemExit("the library was loaded before the baseline was taken")
    import collectives

    def sample():
        while not stop.wait(0.05):
            samples.append(me.memory_full_info().pss)

    (sampler := threading.Thread(target=sample)).start()
    comm = collectives.init()
    for count in (8, 1 << 16, len(source)):
        comm.all_reduce(source[:count], "max")
        comm.all_to_all(source[:count], out=target[:count])
        comm.broadcast(source[:count])
    stop.set()
    sampler.join()

    comm.barrier()
    cpu, wall = time.process_time(), time.monotonic()
    if comm.rank == 0:
        time.sleep(3)
    comm.barrier()
    return max(samples) - before, (time.process_time() - cpu) / (time.monotonic() - wall)


def failure_detection_time():
    import collectives
    import hixl

    comm, array = collectives.init(), np.zeros(MiB, "float32")
    kill_at = comm.broadcast_value(time.monotonic() + 0.3)
    if comm.rank == comm.size - 1:
        threading.Timer(kill_at - time.monotonic(), os.kill, (os.getpid(), signal.SIGKILL)).start()
    try:
        while True:
            comm.all_reduce(array)
    except hixl.PeerLostError:
        return time.monotonic() - kill_at
