"""Real jobs whose faults are in the program or its host. The finding must say why, and where."""

import ctypes
import gc
import inspect
import mmap
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import collectives
import hixl
import launcher
from collectives.diagnosis import diagnose
from hixl.trace.records import State
from tests.collectives.diagnosis.support import load
from tests.support import caught, eventually, needs, reserved_port, script


def site(function, text):
    """How a finding names the line of `function` that contains `text`."""
    lines, first = inspect.getsourcelines(function)
    line = first + next(at for at, each in enumerate(lines) if text in each)
    return f"`{function.__qualname__}` (test_causes.py:{line})"


def compute(seconds=0.03):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass  # fmt: skip # noqa: E701


def load_batch():
    time.sleep(0.06)


def touch_new_memory():
    with mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1


def collect():
    gc.collect()


def steps(fault, num_steps=14):
    comm, _garbage = collectives.init(), [[] for _ in range(500_000 * (fault is collect))]
    for _ in range(num_steps):
        hixl.trace.step()
        time.sleep(0.01)
        if comm.rank == 1:
            fault()
        comm.barrier()


def late_rank(folder):
    (finding,) = diagnose(folder).findings
    assert (finding.kind, finding.rank) == ("slow_rank", 1)
    return finding


@pytest.mark.parametrize(
    ("fault", "text", "cause", "doing", "advice"),
    [
        (load_batch, "sleep", "waiting", "waiting", "what rank 1 waits for"),
        (compute, "while", "computing", "computing", "only rank 1 runs that code"),
        (collect, "gc.", "garbage_collection", "collecting garbage", "gc.freeze()"),
        (touch_new_memory, "np.", "page_faults", "taking page faults", "Reuse buffers"),
    ],
)
def test_a_late_rank_has_a_cause_a_line_and_a_next_step(
    tmp_path, fault, text, cause, doing, advice
):
    launcher.spawn(steps, 2, args=[fault], trace=tmp_path)
    finding = late_rank(tmp_path)
    assert f", {doing} in {site(fault, text)}. This has cost" in finding.summary
    assert finding.cause == cause and advice in finding.next_step
    assert f"rank 0 waits mostly in {site(steps, 'barrier')}" in finding.evidence


def train_with_a_slow_dataset():
    import torch
    import torch.distributed as dist

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(14):
                load_batch() if dist.get_rank() == 1 else time.sleep(0.01)
                yield torch.ones(4)

    dist.init_process_group("hixl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for batch in torch.utils.data.DataLoader(Batches()):
        model(batch).sum().backward()
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_slow_data_loader_is_found_under_the_pytorch_backend(tmp_path):
    launcher.spawn(train_with_a_slow_dataset, 2, trace=tmp_path)
    finding = late_rank(tmp_path)
    assert finding.cause == "data_loader" and site(load_batch, "sleep") in finding.summary


def pause_in_turns():
    comm, _garbage = collectives.init(), [[] for _ in range(1_000_000)]
    for step in range(30):
        hixl.trace.step()
        time.sleep(0.005)
        if step % 6 == 2 * comm.rank:
            collect()
        comm.barrier()


@pytest.mark.slow
def test_pauses_on_all_ranks_are_traced_to_garbage_collection(tmp_path):
    launcher.spawn(pause_in_turns, 3, trace=tmp_path)
    worst = diagnose(tmp_path).findings[0]
    assert worst.cause == "garbage_collection" and site(collect, "gc.") in worst.summary


def compute_more_on_rank_1(extra):
    comm = collectives.init()
    os.nice(-20)  # or other tests would make this a matter of contention
    for _ in range(20):
        hixl.trace.step()
        compute(0.02)
        if comm.rank == 1:
            extra(0.01)
        comm.barrier()


def evaluate(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass  # fmt: skip # noqa: E701


@pytest.mark.slow
def test_a_brief_slowness_in_shared_code_is_a_note_but_extra_code_is_a_finding(tmp_path):
    needs(subprocess.getoutput("nice -n -40 nice") == "-20", "may not raise a process's priority")
    launcher.spawn(compute_more_on_rank_1, 2, args=[compute], trace=tmp_path / "same")
    found = diagnose(tmp_path / "same")
    assert found.findings == [] and "rank 1 was briefly slower" in found.notes[0]
    launcher.spawn(compute_more_on_rank_1, 2, args=[evaluate], trace=tmp_path / "extra")
    assert site(evaluate, "while") in late_rank(tmp_path / "extra").summary


def spin(is_done):
    while not is_done: pass  # fmt: skip # noqa: E701


def share_the_gil():
    comm, is_done = collectives.init(), []
    sys.setswitchinterval(0.02)
    if comm.rank == 1:
        threading.Thread(target=spin, args=[is_done]).start()
    steps(time.time)
    is_done.append(True)


def test_a_thread_that_holds_the_gil_is_named(tmp_path):
    launcher.spawn(share_the_gil, 2, trace=tmp_path)
    finding = late_rank(tmp_path)
    assert finding.cause == "other_thread" and site(spin, "while") in finding.summary


def equal_work(comm):
    for _ in range(12):
        hixl.trace.step()
        compute(0.01)
        comm.barrier()


def share_a_core():
    comm = collectives.init()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[-comm.rank]])
    if comm.rank == 0:
        equal_work(comm)
        return
    with subprocess.Popen(["sh", "-c", "while [ -d /proc/$PPID ]; do :; done"]) as hog:
        os.nice(10)
        equal_work(comm)
        hog.kill()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a core for each rank")
