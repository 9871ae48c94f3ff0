"""One rank of one library's job. It sleeps until the driver sends a case, and then times it."""

import json
import os
import socket
import sys
import time
from functools import partial

import numpy as np

from benchmarks import call_kinds, moe_ways
from hixl.base.arrays import as_dtype
from launcher.bench.workloads import Workload, on_device


class Hixl:
    def __init__(self):
        import collectives

        self.comm = collectives.init()
        self.rank, self.size, self.barrier = self.comm.rank, self.comm.size, self.comm.barrier
        self.calls = call_kinds.HixlCalls(self.comm)

    def call(self, work):
        return work.call(self.comm)


class Mpi:
    def __init__(self):
        from mpi4py import MPI

        self.mpi, self.comm = MPI, MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.comm.rank, self.comm.size, self.comm.Barrier
        self.calls = call_kinds.MpiCalls(self.comm)

    def call(self, work):
        """An explicit datatype saves mpi4py a lookup in every call."""
        mpi, comm = self.mpi, self.comm
        source, target = [work.input, mpi.FLOAT], [work.output, mpi.FLOAT]
        return {
            "all_reduce": partial(comm.Allreduce, mpi.IN_PLACE, target, mpi.SUM),
            "all_gather": partial(comm.Allgather, source, target),
            "reduce_scatter": partial(comm.Reduce_scatter_block, source, target, mpi.SUM),
            "broadcast": partial(
                comm.Bcast, source if self.rank == work.root else target, work.root
            ),
            "all_to_all": partial(comm.Alltoall, source, target),
        }[work.collective]


class Gloo:
    def __init__(self):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        self.torch, self.group = torch, dist.group.WORLD
        self.rank, self.size, self.barrier = dist.get_rank(), dist.get_world_size(), dist.barrier

    def call(self, work):
        """Call the process group directly, to skip the checks in torch.distributed."""
        tensors = [self.torch.from_numpy(work.output)]
        return lambda: self.group.allreduce(tensors).wait()


def measure(library, collective, piece, dtype, memory, iterations):
    allocate = on_device if memory == "device" else np.empty
    in_place = collective == "all_reduce"
    work = Workload(
        collective, library.rank, library.size, piece, as_dtype(dtype), in_place, allocate=allocate
    )
    call = library.call(work)
    work.reset()
    for _ in range(1 + iterations // 10):
        call()
    library.barrier()
    start = time.perf_counter()
    for _ in range(iterations):
        call()
    seconds = (time.perf_counter() - start) / iterations
    library.barrier()  # so that verifying does not slow another rank's last call
    work.reset()
    call()
    return {"seconds": seconds, "wrong": work.count_wrong()}


def main(name, driver_address):
    library = {"hixl": Hixl, "mpi": Mpi, "gloo": Gloo}[name]()
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect("\0" + driver_address)
        for line in driver.makefile():
            case = json.loads(line)
            if "kind" in case:
                figures = call_kinds.measure(library.calls, **case)
            else:
                figures = (moe_ways.measure if "way" in case else measure)(library, **case)
            driver.sendall(json.dumps(figures).encode() + b"\n")
    if name == "gloo":
        os._exit(0)  # its teardown can abort when peers have already left


if __name__ == "__main__":
    main(*sys.argv[1:])
