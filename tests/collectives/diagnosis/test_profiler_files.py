"""Profiler traces that are not valid JSON, Ascend's SQLite files, and NCCL Inspector logs."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest

import hixl
from collectives.diagnosis import diagnose
from tests.collectives.diagnosis.support import culprits, lockstep
from tests.collectives.diagnosis.test_sources import LATE, ascend, profiler, write_job


def with_frame(name):
    """Put `name` into the trace without escaping it, as Kineto does."""

    def encode(document):
        frame = {"ph": "X", "cat": "python_function", "name": "@@", "pid": 1, "ts": 5, "dur": 1}
        for event in document["traceEvents"]:
            event["args"] = {"Process Group Description": "##"}
        document["traceEvents"].insert(9, frame)
        text = json.dumps(document | {"traceName": "a"}, indent=1)
        return text.replace("@@", name).replace('"##"', '"x"' if name else "").encode("latin-1")

    return encode


@pytest.mark.parametrize(
    "name", ['{"kind": "cpu"}(7): f', 'a"b', "x = 1\n(1): f", "\x01\xff", "lib\\cuda\\a.py", ""]
)
def test_a_trace_with_a_raw_name_or_a_missing_value_reads_like_a_clean_one(tmp_path, name):
    write_job(tmp_path, profiler)
    clean = diagnose(tmp_path).to_dict()
    paths = write_job(tmp_path, profiler, encode=with_frame(name))
    assert diagnose(tmp_path).to_dict() == clean and clean["findings"]
    paths[0].write_bytes(paths[0].read_bytes()[:-2000])
    assert diagnose(tmp_path).notes == ["the data of rank 0 is truncated"]


def test_a_damaged_collective_is_not_passed_over(tmp_path):
    path = write_job(tmp_path, profiler, encode=with_frame('"'))[0]
    path.write_text(path.read_text().replace('"tid": 7', '"tid" 7', 1))
    with pytest.raises(hixl.UsageError, match=r"line \d+: the event 'nccl.*' is damaged"):
        diagnose(path)


def framework_database(path, rank, arrivals_s, ends_s, journal="DELETE"):
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(f"""
            PRAGMA journal_mode = {journal};
            PRAGMA synchronous = OFF;
            CREATE TABLE STRING_IDS (id INTEGER PRIMARY KEY, value TEXT);
            CREATE TABLE COMMUNICATION_OP (opName, startNs, endNs, connectionId, groupName);
            CREATE TABLE STEP_TIME (id INTEGER, startNs INTEGER, endNs INTEGER);
            CREATE TABLE RANK_DEVICE_MAP (rankId INTEGER, deviceId INTEGER);
            INSERT INTO RANK_DEVICE_MAP VALUES ({rank}, 0);
            INSERT INTO STRING_IDS VALUES (-1, '127.0.0.1%eth0_60000_0_17');
        """)
        for n, (arrival_s, end_s) in enumerate(zip(arrivals_s, ends_s, strict=True)):
            times = [10**18 + int(1e9 * each) for each in (arrival_s, end_s)]
            name = f"hcom_allReduce__612_{n}_1"
            database.execute("INSERT INTO STRING_IDS VALUES (?, ?)", (n, name))
            database.execute("INSERT INTO COMMUNICATION_OP VALUES (?, ?, ?, 0, -1)", (n, *times))
            database.execute("INSERT INTO STEP_TIME VALUES (?, ?, ?)", (100 + n, *times))


def analysis_database(path, rank, arrivals_s, ends_s):
    rows = [
        (*key.split("@"), *operator["Communication Time Info"].values(), "step3", "collective")
        for key, operator in ascend(rank, arrivals_s, ends_s)["step3"]["collective"].items()
        if "@" in key
    ]
    with closing(sqlite3.connect(path)) as database, database:
        columns = "hccl_op_name, group_name, start_timestamp, elapse_time, step, type"
        database.execute(f"CREATE TABLE CommAnalyzerTime ({columns})")
        rows.append(("Total Op Info", "5862", 0, 99, "step3", "collective"))
        database.executemany("INSERT INTO CommAnalyzerTime VALUES (?, ?, ?, ?, ?, ?)", rows)


def late_job():
    return enumerate(zip(*(each.tolist() for each in lockstep(late=[2])), strict=True))


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_the_frameworks_database_gives_the_rank_and_the_steps(tmp_path, journal):
    for rank, times in late_job():
        framework_database(tmp_path / f"{'dcba'[rank]}.db", rank, *times, journal)
    (tmp_path / "a.db").write_bytes(gzip.compress((tmp_path / "a.db").read_bytes()))
    (finding,) = (found := diagnose(tmp_path)).findings
    assert (finding.rank, found.notes) == (2, []) and finding.onset_step >= 100
    assert finding.delay_s == pytest.approx(0.02, rel=0.05)


def test_a_run_that_is_stored_in_several_forms_is_read_once(tmp_path):
    for rank, times in late_job():
        for name in ("output", "PROF"):
            (tmp_path / "abcd"[rank] / name).mkdir(parents=True)
        folder = tmp_path / "abcd"[rank]
        (folder / f"profiler_info_{rank}.json").write_text('{"rank_id": 0}')
        framework_database(folder / f"output/ascend_pytorch_profiler_{rank}.db", rank, *times)
        framework_database(folder / "PROF/msprof_20250101000000.db", -1, *times)
        analysis_database(folder / "output/analysis.db", rank, *times)
    for pattern in ("*", "*/output/analysis.db", "*/PROF", "*/*/*_*.db"):
        found = diagnose(*tmp_path.glob(pattern))
        assert [each.rank for each in found.findings] == [2] and not found.notes
        assert found.sources == ["Ascend communication files: 4 ranks, 160 records"]


def test_a_database_that_is_truncated_or_of_another_kind_is_refused(tmp_path):
    framework_database(path := tmp_path / "rank0.db", 0, range(500), range(1, 501))
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(hixl.UsageError, match="SQLite file is damaged or truncated"):
        diagnose(path)
    with closing(sqlite3.connect(path := tmp_path / "view.db")) as database:
        database.execute("CREATE VIEW CommAnalyzerTime AS SELECT 1")
    with pytest.raises(hixl.UsageError, match="has no table COMMUNICATION_OP"):
        diagnose(path)


def inspector(rank, arrivals_s, ends_s, interval_s=5e-4, is_verbose=False, size=4):
    """The plugin writes all operations that have ended since its last write."""
    objects = []
    for index, (arrival_s, end_s) in enumerate(zip(arrivals_s, ends_s, strict=True)):
        phase_s, zero_us = rank * interval_s / 5, 10**15 + rank * 10**9
        written_s = ((end_s - phase_s) // interval_s + 1) * interval_s + phase_s
        fields = {
            "coll": ["AllGather", "ReduceScatter"][index % 2],
            "coll_sn": index // 2,
            "coll_msg_size_bytes": 1024,
            "coll_exec_time_us": int(1e6 * (end_s - arrival_s)),
        }
        if is_verbose:
            kernel = {"kernel_stop_ts": zero_us + int(1e6 * end_s)}
            fields["event_trace_ts"] = {"kernel_events": [kernel]}
        about = {
            "header": {"id": f"0x{rank // size}", "rank": rank % size, "n_ranks": size},
            "metadata": {
                "inspector_output_format_version": "v4.3",
                "dump_timestamp_us": zero_us + int(1e6 * written_s) + index,
                "hostname": "host",
                "pid": 50 + rank if size < 4 else 50 - rank,
            },
        }
        objects += [about | {"dump_stats": {}}, about | {"coll_perf": fields}]
    return objects


def write_inspector_logs(folder, late=(2,), indent=None, **options):
    for rank, times in enumerate(zip(*lockstep(num_rounds=100, late=late), strict=True)):
        objects = inspector(rank, *(each.tolist() for each in times), **options)
        text = "".join(json.dumps(each, indent=indent) + "\n" for each in objects)
        (folder / f"host-pid{50 - rank}.log").write_text(text)
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"indent": 2}, {"interval_s": 0.3}, {"interval_s": 9, "is_verbose": True}]
)
def test_inspector_logs_show_a_slow_rank(tmp_path, options):
    assert culprits(write_inspector_logs(tmp_path, late=(), **options)) == set()
    (finding,) = (found := diagnose(write_inspector_logs(tmp_path, **options))).findings
    assert (finding.rank, found.notes) == (2, [])
    assert finding.delay_s == pytest.approx(0.02, rel=0.15)


def test_inspector_logs_that_are_cut_or_have_no_world(tmp_path):
    path = write_inspector_logs(tmp_path, size=2) / "host-pid50.log"
    path.write_bytes(path.read_bytes()[:-30])
    truncated, numbered = diagnose(tmp_path).notes
    assert culprits(tmp_path) == LATE
    assert "rank 0 is truncated" in truncated and "by host name and then by pid" in numbered