@pytest.mark.slow
def test_another_program_on_the_ranks_core_is_contention(tmp_path):
    launcher.spawn(share_a_core, 2, trace=tmp_path)
    finding = late_rank(tmp_path)
    assert finding.cause == "cpu_contention" and ", waiting for a CPU core. " in finding.summary


@pytest.fixture
def limited_cgroup():
    """A cgroup that may use 5% of a core."""
    root, name = Path("/sys/fs/cgroup"), f"hixl-test-{os.getpid()}"
    is_v2 = (root / "cgroup.controllers").exists()
    folder = root / name if is_v2 else root / "cpu" / name
    needs(os.access(folder.parent, os.W_OK), "making a cgroup needs root")
    folder.mkdir()
    try:
        (folder / ("cpu.max" if is_v2 else "cpu.cfs_quota_us")).write_text("5000")
        yield folder
    finally:
        folder.rmdir()


def run_limited(cgroup):
    if os.environ["RANK"] == "1":
        (cgroup / "cgroup.procs").write_text("0")
    equal_work(collectives.init())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a core for each rank")
@pytest.mark.slow
def test_a_cpu_limit_is_throttling(tmp_path, limited_cgroup):
    launcher.spawn(run_limited, 2, args=[limited_cgroup], trace=tmp_path)
    assert late_rank(tmp_path).cause == "throttling"


def test_io_and_major_faults_are_told_from_other_waits(tmp_path):
    """A test cannot make a disk slow, so this one edits the samples of a rank that slept."""
    launcher.spawn(steps, 2, args=[load_batch], trace=tmp_path)
    dump = load(tmp_path / "rank1.trace")
    dump.samples = samples = dump.samples.copy()
    samples["state"], samples["state"][::3] = State.RUNNING, State.IN_IO
    for cause, samples["major_faults"] in ("io_wait", 0), ("page_faults", 5):
        dump.save(tmp_path / "rank1.trace")
        assert late_rank(tmp_path).cause == cause


def take_twice():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire(timeout=60)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(60)


def loop_forever():
    compute(60)


def read_a_bad_batch():
    raise ValueError("no such label")


def prefetch():
    time.sleep(60)


