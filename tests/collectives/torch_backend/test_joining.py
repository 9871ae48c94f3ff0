"""Groups that only their store identifies."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import hixl
from collectives.diagnosis import diagnose
from collectives.torch.handshake import Handshake
from tests.support import caught, script


def shake(store, rank, value, timeout_s=20):
    handshake = Handshake(store, rank, 3, timeout_s)
    if rank:
        return handshake.ask(value)
    handshake.reply(values := handshake.gather(value))
    return values


def test_a_handshake_ignores_what_failed_attempts_left_in_the_store():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        for present, absent in (([0, 1], (2,)), ([2], (0,)), ([0], (1, 2))):
            errors = pool.map(lambda rank: caught(shake, store, rank, "old", 0.3), present)
            assert {(type(e), e.ranks) for e in errors} == {(hixl.WaitTimeoutError, absent)}
        for values in ("abc", "xyz"):
            replies = pool.map(shake, [store] * 3, [2, 1, 0], values[::-1])
            assert list(replies) == [list(values)] * 3


FORKS = """
    import os, sys, torch, torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d
    folder = sys.argv[1]

    def run(function, count):
        for number in range(count):
            if os.fork() == 0:
                function(number)
                sys.exit()
        return sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(count))

    def sync_weights(number):
        job, rank, size = [("trainer", 0, 2), ("trainer", 1, 2), ("engine", 0, 1)][number]
        os.environ["HIXL_TRACE"] = f"{folder}/{job}-traces"
        dist.init_process_group("hixl", f"file://{folder}/{job}", rank=rank, world_size=size)
        if rank == 0:
            store, timeout = dist.FileStore(f"{folder}/sync", 2), c10d.default_pg_timeout
            group, _ = c10d._new_process_group_helper(
                2, number // 2, [], "hixl", store, "sync", timeout=timeout
            )
            group.broadcast(weights := torch.full([9], number), 0).wait()
            assert not weights.any()
            group.shutdown()
        dist.barrier()
        dist.destroy_process_group()

    def train(rank):
        # Only the agent of the rank that failed counts the restart.
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", HIXL_TRACE=f"{folder}/restarts")
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(int(attempt > rank))
        dist.init_process_group("hixl", store=store, rank=rank, world_size=2)
        dist.barrier()

    assert run(sync_weights, 3) == [0, 0, 0]
    store = dist.FileStore(f"{folder}/store", -1)
    for attempt in range(3):
        assert run(train, 2) == [0, 0]
"""


@pytest.mark.slow
def test_a_group_spans_two_jobs_and_forms_again_after_restarts(tmp_path):
    subprocess.run([sys.executable, script(tmp_path, FORKS), tmp_path], check=True, timeout=150)
    assert not diagnose(tmp_path / "trainer-traces").findings
    attempts = ["", ".attempt1", ".attempt2"]
    wanted = {f"rank{rank}{attempt}.trace" for rank in (0, 1) for attempt in attempts}
    assert {each.name for each in (tmp_path / "restarts").iterdir()} == wanted
