"""Read wait matrices from DeepXTrace logs, and from JSON, CSV or npy files."""

import io
import re
from itertools import islice
from typing import Any

import numpy as np

from collectives.diagnosis.matrices import MAX_SIZE, WaitMatrices, check_size
from collectives.diagnosis.sources import csv_matrices
from collectives.diagnosis.sources.files import UNKNOWN_KIND, File, IrrelevantFileError
from hixl.base.arrays import Array
from hixl.base.phrases import count, name_ranks
from hixl.errors import UsageError

_NPY = b"\x93NUMPY"
_NPY_COLUMNS = re.compile(r"'shape': \((?:\d++, )++(\d{1,18})\)")
_JSON_ROW = re.compile(r'\s*+(?:\{\s*+"[^"]*+"\s*+:\s*+)?(?:\[\s*+){2,3}([^][{"]*+)')
_LOG_ROW = re.compile(r"(?:rank=(\d{1,7})\s*)?\[(\s*+\d[\d\s]*+)\]\s*+$")
_LOG_PHASE = re.compile(r"(Dispatch|Combine) Wait Recv", re.IGNORECASE)
_LOG_SIZE = re.compile(r"EPSize: (\d{1,7})")


def check_start(file: File) -> None:
    """Refuse a matrix that is too large, from the start of its file."""
    if file.data.startswith(_NPY):
        size = int(match[1]) if (match := _NPY_COLUMNS.search(file.start[:1000])) else 0
    elif file.is_structured:
        size = match[1].count(",") + 1 if (match := _JSON_ROW.match(file.start)) else 0
    elif row := _first_log_row(file):
        size = len(row[2].split())
    else:
        return csv_matrices.check_start(file.lines())
    return check_size(size) if size > MAX_SIZE else None


def read_document(file: File) -> WaitMatrices:
    """Read a list of rows, a list of such matrices, or an object with one of those per phase."""
    document = file.document
    named = document.items() if isinstance(document, dict) else [("", document)]
    found = {
        str(k)[:50]: v for k, v in named if isinstance(v, list) and v and isinstance(v[0], list)
    }
    if not found:
        raise UsageError(
            "the file is truncated before any useful data" if file.is_cut_short else UNKNOWN_KIND
        )
    phases = {}
    for name, value in found.items():
        many = value if value[0] and isinstance(value[0][0], list) else [value]
        phase = name if len(found) > 1 else ""
        phases[phase] = [
            _matrix(rows, file.is_cut_short and rows is many[-1] and name == next(reversed(found)))
            for rows in many
            if rows and rows[0]
        ]
    return _wait_matrices(file, "wait matrix", phases)


def read_table(file: File) -> WaitMatrices:
    """Read a file that is neither JSON nor a pickle: npy, a DeepXTrace log or CSV."""
    if file.data.startswith(_NPY):
        return _read_npy(file)
    if not (start := file.start) or start.isspace():
        raise UsageError("the file is empty")
    if "[Diagnose]" in file.text or _first_log_row(file):
        return _read_log(file)
    if start.startswith(("Step,", "Device_id,")):
        raise IrrelevantFileError("the file is a profiler's summary table, not a wait matrix")
    may_be_cut = file.is_cut_short or not file.text.endswith(("\n", "\r"))
    matrix, labels = csv_matrices.read(file.lines(), may_be_cut)
    waits = _wait_matrices(file, "wait matrix", {"": [_matrix(matrix)]})
    is_plain = all(re.findall(r"\d+", each) == [str(n)] for n, each in enumerate(labels))
    return waits if is_plain else waits._replace(labels=labels)


def _first_log_row(file: File) -> re.Match[str] | None:
    return next(filter(None, map(_LOG_ROW.search, islice(file.lines(), 1000))), None)


def _read_npy(file: File) -> WaitMatrices:
    try:
        array = np.lib.format.read_array(io.BytesIO(file.data), allow_pickle=False)
    except Exception as error:  # NumPy parses the header as Python, which raises many types
        raise UsageError(f"the file is not a complete npy array of numbers: {error}") from None
    if array.ndim not in (2, 3) or array.dtype.kind not in "iuf" or not array.size:
        raise UsageError(
            f"the file holds {array.dtype} of shape {array.shape}, not a matrix of numbers"
        )
    return _wait_matrices(
        file, "wait matrix", {"": [_matrix(m) for m in array.reshape(-1, *array.shape[-2:])]}
    )