def stop_in_step_5(fault):
    comm = collectives.init()
    comm.timeout_s = 1.5
    threading.Thread(target=prefetch, daemon=True).start()
    for step in range(9):
        if (comm.rank, step) == (1, 5):
            fault()
        comm.barrier()


def failed(function, folder, *args, **options):
    caught(launcher.spawn, function, 3, args=args, trace=folder, **options)
    return diagnose(folder).findings[0]


@pytest.mark.parametrize(
    ("fault", "cause", "where"),
    [
        (take_twice, "waiting", site(take_twice, "timeout")),
        (hold_the_gil, "waiting", site(hold_the_gil, "sleep")),
        pytest.param(loop_forever, "computing", site(compute, "while"), marks=pytest.mark.slow),
    ],
    ids=["lock", "GIL", "loop"],
)
def test_a_hung_rank_has_the_stacks_of_its_threads_and_equal_stacks_are_grouped(
    tmp_path, fault, cause, where
):
    finding = failed(stop_in_step_5, tmp_path, fault)
    assert (finding.kind, finding.rank, finding.cause) == ("missing_rank", 1, cause)
    assert finding.summary.endswith(f"rank 1 was {cause} in {where}.")
    thread, own, others = finding.evidence[-3:]
    assert thread == f"1 other thread of rank 1: {site(prefetch, 'sleep')}"
    assert own.startswith(f"the stack of rank 1: {where}, called from ")
    assert others.startswith(f"the stack of ranks 0, 2: {site(stop_in_step_5, 'barrier')}")


def test_an_exception_is_the_cause_of_a_missing_rank(tmp_path):
    finding = failed(stop_in_step_5, tmp_path, read_a_bad_batch)
    assert (finding.rank, finding.cause) == (1, "exception")
    assert f"{site(read_a_bad_batch, 'raise')}: ValueError: no such label." in finding.summary


_UNDER_TORCHRUN = """
import threading, numpy, collectives
comm, values = collectives.init(), numpy.zeros(1 << 24)
comm.barrier()
comm.timeout_s = 1
if comm.rank == 1:
    {fault}
comm.send(values, 1)
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 / 0", "exception"),
        pytest.param("threading.Event().wait(60)", "waiting", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_a_sender_waits_for_is_explained_without_our_launcher(tmp_path, fault, cause):
    command = [sys.executable, script(tmp_path, _UNDER_TORCHRUN.format(fault=fault))]
    with reserved_port() as port, ExitStack() as stack:
        env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        env |= {"HIXL_TRACE": str(folder := tmp_path / "dumps")}
        ranks = [
            stack.enter_context(subprocess.Popen(command, env=env | {"RANK": x})) for x in "01"
        ]
        stack.callback(ranks[1].kill)
        assert ranks[0].wait(30) == 1
        eventually((folder / "rank1.trace").exists, 10)
    (finding,) = diagnose(folder).findings
    assert (finding.kind, finding.rank, finding.cause) == ("missing_rank", 1, cause)


def sleep_and_die():
    time.sleep(0.2)
    os.kill(os.getpid(), 9)


@pytest.mark.slow
def test_what_a_killed_rank_did_last_is_not_a_cause(tmp_path):
    finding = failed(stop_in_step_5, tmp_path, sleep_and_die)
    assert (finding.rank, finding.cause) == (1, None)
    assert any("of rank 1: `sleep_and_die`" in each for each in finding.evidence)


def disagree():
    comm = collectives.init()
    if comm.rank == 2:
        comm.barrier()
    comm.all_reduce(np.full(4, np.nan if comm.rank == 1 else 0.0))


def test_a_mismatch_and_a_nan_have_their_call_sites(tmp_path):
    failed(disagree, tmp_path, env={"HIXL_CHECK_FINITE": "1"})
    nan, mismatch = diagnose(tmp_path).findings
    assert nan.summary.endswith(f"Rank 1 was then in {site(disagree, 'all_reduce')}.")
    assert mismatch.summary.endswith(f"Rank 2 was then in {site(disagree, 'barrier')}.")
