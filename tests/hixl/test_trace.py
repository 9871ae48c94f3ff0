import os
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import collectives
import hixl
import kvpool
import launcher
from collectives.diagnosis import diagnose
from hixl.base.settings import Settings
from hixl.trace.faults import parse_faults
from hixl.trace.recorder import Recorder
from hixl.trace.records import PATHS, Kind, Status
from tests.collectives.diagnosis.support import load
from tests.support import eventually

FIXTURES = Path(__file__).with_name("fixtures")


def rows(dump, *fields):
    return [
        (dump.names[each["name"]], *(each[field].item() for field in fields))
        for each in dump.operations
    ]


def one_of_each():
    comm, values = collectives.init(), np.ones(100, "float32")
    hixl.trace.step(7)
    with hixl.trace.span("twice"):
        comm.all_reduce(values)
        comm.all_reduce(values)  # repeated natively
    (comm.recv if comm.rank else comm.send)(values, 1 - comm.rank, tag=3)
    moe = collectives.ExpertParallel(comm, 2)
    routed = moe.dispatch(np.ones((5, 10), "float32"), np.ones((5, 1), int))
    moe.combine(routed.tokens, routed)
    with hixl.Engine() as engine:
        local = engine.register(hixl.current_device().zeros(4096, "uint8"))
        remote = engine.open(comm.all_gather_values(local.descriptor)[1 - comm.rank])
        engine.read(local, 0, remote, 0, 64).wait()  # within the call
        engine.write(local, [0, 512], remote, [0, 512], 100).wait()
        comm.barrier()


def test_every_kind_of_operation_is_recorded(tmp_path):
    launcher.spawn(one_of_each, 2, trace=tmp_path)
    dump, shm, mapped = load(tmp_path / "rank1.trace"), *map(PATHS.index, ("shm", "mapped"))
    seen = rows(dump, "sequence", "nbytes", "amount", "path", "peer")
    for wanted in [
        ("twice", -1, 0, 0, 0, -1),
        ("all_reduce", 1, 400, 0, shm, -1),
        ("all_reduce", 2, 400, 0, shm, -1),
        ("recv", 0, 400, 3, shm, 0),
        ("dispatch", 3, 400, 10, shm, -1),
        ("combine", 4, 200, 10, shm, -1),
        ("read", -1, 64, 0, mapped, 0),
        ("write", -1, 200, 0, mapped, 0),
    ]:
        assert wanted in seen
    operations = dump.operations
    assert (operations["status"] == Status.SUCCEEDED).all() and (operations["step"][2:] == 7).all()
    times = [
        dump.process.started_ns,
        *operations["arrival"],
        operations["end"].max(),
        dump.taken_ns,
    ]
    assert times == sorted(times) and (operations["end"] >= operations["arrival"]).all()
    assert dump.groups[0][:2] == ("world", (0, 1)) and dump.expert_loads[0][1:] == ((1,), (10,))
    assert dump.exit_reason == "exited with status 0"


def test_a_hand_over_is_recorded_on_both_sides(tmp_path):
    spec = kvpool.CacheSpec(num_layers=1, num_heads=1, head_size=8, block_size=4, dtype="float32")
    caches = [kvpool.PagedCache(spec, 4) for _ in range(2)]
    with kvpool.Courier(caches[0]) as holder, kvpool.Courier(caches[1]) as taker:
        lease = holder.lend(caches[0].allocate(2), 8)
        with taker.claim(lease.ticket) as claim:
            claim.pull(caches[1].allocate(2))
        lease.wait()
    hixl.trace.dump(tmp_path / "own")
    seen = rows(load(tmp_path / "own"), "kind", "status", "amount", "nbytes")
    lend, pull = [row for row in seen if row[1] == Kind.HANDOVER][-2:]
    assert lend[:4] == ("lend", Kind.HANDOVER, Status.SUCCEEDED, 8)
    assert pull == ("pull", Kind.HANDOVER, Status.SUCCEEDED, 8, 2 * 8 * 8 * 4)


def test_a_ring_read_while_it_wraps_around_gives_the_latest_records_whole():
    recorder, is_done = Recorder(Settings(trace_records=64)), threading.Event()
    lapped = recorder.begin(Kind.SPAN, "lapped")

    def write():
        for number in range(1, 300_001):
            entry = recorder.ring.entry(Kind.READ, 0, sequence=number, nbytes=3 * number)
            entry.begin()
            entry.add_wait(number % 7, 1, 0, 0)
            entry.end(Status.SUCCEEDED)
        lapped.end(Status.FAILED)
        is_done.set()

    threading.Thread(target=write).start()
    reader, was_done = recorder.reader(), False
    while not was_done:
        was_done, dump = is_done.is_set(), reader.snapshot()
        if dump.num_dropped:
            numbers = dump.operations["sequence"]
            assert numbers.tolist() == [*range(dump.num_dropped, dump.num_dropped + len(numbers))]
            assert (dump.operations["nbytes"] == 3 * numbers).all()
            assert (dump.waits["peer"] == numbers[dump.waits["operation"]] % 7).all()
    reader.close()
    assert len(numbers) == 63 and numbers[-1] == 300_000


