"""Read other tools' files: real ones from PyTorch, and synthetic ones in documented formats."""

import gzip
import io
import json
import os
import pickle
import random

import numpy as np
import pytest

import hixl
import launcher
from collectives.diagnosis import diagnose
from collectives.diagnosis.sources.pickles import load_plain_data
from tests.collectives.diagnosis.support import culprits, lockstep

EPOCH_NS = 1_700_000_000 * 10**9
LATE = {("slow_rank", 2)}


def train_with_gloo(folder):
    import time

    import torch
    import torch.distributed as dist

    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=int(os.environ["RANK"]), world_size=3
    )
    rank, values, c10d = dist.get_rank(), torch.ones(64), torch._C._distributed_c10d
    with torch.profiler.profile() as profile:
        for _ in range(15):
            time.sleep(0.02 + 0.1 * (rank == 2))
            dist.all_reduce(values)
    profile.export_chrome_trace(f"{folder}/profiler/{'abc'[rank]}.json")
    (folder / f"json/fr_{rank}").write_bytes(c10d._dump_fr_trace_json())
    (folder / f"pickle/fr_{rank}").write_bytes(c10d._dump_fr_trace())
    if rank != 1:
        dist.all_reduce(values, async_op=True)
    (folder / f"hung/fr_{rank}").write_bytes(c10d._dump_fr_trace())
    while len(os.listdir(folder / "hung")) < 3:
        time.sleep(0.01)
    if rank == 1:
        dist.all_reduce(values)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_files_written_by_pytorch(tmp_path):
    for name in ("profiler", "json", "pickle", "hung"):
        (tmp_path / name).mkdir()
    launcher.spawn(train_with_gloo, 3, args=[tmp_path], env={"GLOO_SOCKET_IFNAME": "lo"})
    for name in ("profiler", "json", "pickle"):
        (finding,) = (found := diagnose(tmp_path / name)).findings
        assert finding.rank == 2 and 0.08 < finding.delay_s < 0.13 and not found.notes
    assert culprits(tmp_path / "hung") == {("missing_rank", 1), *LATE}
    assert "never entered all_reduce number 16" in diagnose(tmp_path / "hung").verdict


