"""Parquet tables as other programs save them, and bad ones."""

import gzip
import random
import sys

import pyarrow
import pyarrow.parquet
import pytest

from collectives.diagnosis import diagnose
from collectives.diagnosis.sources import operation_tables
from hixl import UsageError
from tests.collectives.diagnosis.pipelines import Pipeline


@pytest.fixture(scope="module")
def rows():
    return Pipeline(lambda rank, _, __, s: s * (1 + (rank == 1)), stages=2, num_steps=10).rows


def save(folder, rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "table", **options)
    return folder / "table"


def changed(rows, name, change):
    return [row | {name: change(row[name])} for row in rows]


@pytest.mark.parametrize(
    "vary",
    [
        lambda rows: random.Random(0).sample(rows, len(rows)),
        lambda rows: [{f" {key.upper()}": x for key, x in row.items()} | {"a": []} for row in rows],
        lambda rows: changed(rows, "optype", str.title),
        lambda rows: changed(rows, "stage", float),
        lambda rows: changed(rows, "step", lambda step: 100 + 7 * step),
        lambda rows: changed(rows, "start_ts", lambda start_s: 1.7e9 + start_s),
        lambda rows: changed(rows, "rank", lambda rank: rank * rank),
        lambda rows: rows[:500] + rows[504:],
    ],
)
def test_a_table_saved_another_way_reads_the_same(tmp_path, rows, vary):
    clean = diagnose(save(tmp_path, rows))
    path = save(tmp_path, vary(rows), row_group_size=100, compression="zstd")
    path.write_bytes(gzip.compress(path.read_bytes()))
    found = diagnose(path)
    assert [(each.kind, each.rank) for each in found.findings] == [("slow_rank", 1)]
    assert found.notes == [] and found.slowdown == pytest.approx(clean.slowdown, rel=0.03)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda rows: [{"rank": 0, "step": 0}],
            "it has no dp_rank, stage, start_ts, duration, opt",
        ),
        (lambda rows: [*rows, rows[0] | {"duration": None}], "column duration has empty cells"),
        (lambda rows: [rows[0] | {"duration": -1.0}, *rows], "row 1: duration is -1.0, not a time"),
        (lambda rows: [rows[0] | {"start_ts": float("nan")}], "row 1: start_ts is nan"),
        (lambda rows: changed(rows, "start_ts", lambda s: s + 1.7e12), "not a time in seconds"),
        (lambda rows: changed(rows, "rank", lambda rank: rank + 0.5), "not a whole number"),
        (lambda rows: changed(rows, "rank", str), "column rank does not hold numbers"),
        (lambda rows: changed(rows, "dp_rank", lambda _: 0), "the same dp_rank and stage"),
        (lambda rows: [rows[0] | {"optype": str(n)} for n in range(1001)], "more than 1,000 types"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, rows, spoil, message):
    with pytest.raises(UsageError, match=message):
        diagnose(save(tmp_path, spoil(rows)))


def test_a_truncated_or_large_table_and_a_missing_extra(tmp_path, rows, monkeypatch):
    (cut := tmp_path / "cut").write_bytes(save(tmp_path, rows).read_bytes()[:-20])
    with pytest.raises(UsageError, match="damaged or truncated"):
        diagnose(cut)
    monkeypatch.setattr(operation_tables, "MAX_ROWS", 100)
    with pytest.raises(UsageError, match="rows, not 1 to 100"):
        diagnose(tmp_path / "table")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"pip install 'hixl\[parquet\]'"):
        diagnose(tmp_path / "table")


def test_a_missing_worker_gives_a_partial_answer(tmp_path, rows):
    found = diagnose(save(tmp_path, [row for row in rows if row["rank"] != 2]))
    assert found.findings[0].rank == 1 and "have no peer" in found.notes[0]