def _read_log(file: File) -> WaitMatrices:
    """A new matrix begins at a heading, or when a rank appears again."""
    blocks: list[tuple[str, dict[int, list[str]]]] = []
    phase, size, is_open = "", 0, False
    for line in file.lines():
        if heading := _LOG_PHASE.search(line):
            phase, is_open = heading[1].lower(), False
            size = int(match[1]) if (match := _LOG_SIZE.search(line)) else size
        elif row := _LOG_ROW.search(line):
            values, rows = row[2].split(), blocks[-1][1] if is_open else {}
            size = size or len(values)
            rank = len(rows) % size if row[1] is None else int(row[1])
            check_size(size)
            if len(values) != size or rank >= size:
                raise UsageError(
                    f"the row of rank {rank} has {len(values)} numbers, but there are {size} ranks"
                )
            if not is_open or rank in rows:
                blocks.append((phase, rows := {}))
            rows[rank], is_open = values, True
    if not blocks:
        raise UsageError("this DeepXTrace log has no matrix: set DEEPEP_DIAGNOSE_LOG_DETAILS=1")
    phases: dict[str, list[Array]] = {}
    for phase, rows in blocks:
        size = len(next(iter(rows.values())))  # a later heading may have changed the size
        if len(rows) >= size / 16:  # so that a small file cannot allocate a large matrix
            matrix = np.full((size, size), np.nan)
            matrix[list(rows)] = np.array(list(rows.values()), float)
            phases.setdefault(phase, []).append(_matrix(matrix))
    waits = _wait_matrices(file, "DeepXTrace log", phases)
    if skipped := len(blocks) - sum(map(len, phases.values())):
        waits.notes.append(f"{file.path}: ignored {count(skipped, 'round')} with too few rows")
    return waits


def _matrix(rows: Any, is_cut_short: bool = False) -> Array:
    """Check the rows and convert them to an array. Rows lost by truncation become NaN."""
    size = len(rows[0]) if isinstance(rows[0], list | np.ndarray) else 0
    check_size(size)
    if is_cut_short and isinstance(rows[-1], list) and len(rows[-1]) < size:
        rows = rows[:-1]
    for number, row in enumerate(rows):
        if not isinstance(row, list | np.ndarray) or len(row) != size:
            raise UsageError(f"row {number} does not have {size} numbers, as row 0 does")
        if isinstance(row, list) and not set(map(type, row)) <= {int, float, type(None)}:
            raise UsageError(f"row {number} holds something other than numbers")
    if len(rows) > size or (len(rows) < size and not is_cut_short):
        raise UsageError(f"a wait matrix is square, but this has {len(rows)} rows of {size}")
    matrix = np.full((size, size), np.nan)
    try:
        matrix[: len(rows)] = np.array(rows, float)
    except OverflowError:
        raise UsageError("a number is too large to be a wait time") from None
    for row, column in np.argwhere((matrix < 0) | (matrix > 1e200))[:1]:
        raise UsageError(
            f"row {row}, column {column}: {matrix[row, column]:g} cannot be a wait time"
        )
    return matrix


def _wait_matrices(file: File, source: str, phases: dict[str, list[Array]]) -> WaitMatrices:
    phases = {phase: matrices for phase, matrices in phases.items() if matrices}
    every = [matrix for matrices in phases.values() for matrix in matrices]
    if not every or np.isnan(every[0]).all():
        raise UsageError("the file holds too few numbers for a diagnosis")
    if len({len(matrix) for matrix in every}) > 1:
        raise UsageError("the matrices in the file differ in size")
    is_unknown = np.logical_or.reduce([np.isnan(matrix) for matrix in every])
    np.fill_diagonal(is_unknown, False)  # no rank waits for itself
    lacking = np.flatnonzero(is_unknown.any(axis=1)).tolist()
    notes = (
        [f"{file.path} is truncated or lacks the wait times of {name_ranks(lacking)}"]
        if lacking
        else []
    )
    if file.is_cut_short and not notes:
        notes.append(f"{file.path} is truncated")
    return WaitMatrices(source, phases, notes)
