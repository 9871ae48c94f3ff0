"""Query the SQLite files of the Ascend profiler.

`ascend_pytorch_profiler_N.db` and `msprof_*.db` have the table `COMMUNICATION_OP`. `analysis.db`
and `communication_analyzer.db` have `CommAnalyzerTime`, which is `communication.json` as a table.
"""

import re
import sqlite3
from bisect import bisect
from contextlib import closing
from typing import NamedTuple

from collectives.diagnosis.sources.files import IrrelevantFileError
from hixl.base.units import MiB
from hixl.errors import UsageError

MAGIC = b"SQLite format 3\0"

_VERSIONS = slice(18, 20)  # of the header. They are 2 in WAL mode, which needs a real file
_NAMES = """
    SELECT id, value FROM STRING_IDS
    WHERE id IN (SELECT opName FROM COMMUNICATION_OP UNION SELECT groupName FROM COMMUNICATION_OP)
"""


class Operator(NamedTuple):
    key: str  # the name and the group, as in "hcom_allReduce__428_0_1@group"
    start_ns: int
    end_ns: int
    step: int


class Table(NamedTuple):
    name: str
    operators: list[Operator]
    rank: int | None


def read_table(data: bytes) -> Table:
    if data[_VERSIONS] == b"\2\2":
        data = b"".join([data[: _VERSIONS.start], b"\1\1", memoryview(data)[_VERSIONS.stop :]])
    try:
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(data)
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MiB)
            # Views and virtual tables have no pages, and their queries need not end.
            stored = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
            tables = {name for (name,) in database.execute(stored)}
            if tables >= {"COMMUNICATION_OP", "STRING_IDS"}:
                return Table("COMMUNICATION_OP", _timed(database, tables), _rank(database, tables))
            if "CommAnalyzerTime" in tables:
                return Table("CommAnalyzerTime", _analysed(database), None)
    except sqlite3.Error as error:
        raise UsageError(f"the SQLite file is damaged or truncated: {error}") from None
    raise IrrelevantFileError("this SQLite file has no table COMMUNICATION_OP or CommAnalyzerTime")


def step_number(text: object) -> int:
    return int(number[0]) if (number := re.search(r"\d{1,9}", str(text))) else -1


def _timed(database: sqlite3.Connection, tables: set[str]) -> list[Operator]:
    names, steps = dict(database.execute(_NAMES).fetchall()), []
    if "STEP_TIME" in tables:
        rows = database.execute("SELECT startNs, id FROM STEP_TIME")
        steps = sorted((int(start_ns), int(step)) for start_ns, step in rows)
    rows = database.execute("SELECT opName, groupName, startNs, endNs FROM COMMUNICATION_OP")
    return [
        Operator(
            f"{names[name]}@{names.get(group, '')}",
            int(start_ns),
            int(end_ns),
            steps[at - 1][1] if (at := bisect(steps, (int(start_ns), 1 << 31))) else -1,
        )
        for name, group, start_ns, end_ns in rows
    ]


def _analysed(database: sqlite3.Connection) -> list[Operator]:
    database.row_factory = sqlite3.Row
    operators = []
    for row in map(dict, database.execute("SELECT * FROM CommAnalyzerTime")):
        if not row["hccl_op_name"].startswith("Total"):
            start_ns = round(1e3 * float(row["start_timestamp"]))
            end_ns = start_ns + round(1e6 * float(row["elapse_time"]))
            key = f"{row['hccl_op_name']}@{row['group_name']}"
            operators.append(Operator(key, start_ns, end_ns, step_number(row.get("step"))))
    return operators


def _rank(database: sqlite3.Connection, tables: set[str]) -> int | None:
    """CANN writes the rank -1, and only the framework's own file corrects it."""
    if "RANK_DEVICE_MAP" not in tables:
        return None
    ranks = {int(rank) for (rank,) in database.execute("SELECT rankId FROM RANK_DEVICE_MAP")} - {-1}
    if len(ranks) > 1:
        raise UsageError(f"the file holds {len(ranks)} ranks; profile each rank by itself")
    return min(ranks, default=None)
