import os
import subprocess
import sys

import pytest

from collectives.diagnosis import diagnose
from collectives.torch.backend import load_backend
from launcher import spawn
from tests.collectives.torch_backend import features, ordering, suite
from tests.support import script

pytestmark = pytest.mark.xdist_group("torch backend")


def run_suite(folders, python_ranks, **env):
    load_backend()  # so that the ranks without a compiler need not wait for the others
    env |= {"GLOO_SOCKET_IFNAME": "lo", "FOLDER": str(folders.mktemp("suite"))}
    return spawn(suite.run, [3, 1], args=[python_ranks], env=env)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return run_suite(tmp_path_factory, [])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The check for NaN takes every call of the compiled backend through its slow path."""
    return run_suite(tmp_path_factory, [1, 2], HIXL_CHECK_FINITE="1")


def assert_passed(check, results):
    outcomes = [each.get(check, "not reached") for each in results]
    assert set(outcomes) == {"passed"}, "\n".join(outcomes)


@pytest.mark.parametrize("check", [*suite.CHECKS, *suite.COMPILED_CHECKS])
def test_suite(check, compiled):
    assert_passed(check, compiled)


@pytest.mark.slow
@pytest.mark.parametrize("check", suite.CHECKS)
def test_suite_with_ranks_that_have_no_compiler(check, mixed):
    assert_passed(check, mixed)


@pytest.mark.slow
def test_slow_calls_and_blocked_callbacks_neither_crash_nor_hang():
    spawn(ordering.wait_for_seconds, 2, env={"PYTHONMALLOC": "debug"})


@pytest.mark.slow
def test_the_flight_recorders_dumps_show_a_hang(tmp_path):
    env = {"TORCH_FR_BUFFER_SIZE": "100"}
    (entries, active), _ = spawn(features.record_a_hang, 2, args=[tmp_path], env=env)
    names = [each["profiling_name"].partition(":")[2] for each in entries]
    assert names == ["all_reduce", "all_gather", "send 0->1", "all_reduce"]
    assert [(each["collective_seq_id"], each["input_sizes"]) for each in active] == [(3, [[2, 3]])]
    assert "record_a_hang" in [frame["name"] for frame in entries[0]["frames"]]
    assert diagnose(tmp_path).findings[0].rank == 1
    tool = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", tmp_path]
    done = subprocess.run(tool, capture_output=True, text=True, check=True)
    assert "missing ranks: {1}" in done.stdout + done.stderr


PLAIN_TORCH = """
    import os, sys, time, torch, torch.distributed as dist
    assert "hixl" not in sys.modules
    rank, folder = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{folder}/first", rank=rank, world_size=3)
    groups = [dist.new_group(ranks, backend="hixl") for ranks in ([1, 2], [0, 1, 2], [0, 1, 2])]
    dist.destroy_process_group(groups.pop(1))
    for group in groups[rank == 0 :]:
        dist.barrier(group)
    dist.destroy_process_group()
    dist.init_process_group("hixl", f"file://{folder}/second", rank=rank, world_size=3)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    try:
        for step in range(99):
            time.sleep(0.01)
            if rank == 1:
                time.sleep(0.06)
            if step == 15 and rank == 0:  # which started the coordinator
                if os.fork() == 0:  # as a data loader's worker may outlive it
                    os.close(1), time.sleep(2), os._exit(0)
                os._exit(9)
            net(torch.ones(4)).sum().backward()
    except RuntimeError as error:
        print(str(error))
    try:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    except RuntimeError:
        print("and again")
"""


@pytest.mark.slow
def test_with_no_launcher_and_no_import_a_death_is_an_exception_and_leaves_dumps(tmp_path):
    job, env = script(tmp_path, PLAIN_TORCH), {**os.environ, "HIXL_TRACE": str(tmp_path / "out")}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        subprocess.Popen([sys.executable, job, str(rank), tmp_path], env=env, stdout=-1, text=True)
        for rank in range(3)
    ]
    try:
        printed = [each.communicate(timeout=150)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [9, 0, 0]
    assert all("rank 0 died" in each and "and again" in each for each in printed[1:])
    found = diagnose(tmp_path / "out").findings
    assert [(each.kind, each.rank) for each in found] == [("missing_rank", 0), ("slow_rank", 1)]
