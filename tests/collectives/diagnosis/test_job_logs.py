"""Timeout lines of PyTorch's watchdog and of HCCL, in the formats of several versions."""

import pytest

import hixl
from collectives.diagnosis import diagnose
from tests.collectives.diagnosis import test_sources as sources
from tests.collectives.diagnosis.nccl_job import Job
from tests.collectives.diagnosis.support import culprits

WORLD = "PG ID 0 PG GUID 0(default_pg)"
STATUS = {
    "2.3": "[PG 0 Rank {own}] Timeout at NCCL work: {number}, last enqueued NCCL work: {number}",
    "2.5": "[{group} Rank {own}] Exception (either an error or timeout) detected by watchdog at "
    "work: {number}, last enqueued NCCL work: {number}, last completed NCCL work: 1.",
    "2.8": "[{group} Rank {own}]  failure detected by watchdog at work sequence id: {number} PG "
    "status: last enqueued work: {number}, last completed work: 1",
    "torch_npu": "Some HCCL operations have failed or timed out.",
}


def line(rank, text, time="1206 18:44:12"):
    return f"[rank{rank}]:[E{time}.715298746 ProcessGroupNCCL.cpp:607] {text}\n"


def timeout(
    rank, own=None, group=WORLD, number=7, name="ALLREDUCE", sizes=(8, 8), version="2.8", **when
):
    own = rank if own is None else own
    message = (
        f"[Rank {own}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, "
        f"OpType={name}, NumelIn={sizes[0]}, NumelOut={sizes[1]}, Timeout(ms)=600000) ran for "
        "600061 milliseconds before timing out."
    )
    status = STATUS[version].format(own=own, group=group, number=number)
    again = f"[{group} Rank {own}] Process group watchdog thread terminated with exception: "
    return "".join(line(rank, text, **when) for text in (message, status, again + message))


def signal(rank, enqueued, completed):
    return line(
        rank,
        f"[{WORLD} Rank {rank}] Received a dump signal due to a collective timeout from  rank 0 "
        f"and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by",
    )


def hccl(own, name="AllReduce", group="127.0.0.1%eth0_60000_0_17", size=4):
    start = (
        f"[ERROR] HCCL({900 + own},python):2025-10-24-11:48:29.499.235 [task_exception_handler.cc"
        f":908] [{900 + own}][TaskExecStage][Timeout][Host]Task run failed, "
    )
    return (
        f"{start}base information is streamID:[2], taskID[21], tag[{name}_{group}], AlgType(x).\n"
        f"{start}groupRank information is group:[{group}], user define information[], "
        f"rankSize[{size}], rankId[{own}].\n"
        f"{start}opData information is timeStamp:[2025-10-24-11:18:29.493.816], deviceId[{own}], "
        "index[21], count[256], reduceType[sum], src[0x12], dst[0x13], dataType[float32].\n"
    )


def log(folder, *parts):
    (folder / "job.log").write_text("".join(["{'loss': 1.5}\n", *parts]))
    return diagnose(folder / "job.log")


def blamed(found):
    return {(each.kind, each.rank) for each in found.findings}


@pytest.mark.parametrize("version", STATUS)
def test_the_rank_that_logged_no_timeout_is_the_likely_cause(tmp_path, version):
    found = log(tmp_path, *(timeout(rank, version=version) for rank in (0, 3, 1)))
    (finding,) = found.findings
    assert (finding.kind, finding.rank, finding.victims) == ("missing_rank", 2, (0, 1, 3))
    assert finding.onset_sequence == 7 and "waited 600 s for it. Rank 2 logged no" in found.verdict
    assert found.notes


def test_a_dump_signal_shows_who_never_enqueued_the_operation(tmp_path):
    found = log(tmp_path, timeout(0), signal(0, 7, 6), signal(1, 9, 6), signal(2, 6, 6))
    assert found.verdict.startswith("Rank 2 never entered ALLREDUCE number 7 of group '0'.")
    assert blamed(found) == {("missing_rank", 2)}


def test_the_size_of_a_gather_shows_that_the_last_rank_is_missing(tmp_path):
    gathers = (timeout(rank, name="_ALLGATHER_BASE", sizes=(8, 32)) for rank in range(3))
    assert blamed(log(tmp_path, *gathers)) == {("missing_rank", 3)}


def test_waits_are_followed_through_groups(tmp_path):
    tensor = [timeout(rank, rank - 4, "PG ID 2 PG GUID 9(TENSOR)") for rank in (4, 6, 7)]
    found = log(tmp_path, *tensor, *map(timeout, range(4)))
    assert blamed(found) == {("missing_rank", 5)} and "group '9' (TENSOR)" in found.verdict
    assert len(found.findings[0].victims) == 7