def flight_recorder(rank, arrivals_s, ends_s, skew_s=0, is_timed=False):
    entries = [
        {
            "collective_seq_id": number,
            "input_dtypes": ["Float"],
            "input_sizes": [[4, 256]],
            "is_p2p": False,
            "process_group": ["0", "default_pg"],
            "profiling_name": "nccl:all_reduce",
            "state": "completed",
            "time_created_ns": EPOCH_NS + int((arrival_s + skew_s) * 1e9),
            **({"duration_ms": 1e3 * (end_s - arrival_s)} if is_timed else {}),
        }
        for number, (arrival_s, end_s) in enumerate(zip(arrivals_s, ends_s, strict=True), 1)
    ]
    return {"entries": entries, "pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}, "version": "2.10"}


def profiler(rank, arrivals_s, ends_s, skew_s=0):
    kernel = {"ph": "X", "cat": "kernel", "name": "ncclDevKernel_AllReduce_Sum_f32", "tid": 7}
    launch = {"ph": "X", "cat": "user_annotation", "name": "nccl:all_reduce", "dur": 30}
    events = [
        event
        for arrival_s, end_s in zip(arrivals_s, ends_s, strict=True)
        for event in (
            {**kernel, "ts": 1e6 * (arrival_s + skew_s), "dur": 1e6 * (end_s - arrival_s)},
            {**launch, "ts": 1e6 * (arrival_s + skew_s)},
        )
    ]
    random.Random(rank).shuffle(events)
    return {"distributedInfo": {"rank": rank, "world_size": 4}, "traceEvents": events}


def ascend(rank, arrivals_s, ends_s, skew_s=0):
    def times(start_us, elapsed_ms):
        info = {"Start Timestamp(us)": start_us, "Elapse Time(ms)": elapsed_ms}
        return {"Communication Time Info": info}

    operators = {
        f"hcom_allReduce__612_{number}_1@5862": times(1e6 * (1e9 + a + skew_s), 1e3 * (e - a))
        for number, (a, e) in enumerate(zip(arrivals_s, ends_s, strict=True))
    }
    return {"step3": {"p2p": {}, "collective": {**operators, "Total Op Info": times(0, 99)}}}


def write_job(
    folder, make, late=(2,), encode=lambda each: json.dumps(each).encode(), skew_s=0, **options
):
    paths = []
    for rank, times in enumerate(zip(*lockstep(late=late), strict=True)):
        paths.append(folder / f"rank{rank}/output/communication.json")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        document = make(rank, *(each.tolist() for each in times), skew_s * (rank == 1), **options)
        paths[-1].write_bytes(encode(document))
    return paths


MAKERS = [flight_recorder, profiler, ascend]


@pytest.mark.parametrize("make", MAKERS)
def test_each_kind_is_detected_from_its_content(tmp_path, make):
    write_job(tmp_path, make, late=())
    assert culprits(tmp_path) == set()
    for encode in (
        lambda each: gzip.compress(json.dumps(each).encode()),
        lambda each: json.dumps(each, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda each: json.dumps(each).encode("utf-16"),
        lambda each: pickle.dumps(each, 2),
        lambda each: pickle.dumps(each, 5),
    ):
        write_job(tmp_path, make, encode=encode)
        assert culprits(tmp_path) == LATE and not diagnose(tmp_path).notes


@pytest.mark.parametrize("make", MAKERS)
def test_a_clock_that_is_an_hour_off_blames_nobody(tmp_path, make):
    write_job(tmp_path, make, skew_s=3600)
    assert culprits(tmp_path) == LATE
    assert bool(diagnose(tmp_path).notes) == (make is flight_recorder)


def test_flight_recorder_durations_need_no_clock(tmp_path):
    write_job(tmp_path, flight_recorder, skew_s=0.015, is_timed=True)
    assert culprits(tmp_path) == LATE


def test_flight_recorder_shows_a_mismatched_call(tmp_path):
    odd = write_job(tmp_path, flight_recorder, late=())[3]
    document = json.loads(odd.read_text())
    document["entries"][-1]["input_sizes"] = [[5]]
    odd.write_text(json.dumps(document))
    assert culprits(tmp_path) == {("mismatch", 3)}


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("form", ["json", "gzip", "pickle"])
def test_a_truncated_file_and_a_missing_rank_give_a_partial_answer(tmp_path, make, form):
    paths = write_job(tmp_path, make)
    paths[1].unlink()
    text = paths[0].read_bytes()
    data = {"json": text, "gzip": gzip.compress(text), "pickle": pickle.dumps(json.loads(text))}[
        form
    ]
    paths[0].write_bytes(data[: len(data) * 3 // 4])
    assert culprits(tmp_path) == LATE
    assert diagnose(tmp_path).notes == [
        "there is no file for rank 1 (the job has 4 ranks)",
        "the data of rank 0 is truncated",
    ]


def test_an_ascend_rank_is_read_from_the_file_beside_it(tmp_path):
    for rank, path in enumerate(write_job(tmp_path, ascend)):
        path.parents[1].joinpath(f"profiler_info_{8 + rank}.json").write_text('{"rank_id": 0}')
    assert culprits(tmp_path) == {("slow_rank", 10)}


def test_a_rank_is_the_number_that_differs_between_file_names(tmp_path):
    for rank, path in enumerate(write_job(tmp_path, flight_recorder)):
        path.rename(tmp_path / f"node7_trace_{rank}_v2.json")
    assert culprits(tmp_path) == LATE


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_cannot_run_anything(tmp_path, protocol):
    trap = {"entries": [Trap(str(tmp_path / "created"))]}
    (tmp_path / "rank0").write_bytes(pickle.dumps(trap, protocol))
    with pytest.raises(hixl.UsageError, match=r"rank0: .* more than plain data"):
        diagnose(tmp_path / "rank0")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_is_cut_anywhere_gives_its_beginning(protocol):
    entries = [{"group": ("0", "default"), "sizes": [(1, 2, 3, 4), ()]}, {"id": 1 << 40}]
    data = pickle.dumps(document := {"entries": entries, "version": "2"}, protocol)
    as_json = json.loads(json.dumps(document))
    assert load_plain_data(data) == (as_json, True)
    assert load_plain_data(data[:-1]) == (as_json, False)
    for size in range(data.index(b"entries"), len(data)):
        start, is_whole = load_plain_data(data[:size])
        assert not is_whole and isinstance(start, dict)
        if size > data.index(b"id"):
            assert start["entries"][0] == as_json["entries"][0]


MATRIX = [[0, 12, 9500, 11], [13, 0, 9400, 12], [11, 14, 0, 10], [12, 11, 9600, 0]]


def table(delimiter=",", form=str, ending="\n"):
    return "".join(delimiter.join(map(form, row)) + ending for row in MATRIX)


def labelled(label):
    rows = [["", *map(label, range(4))], *([label(n), *row] for n, row in enumerate(MATRIX))]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def log(phase, matrix):
    heading = "[t] [Diagnose] InstanceID: x EPSize: 4, diagnose: {'abnormal_cols': [[np.int64(2)]]}"
    rows = (f"[t] rank={n} [{' '.join(f'{v:8}' for v in row)}]\n" for n, row in enumerate(matrix))
    return (
        f"{heading}, {phase} Wait Recv Cost Per Token Matrix[src_rank, dst_rank]\n{''.join(rows)}"
    )


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


FLAT = [[10] * 4] * 4
FORMS = {
    "csv": table().encode(),
    "excel": ("Waits\r\n\r\n" + table(";", lambda v: f"{v},5", ";\r\n")).encode("utf-8-sig"),
    "thousands": table(form=lambda v: f'"{v:,}"').encode(),
    "unicode text": table("\t", ending="\r\n").encode("utf-16"),
    "savetxt": table(" ", "{:.18e}".format).encode(),
    "pandas": labelled(str).encode(),
    "labels": labelled("rank {}".format).encode(),
    "json": json.dumps(MATRIX).encode(),
    "phases": json.dumps({"dispatch": MATRIX, "combine": FLAT}).encode(),
    "npy": npy(MATRIX),
    "npy rounds": gzip.compress(npy([FLAT, MATRIX, MATRIX])),
    "log": (3 * (log("Dispatch", FLAT) + log("Combine", MATRIX))).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_reads_the_same_in_any_form(tmp_path, form):
    (tmp_path / "waits").write_bytes(FORMS[form])
    assert culprits(tmp_path / "waits") == LATE and not diagnose(tmp_path).notes


@pytest.mark.parametrize(("form", "lost"), [("csv", 7), ("json", 9), ("log", 20)])
def test_a_truncated_matrix_gives_a_partial_answer(tmp_path, form, lost):
    (tmp_path / "waits").write_bytes(FORMS[form][:-lost])
    assert (
        culprits(tmp_path) == LATE
        and "lacks the wait times of rank 3" in diagnose(tmp_path).notes[0]
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        ("".encode("utf-8-sig"), "the file is empty"),
        (b"Some text,\nbut no numbers.\n", "the file is not a hixl dump"),
        (b'{"name": 1}', "the file is not a hixl dump"),
        (" \r\n".encode("utf-16"), "the file is empty"),
        (b"[[1, 2], [3, 4]] x", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[[1, 2], [3]]", "row 1 does not have 2"),
        (b"[[1, 2, 3], [4, 5, 6]]", "2 rows of 3"),
        (b'[[1, 2], [3, "x"]]', "other than numbers"),
        (b"1,2\n-3,4\n", "-3 cannot be a wait"),
        (b"5,6,7\n8,oops,9\n5,6,7\n", "line 2: 'oops' is not a number"),
        (b"#DIV/0!,6,7\n8,1,9\n5,6,7\n", "line 1: '#DIV/0!' is not a number"),
        (b"5,6,7\n8,9\n5,6,7\n1,2,3\n", "line 2 has 2 cells"),
        (b"5,6,7\n8,1,9\n", "2 rows of 3"),
        (b"5\n6\n7\n", "2 to 4,096 columns, not 1"),
        (b"12;13;1.234\n16;17;18\n11;12;13\n", "thousands or decimals"),
        (b"1,234;5\n6;7\n", "thousands or decimals"),
        (npy(np.zeros(3)), "not a matrix"),
        (b"\x1f\x8b\x09" + bytes(20), "compression"),
        (log("Dispatch", []).encode(), "LOG_DETAILS"),
        (f"{log('Dispatch', FLAT)}EPSize: 2 Combine Wait Recv\n[1 2]".encode(), "differ in size"),
        (b'{"traceEvents": []}', "no collective"),
        (b'{"entries": [{"profiling_name": 1}]}', "Flight Recorder dump: .* wrong kind of value"),
        (b'{"entries": [{"profiling_name": "a"}]}', "the field 'process_group' is missing"),
        (b'{"format": "hixl-trace", "version": 99}\n', "version 99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_gets_a_message_with_the_file_and_the_cause(tmp_path, data, cause):
    (tmp_path / "rank0").write_bytes(data)
    for path in (tmp_path, tmp_path / "rank0"):
        with pytest.raises(hixl.UsageError, match=f"rank0: .*{cause}"):
            diagnose(path)
