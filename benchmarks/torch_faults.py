"""Runs PyTorch jobs with the faults of real programs. hixl's fault injector is not used.

`python -m benchmarks.torch_faults RUNS` takes a JSON list of `Run`, and writes their dumps.
"""

import atexit
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from benchmarks.torch_jobs import JOBS, WIDTH
from hixl import trace

NUM_STEPS = 36
CORES = sorted(os.sched_getaffinity(0))
_BATCH, _LENGTH = 8, 32
_HANG_TIMEOUT_S, _TIMEOUT_S = 1.5, 60


class Run(NamedTuple):
    folder: str
    job: str
    size: int
    fault: str  # a key of `torch_accuracy.FAULTS`, or "healthy"
    rank: int  # that has the fault, unless all have it
    delay_s: float  # what a slow loader or a held lock adds to a step
    step: int  # in which a rank stops
    is_loaded: bool  # other programs keep all cores busy
    has_marks: bool
    seed: int


class Samples(Dataset):
    def __init__(self, fault, delay_s):
        self.fault, self.delay_s = fault, delay_s / _BATCH

    def __len__(self):
        return NUM_STEPS * _BATCH

    def __getitem__(self, index):
        if self.fault == "slow storage":
            time.sleep(self.delay_s)
        elif self.fault == "slow decoding":
            until = time.thread_time() + self.delay_s
            while time.thread_time() < until:
                json.loads("[1, 2, 3]")
        return torch.randn(_LENGTH, WIDTH)


def flush_metrics(lock, delay_s):
    while True:
        with lock:
            time.sleep(2 * delay_s)
        time.sleep(0.001)


def poll_status():
    while True:
        sum(range(10_000))


def train(run, rank):
    fault = run.fault if rank == run.rank else "healthy"
    rng, lock, history = random.Random(f"{run.seed} {rank}"), threading.Lock(), deque(maxlen=3)
    torch.manual_seed(rng.getrandbits(32))
    train_step = JOBS[run.job]()
    for number, batch in enumerate(DataLoader(Samples(fault, run.delay_s), _BATCH)):
        if run.has_marks:
            trace.step()
        if number == 1 and fault == "held lock":
            threading.Thread(target=flush_metrics, args=[lock, run.delay_s], daemon=True).start()
        elif number == 1 and fault == "busy thread":
            threading.Thread(target=poll_status, daemon=True).start()
        elif number == run.step and fault == "deadlock":
            lock.acquire()
        elif number == run.step and fault == "exception":
            batch = batch.view(7, -1)
        if run.fault == "garbage":  # objects that live for a few steps cause full collections
            history.append([[token] for token in range(rng.randrange(12_000, 20_000))])
        elif run.fault == "uneven lengths":
            length = min(4 * _LENGTH, round(_LENGTH * rng.lognormvariate(0, 0.7)) + 1)
            batch = batch.repeat(1, 4, 1)[:, :length]
        with lock:
            pass
        train_step(batch)
        if number == 1 and run.fault == "deadlock":
            dist.group.WORLD.set_timeout(timedelta(seconds=_HANG_TIMEOUT_S))


def exit_quickly():
    """Runs after all other exit handlers. It would take seconds to free PyTorch's modules."""
    os._exit(hasattr(sys, "last_value"))


def run_rank(run, rank):
    atexit.register(exit_quickly)
    os.environ["HIXL_TRACE"] = run.folder
    os.dup2(os.open(f"{run.folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    if run.fault == "busy process":
        os.sched_setaffinity(0, [CORES[rank]])
    timeout = timedelta(seconds=_TIMEOUT_S)
    dist.init_process_group("hixl", f"file://{run.folder}.store", timeout, run.size, rank)
    train(run, rank)
    dist.destroy_process_group()


@contextmanager
def busy_process(cores):
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as process:
        try:
            os.sched_setaffinity(process.pid, cores)
            yield
        finally:
            process.kill()


def supervise(run, pids):
    """Wait for the ranks. As a launcher does, end the rank that is left when the others failed."""
    ranks = [psutil.Process(pid) for pid in pids]
    hung = [ranks.pop(run.rank)] if run.fault == "deadlock" else []
    with ExitStack() as stack:
        for cores in [CORES] * len(CORES) * run.is_loaded:
            stack.enter_context(busy_process(cores))
        for cores in [[CORES[run.rank]]] * 2 if run.fault == "busy process" else ():
            stack.enter_context(busy_process(cores))
        statuses = [each.wait(2 * _TIMEOUT_S) for each in ranks]
    for each in hung:
        time.sleep(0.1)  # torchrun looks at its ranks this often
        each.terminate()
        each.wait()
    if any(statuses) != (run.fault in ("deadlock", "exception")):
        with open(f"{run.folder}.log") as log:
            sys.exit(f"{run}: the ranks ended with {statuses}\n{log.read()}")


def main():
    """Fork the ranks, so that PyTorch is imported only once."""
    torch.set_num_threads(1)
    for run in (Run(*each) for each in json.loads(sys.argv[1])):
        pids = []
        for rank in range(run.size):
            pids.append(os.fork())
            if not pids[-1]:
                return run_rank(run, rank)
        supervise(run, pids)
    return None


if __name__ == "__main__":
    main()