def test_a_different_call_is_named_with_its_stack(tmp_path):
    def stack(rank, function):
        return line(rank, "Stack trace of the failed collective:") + (
            "#0 all_reduce from /lib/torch/distributed/distributed_c10d.py:2696\n"
            f"#1 {function} from /job/train.py:15\n"
        )

    parts = [timeout(rank) + stack(rank, "step") for rank in (0, 1, 3)]
    (finding,) = log(tmp_path, *parts, timeout(2, sizes=(1, 1)), stack(2, "save")).findings
    assert (finding.kind, finding.rank) == ("mismatch", 2)
    assert "the stack of rank 2: `save` (train.py:15)" in finding.evidence


def test_the_exception_of_a_rank_is_the_cause(tmp_path):
    (tmp_path / "2.err").write_text("[rank2]: torch.OutOfMemoryError: CUDA out of memory\n")
    (tmp_path / "3.err").write_text("[rank3]: torch.distributed.DistBackendError: NCCL error\n")
    (tmp_path / "0.err").write_bytes((timeout(0) + timeout(1)).encode("utf-16"))
    finding, *others = diagnose(tmp_path).findings
    assert (finding.rank, finding.cause) == (2, "exception") and not others
    assert "Rank 2 raised torch.OutOfMemoryError: CUDA out of memory" in finding.summary


def test_no_rank_is_blamed_if_all_or_only_a_few_timed_out(tmp_path):
    (finding,) = log(tmp_path, *map(timeout, range(3)), timeout(3, version="torch_npu")).findings
    assert (finding.kind, finding.ranks) == ("stalled_operation", (0, 1, 2, 3))
    (finding,) = log(tmp_path, timeout(0), "  rank      : 7 (local_rank: 7)\n").findings
    assert finding.kind == "stalled_operation" and "no record from ranks 1-7" in finding.summary


def test_only_the_last_attempt_counts(tmp_path):
    first = [timeout(rank, time="1130 23:50:00") for rank in (0, 2, 3)]
    found = log(tmp_path, *first, *(timeout(rank, time="1201 00:20:00") for rank in (0, 1, 3)))
    assert blamed(found) == {("missing_rank", 2)} and "3 timeouts of an earlier" in found.notes[1]


def test_hccl_logs_of_one_group(tmp_path):
    heartbeat = (
        "Cluster Exception Location[IP/ID]:[127.0.0.9/3], Arrival Time:[Thu Nov 28 11:56:34 2024], "
        "Discoverer:[127.0.0.9/0], ExceptionType:[Heartbeat Lost Occurred], Possible Reason:1.\n"
    )
    found = log(tmp_path, hccl(0), hccl(1).replace(" ", "\xa0"), hccl(2), heartbeat)
    assert blamed(found) == {("missing_rank", 3)} and found.findings[0].lost_s == 1800
    assert "ranks within the group" in found.notes[1] and "device 3 of host" in found.notes[2]
    found = log(tmp_path, hccl(0), hccl(1, "AllGather"), hccl(2), hccl(3))
    assert blamed(found) == {("mismatch", 1)}


def test_hccl_ranks_become_global_through_the_pid(tmp_path):
    for own in range(4):
        (tmp_path / f"run{own}.log").write_text(
            f"[INFO] HCCL({900 + own},python):2025-10-24-11:16:52.725.226 [op_base.cc:1292] [1]"
            f"Entry-HcclCommInitRootInfoInner:ranks[16], rank[{1 + 4 * own}], rootinfo: host\n"
        )
    (tmp_path / "debug.log").write_text(hccl(0) + hccl(1) + hccl(3))
    assert culprits(tmp_path) == {("missing_rank", 9)}


def test_error_ei0002_on_the_console(tmp_path):
    def console(rank):
        return (
            f"[ERROR] 2025-06-25-10:45:23 (PID:{70 + rank}, Device:0, RankID:{rank}) ERR00100 PTA\n"
            f"EI0002: [PID: {70 + rank}] 2025-06-25-10:45:23.586.187 The wait execution of the "
            "Notify register times out. base information: [streamID:[1], taskID[83], "
            "tag[AllReduce_group_name_7], AlgType(x).] task information: []\n"
        )

    assert blamed(log(tmp_path, *map(console, (0, 1, 3)))) == {("missing_rank", 2)}


def test_logs_beside_other_inputs(tmp_path):
    timeouts = [timeout(rank) for rank in (0, 1, 3)]
    found = log(tmp_path, sources.FORMS["log"].decode(), *timeouts)
    assert blamed(found) == {("missing_rank", 2), ("slow_rank", 2)}
    log(tmp_path, *timeouts)
    found = diagnose(Job().run({4: 20}).write(tmp_path))
    assert blamed(found) == {("missing_rank", 4)} and "dumps show more" in found.notes[0]


def test_a_log_that_names_no_operation_is_refused(tmp_path):
    with pytest.raises(hixl.UsageError, match="no line says which rank timed out"):
        log(tmp_path, signal(0, 6, 6), signal(1, 6, 6))
