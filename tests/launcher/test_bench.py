import json

import numpy as np
import pytest

from launcher.bench.moe import Layer, Shape
from launcher.bench.transfer import Scatter
from launcher.bench.workloads import COLLECTIVES, Workload
from tests.support import hixl


@pytest.mark.parametrize(
    "collective",
    [*COLLECTIVES[:2], *(pytest.param(name, marks=pytest.mark.slow) for name in COLLECTIVES[2:])],
)
def test_every_collective_is_timed_and_verified(collective):
    dtype = "bfloat16" if collective == "all_reduce" else "float16"  # ml_dtypes is slow to load
    flags = f"-p 3 -b 96 -e 96K -f 32 -n 2 -w 1 -r 1 -d {dtype} -o avg --memory device --json"
    report = json.loads(hixl("bench", collective, *flags.split()).stdout)
    sizes = [0] if collective == "barrier" else [96, 3072, 98_304]
    assert [row["size"] for row in report["rows"]] == sizes and report["wrong"] == 0
    times = report["rows"][-1]["out_of_place"]
    assert times["algbw"] == pytest.approx(sizes[-1] / times["time_us"] / 1000)
    if collective == "all_reduce":
        assert times["busbw"] == pytest.approx(times["algbw"] * 4 / 3)


@pytest.mark.parametrize("collective", [name for name in COLLECTIVES if name != "barrier"])
def test_the_verification_can_fail(collective):
    work = Workload(collective, int(collective == "broadcast"), 2, 500, np.dtype("f4"), False)
    work.reset()
    assert work.count_wrong() == len(work.output)


def test_the_table_has_the_columns_of_nccl_tests():
    lines = hixl(
        "bench", "all_reduce", "-b", "1K", "-e", "1K", "--transport", "zmq"
    ).stdout.splitlines()
    times = ["time", "algbw", "busbw", "#wrong"]
    assert lines[3].split() == ["#", "size", "count", "type", "redop", "root", *times, *times]
    assert lines[5].split()[:5] == ["1024", "256", "float32", "sum", "-1"]
    assert "paths zmq" in lines[0] and lines[6].endswith("0 OK")


@pytest.mark.parametrize(
    ("options", "path"),
    [("", "mapped"), ("--memory host", "process_vm"), ("--transport zmq", "zmq")],
)
@pytest.mark.slow
def test_transfers_are_timed_and_verified(options, path):
    done = hixl(*f"bench transfer -b 1000 -e 1000 --blocks 900 -n 3 --json {options}".split())
    results = json.loads(done.stdout)
    assert (done.returncode, results["path"], results["wrong"]) == (0, path, 0)
    assert [row["direction"] for row in results["rows"] if row["gb_per_s"] > 0] == ["read", "write"]


def test_the_transfer_benchmark_notices_a_wrong_byte():
    scatter, (local, remote) = Scatter(100, 5, 4000), np.zeros((2, 4000), "u1")
    local[scatter.batches[1][0][3] + 99] = 1
    assert [scatter.count_wrong(local, remote, batches) for batches in (1, 2)] == [0, 1]


@pytest.mark.parametrize("options", ["--memory device", "--quantize fp8 --transport zmq"])
@pytest.mark.slow
def test_dispatch_and_combine_are_timed_and_verified(options):
    done = hixl(
        *f"bench moe -p 3 --tokens 1 --tokens 40 --hidden 900 -n 2 --json {options}".split()
    )
    results = json.loads(done.stdout)
    assert [row["tokens"] for row in results["rows"] if row["combine_us"] > 0] == [1, 40]
    assert (done.returncode, results["wrong"]) == (0, 0)


def test_the_moe_benchmark_notices_wrong_rows_and_sums():
    layer = Layer(Shape(5, hidden=16), rank=1, size=2)
    rows, _ = layer.expected_rows()
    assert layer.count_wrong(rows, np.zeros_like(layer.tokens)) == 5
    rows[3, 2] += 1
    assert layer.count_wrong(rows, np.zeros_like(layer.tokens)) == 6


def test_the_pool_is_timed_and_verified():
    results = json.loads(
        hixl(*["bench", "pool", "-b", "100", "-e", "400", "-n", "2", "--json"]).stdout
    )
    assert [row["value_bytes"] for row in results["rows"] if row["get_gb_per_s"] > 0] == [100, 400]
    assert results["wrong"] == 0 and results["lookup_us"] > 0
