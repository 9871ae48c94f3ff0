"""One suite, on every kind of path. Each job runs all of `suite.py`; each check is one test."""

import copy
import functools
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import collectives
from collectives.runtime import tuning
from hixl.base.units import GiB, MiB
from hixl.transport.network import Network
from launcher import spawn
from tests.collectives import suite
from tests.collectives.tables import LENDING, RELAYING, always
from tests.support import PATHS, ZMQ, caught, needs, shared_jobs

LAYOUTS = {
    "1": {"nprocs": 1},
    "2 shm": {"nprocs": 2},
    "3 shm": {"nprocs": 3},
    "7 shm": {"nprocs": 7},
    "2 zmq": {"nprocs": 2, "env": ZMQ},
    "3 zmq": {"nprocs": 3, "env": ZMQ},
    "2+2": {"nprocs": [2, 2]},
    "3+1+2": {"nprocs": [3, 1, 2]},
    "2+3 strict": {"nprocs": [2, 3], "env": {"HIXL_STRICT_ORDER": "1"}},
    "2 lending": {"nprocs": 2, "choice": LENDING},
    "3 lending": {"nprocs": 3, "choice": LENDING},
    "3+2 lending": {"nprocs": [3, 2], "choice": LENDING},
    "2+1+1 relaying": {"nprocs": [2, 1, 1], "choice": RELAYING},
    "2+1 encrypted": {"nprocs": [2, 1], "encrypts": True},
}
SLOW = ["7 shm", "3+1+2", "2+3 strict", "2 lending", "3+2 lending", "2+1+1 relaying", "3 zmq"]


def run_checks(choice, encrypts):
    if choice:
        tuning.default_table = lambda _: always(choice)
    if encrypts:  # as between hosts, except that the control messages stay unencrypted
        plain = Network.transport

        def transport(network, *arguments):
            (network := copy.copy(network))._encrypted = True
            return plain(network, *arguments)

        Network.transport = transport
    return suite.CHECKS.run()


@functools.cache
def results(layout):
    options = dict(LAYOUTS[layout])
    job = functools.partial(run_checks, options.pop("choice", None), options.pop("encrypts", False))
    return spawn(job, **options)


@pytest.mark.parametrize("check", suite.CHECKS)
@pytest.mark.parametrize("layout", shared_jobs("operations", LAYOUTS, slow=SLOW))
def test_suite(layout, check):
    for rank, outcomes in enumerate(results(layout)):
        assert outcomes.get(check) == "passed", f"rank {rank}: {outcomes.get(check, 'not reached')}"


def test_paths_follow_the_servers():
    def rank():
        comm = collectives.init()
        return [comm.path_to(peer) for peer in range(3) if peer != comm.rank]

    assert spawn(rank, [2, 1]) == [["shm", "zmq"], ["shm", "zmq"], ["zmq", "zmq"]]
    assert spawn(rank, 3, env=ZMQ) == [["zmq", "zmq"]] * 3


@pytest.mark.parametrize("path", ["shm", pytest.param("both", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_tensors_go_in_and_come_out(path):
    def rank():
        import torch

        comm = collectives.init()
        weights = torch.full((3, 4), comm.rank + 1.0, dtype=torch.bfloat16, requires_grad=True)
        assert comm.all_reduce(weights) is weights and (weights == 6).all()
        gathered = comm.all_gather(weights.T)
        assert gathered.dtype == torch.bfloat16 and gathered.shape == (3, 4, 3)
        assert comm.all_reduce(torch.ones(2)).resize_(64)[0] == 3
        for number in range(3):
            assert (comm.all_reduce(torch.full((2,), float(number))) == 3 * number).all()
            assert (comm.all_reduce(torch.full((2, 2), float(number))[:, 0]) == 3 * number).all()
        assert "sign is yet" in str(caught(comm.all_reduce, torch.ones(2)._neg_view()))
        assert 'such as "sum"' in str(
            caught(comm.all_reduce, weights, torch.distributed.ReduceOp.SUM)
        )
        eights = comm.all_gather(torch.full((2,), comm.rank).to(torch.float8_e4m3fn))
        return eights.float().tolist()

    assert spawn(rank, 3 if path == "shm" else [2, 1]) == [[[0, 0], [1, 1], [2, 2]]] * 3


@pytest.mark.xdist_group("heavy")
@pytest.mark.parametrize("options", [{"nprocs": 64}, {"nprocs": [30, 1, 33]}], ids=["shm", "both"])
@pytest.mark.slow
def test_sixty_four_ranks(options):
    def rank():
        comm = collectives.init()
        total = comm.all_reduce(np.full(100_003, comm.rank))
        exchanged = comm.all_to_all(np.arange(64) + 100 * comm.rank)
        return (total == 2016).all() and (exchanged == 100 * np.arange(64) + comm.rank).all()

    assert spawn(rank, **options) == [True] * 64


@pytest.mark.xdist_group("heavy")
@pytest.mark.parametrize("env", [{}, ZMQ], ids=["shm", "zmq"])
@pytest.mark.slow
def test_beyond_4_gib_in_bounded_memory(env):
    needs(psutil.virtual_memory().available > 10 * GiB, "two arrays of 4 GiB need 10 GiB free")

    def rank():
        comm = collectives.init()
        rows = np.empty((4100, MiB), "uint8")
        rows[:] = (np.arange(4100) % 100 + comm.rank)[:, None]
        before = suite.peak_rss()
        comm.all_reduce(rows)
        grown, expected = suite.peak_rss() - before, np.arange(4100) % 100 * 2 + 1
        return (rows.min(axis=1) == expected).all() and (rows.max(axis=1) == expected).all(), grown

    for right, grown in spawn(rank, 2, env=env):
        assert right and grown < 64 * MiB


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_closed_groups_leave_nothing(path):
    def rank():
        comm, me = collectives.init(), psutil.Process()
        kept = []
        for _ in range(12):
            with comm.split(0) as group:
                group.nonblocking.all_reduce(np.ones(10)).wait()
            kept.append(group)
        comm.barrier()
        segments = {m.addr for m in me.memory_maps(grouped=False) if "hixl-group" in m.path}
        threads = [t.name for t in threading.enumerate()]
        return len(segments), threads.count("hixl-collectives")

    assert spawn(rank, **PATHS[path]) == [(1, 0)] * 4


def test_a_plain_process_is_a_world_of_one_but_never_one_rank_of_many(monkeypatch):
    code = "import collectives; c = collectives.init(); print(c.size, c.all_gather_values(5))"
    plain = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (plain.stdout, plain.stderr) == ("1 [5]\n", "")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "1")
    lost = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "UsageError" in lost.stderr and "nothing says where they meet" in lost.stderr