def test_names_are_bounded():
    recorder = Recorder(Settings())
    numbers = [recorder.name(f"{n} {'x' * 1000}\ud800") for n in range(20_000)]
    names = (reader := recorder.reader()).snapshot().names
    reader.close()
    assert names[numbers[0]] == "0 " + "x" * 498 and names[numbers[-1]] == "(too many names)"


def test_a_plain_process_dumps_periodically_and_at_exit_without_its_childs_records(
    start_process, tmp_path
):
    process = start_process(HIXL_TRACE=str(tmp_path / "out"), HIXL_TRACE_PERIOD="0.05")
    path = tmp_path / f"out/pid{process.pid}.trace"
    process.run("""
        with hixl.trace.span("parent"):
            if (child := os.fork()) == 0:
                hixl.trace.step()
        os.waitpid(child, 0) if child else os._exit(0)
    """)
    eventually(lambda: path.exists() and rows(load(path), "status") == [("parent", 1)])
    process("hixl.trace.step()")
    process.stdin.close()
    assert process.wait() == 0
    assert rows(load(path)) == [("parent",), ("step",)] and load(path).exit_reason == "exited"


def test_format_1_still_opens():
    found = diagnose(FIXTURES / "trace-1")
    assert [(each.kind, each.rank) for each in found.findings] == [
        ("non_finite", 0),
        ("missing_rank", 1),
        ("slow_rank", 1),
    ]
    dump = load(FIXTURES / "trace-1/rank0.trace")
    assert rows(dump, "sequence", "step", "status")[-1] == ("dispatch", 25, 12, Status.PEER_LOST)
    assert dump.expert_loads[0].experts == (0, 1, 2, 3) and dump.waits["waited_s"].max() > 0.01


def test_format_2_still_opens():
    missing, late = diagnose(FIXTURES / "trace-2").findings
    assert "an exception in `load_batch` (job.py:9): OSError: bad shard" in missing.summary
    assert "waiting in `load_batch` (job.py:7)" in late.summary


def free_frames_code_and_threads():
    """Deep recursion maps and unmaps the memory of the frames, and each round has new code."""
    source = "def größe(n):\n    return sum(größe(n - 1) for _ in 'x') if n else 0\ngröße(200)"
    collectives.init()
    while time.process_time() < 2:
        thread = threading.Thread(target=exec, args=[source, {}])
        thread.start()
        exec(source, {})
        thread.join()


@pytest.mark.slow
def test_stacks_are_read_safely_while_their_memory_is_freed(tmp_path):
    launcher.spawn(free_frames_code_and_threads, 1, trace=tmp_path)
    dump = load(tmp_path / "rank0.trace")
    frames = {(dump.symbols[name], line) for name, _, line in dump.frames.tolist()}
    assert {("größe", 2), ("größe.<locals>.<genexpr>", 2)} <= frames
    assert dump.samples["stack"].all(axis=1).any()


@pytest.mark.parametrize("call", [lambda: hixl.trace.step(-1), lambda: hixl.trace.span(3)])
def test_a_bad_mark_is_refused(call):
    with pytest.raises(hixl.UsageError):
        call()


def test_faults_are_read_as_written():
    late, link, hang = parse_faults(
        "slow-rank=1,4-6:1.5ms:from=9:every=3 slow-link=2-0:1MB/s hang=3:5", 8
    )
    assert (late.ranks, late.delay_s) == ((1, 4, 5, 6), 0.0015)
    assert [step for step in range(16) if late.acts_at(step)] == [9, 12, 15]
    assert (link.ranks, link.bytes_per_s, hang.start) == ((2, 0), 1 << 20, 5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slow=1:2ms", "expected one of"),
        ("slow-rank=1", "how slow"),
        ("slow-rank=1:20", "'20' is not a valid option"),
        ("slow-rank=1:2ms:every=0", "'every=0' is not a valid option"),
        ("slow-rank=8:2ms", "no rank 8"),
        ("slow-link=1-1:2ms", "another receiver"),
        ("kill=a", "list of ranks"),
    ],
)
def test_a_bad_fault_is_refused_before_anything_starts(text, cause):
    with pytest.raises(hixl.UsageError, match=cause):
        launcher.spawn(os.abort, 8, inject=[text])


def scrape(url):
    from prometheus_client.parser import text_string_to_metric_families

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    return [sample for family in families for sample in family.samples]


def test_a_process_and_a_pool_serve_metrics_on_loopback():
    def steps():
        samples = scrape(server.url)
        name = "hixl_operations_total"
        return next(s.value for s in samples if (s.name, s.labels.get("kind")) == (name, "span"))

    with hixl.trace.serve_metrics() as server:
        before = steps()
        hixl.trace.span("decorated")(lambda: None)()
        assert steps() == before + 1 and server.url.startswith("http://127.0.0.1:")
        with pytest.raises(hixl.UsageError, match="cannot serve metrics"):
            kvpool.Pool(1 << 20, metrics=server.url.split("/")[2])

    name = f'a"b{{}} {os.getpid()}'
    with kvpool.Pool(1 << 20, address=name, metrics=0) as pool, kvpool.connect(name) as client:
        client.get(["absent"], [np.empty(4)])
        (misses,) = [s for s in scrape(pool.metrics_url) if s.name == "hixl_pool_misses_total"]
        assert (misses.value, misses.labels) == (1, {"pool": name})
