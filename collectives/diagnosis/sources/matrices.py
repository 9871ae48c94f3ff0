"""Read wait matrices from DeepXTrace logs, and from JSON, CSV or npy files."""

import csv
import io
import re
from collections import Counter
from typing import Any

import numpy as np

from collectives.diagnosis.matrices import WaitMatrices
from collectives.diagnosis.sources.files import File, IrrelevantFileError
from hixl.base.arrays import Array
from hixl.base.phrases import name_ranks
from hixl.errors import UsageError

MAX_SIZE = 4096

_UNKNOWN = (
    "the file is not a hixl dump, a DeepXTrace log, a wait matrix, a Flight Recorder dump, a "
    "PyTorch profiler trace or an Ascend communication.json"
)
_LOG_ROW = re.compile(r"(?:rank=(\d{1,7})\s*)?\[(\s*+\d[\d\s]*+)\]\s*+$")
_LOG_PHASE = re.compile(r"(Dispatch|Combine) Wait Recv", re.IGNORECASE)
_LOG_SIZE = re.compile(r"EPSize: (\d{1,7})")
_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|nan|-?inf", re.IGNORECASE)
_GROUPED = re.compile(r"\d{1,3}(?:([,. '\u00a0\u202f])\d{3})(?:\1\d{3})*")


def read_document(file: File) -> WaitMatrices:
    """Read a list of rows, a list of such matrices, or an object with one of those per phase."""
    document = file.document
    named = document.items() if isinstance(document, dict) else [("", document)]
    found = {
        str(k)[:50]: v for k, v in named if isinstance(v, list) and v and isinstance(v[0], list)
    }
    if not found:
        raise UsageError(
            "the file is truncated before any useful data" if file.is_cut_short else _UNKNOWN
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
    if file.data.startswith(b"\x93NUMPY"):
        return _read_npy(file)
    if not file.text or file.text.isspace():
        raise UsageError("the file is empty")
    lines = file.text.splitlines()
    if "[Diagnose]" in file.text or any(_LOG_ROW.search(line) for line in lines[:1000]):
        return _read_log(file, lines)
    if lines[0].startswith(("Step,", "Device_id,")):
        raise IrrelevantFileError("the file is a profiler's summary table, not a wait matrix")
    return _wait_matrices(file, "wait matrix", {"": [_read_csv(lines)]})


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


def _read_log(file: File, lines: list[str]) -> WaitMatrices:
    """A new matrix begins at a heading, or when a rank appears again."""
    blocks: list[tuple[str, dict[int, list[str]]]] = []
    phase, size, is_open = "", 0, False
    for line in lines:
        if heading := _LOG_PHASE.search(line):
            phase, is_open = heading[1].lower(), False
            size = int(match[1]) if (match := _LOG_SIZE.search(line)) else size
        elif row := _LOG_ROW.search(line):
            values, rows = row[2].split(), blocks[-1][1] if is_open else {}
            size = size or len(values)
            rank = len(rows) % size if row[1] is None else int(row[1])
            _check_size(size)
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
    return _wait_matrices(file, "DeepXTrace log", phases)


def _read_csv(lines: list[str]) -> Array:
    """Ignore titles, headings, row labels and empty cells around the numbers."""
    sample = [line for line in lines if line.strip()][-20:]
    delimiter = next(
        (d for d in "\t;|," if sum(d in line for line in sample) > len(sample) / 2), " "
    )
    try:
        table = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        raise UsageError(_UNKNOWN) from None
    rows: list[list[float]] = []
    labels: dict[int, str] = {}  # by line
    for number, cells in enumerate(table, 1):
        texts = [cell.strip() for cell in cells if cell.strip()]
        values = [_number(text, delimiter, number) for text in texts]
        body = values[1:] if values[:1] == [None] else values
        if texts and (texts[0] == "#" or texts[0].lower().startswith(("total", "sum", "# "))):
            continue
        if len(body) > 1 and None not in body:
            rows.append([value for value in body if value is not None])
            labels[number] = texts[0] if len(body) < len(values) else ""
        elif rows and len(texts) >= len(rows[-1]) and texts != table[0]:
            bad = texts[len(texts) - 1 - values[::-1].index(None)]
            raise UsageError(f"line {number}: {bad[:50]!r} is not a number")
    usual = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    for (number, label), row in list(zip(labels.items(), rows, strict=True))[:-1]:
        if len(row) < usual and not _counts_up(row):
            fault = f"{label[:50]!r} is not a number" if label else "a number is missing"
            raise UsageError(f"line {number}: {fault}, where other lines have {usual}")
    if len(rows) < 2:
        raise UsageError(_UNKNOWN)
    if (
        len(rows) >= len(rows[0])
        and _counts_up(rows[0][-(len(rows) - 1) :])
        and len(rows[1]) in (len(rows) - 1, len(rows))
    ):
        is_labelled = _counts_up([row[0] for row in rows[1:]])
        rows = rows[1:] if len(rows[1]) < len(rows) or is_labelled else rows
    if len(rows[0]) == len(rows) + 1 and _counts_up([row[0] for row in rows]):
        rows = [row[1:] for row in rows]
    return _matrix(rows, is_cut_short=2 * len(rows) >= len(rows[0]))


def _counts_up(values: list[float]) -> bool:
    return values in ([*range(len(values))], [*range(1, len(values) + 1)])


def _number(text: str, delimiter: str, line: int) -> float | None:
    if grouped := _GROUPED.fullmatch(text):
        is_clear = text.count(grouped[1]) > 1 or grouped[1] not in ",."
        if is_clear or grouped[1] == delimiter:
            return float(text.replace(grouped[1], ""))
        if grouped[1] == "," and not text.startswith("0"):
            raise UsageError(
                f"line {line}: the comma in {text!r} may separate thousands or decimals; "
                "save the file with decimal points and no thousands separators"
            )
    text = text.replace(",", ".") if delimiter != "," else text
    return float(text) if _NUMBER.fullmatch(text) else None


def _check_size(size: int) -> None:
    if not 2 <= size <= MAX_SIZE:
        raise UsageError(f"a wait matrix has 2 to {MAX_SIZE:,} columns, not {size}")


def _matrix(rows: Any, is_cut_short: bool = False) -> Array:
    """Check the rows and convert them to an array. Rows lost by truncation become NaN."""
    size = len(rows[0]) if isinstance(rows[0], list | np.ndarray) else 0
    _check_size(size)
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
    lacking = {
        rank for matrix in every for rank in np.flatnonzero(np.isnan(matrix).any(axis=1)).tolist()
    }
    notes = (
        [f"{file.path} is truncated or lacks the wait times of {name_ranks(lacking)}"]
        if lacking
        else []
    )
    if file.is_cut_short and not notes:
        notes.append(f"{file.path} is truncated")
    return WaitMatrices(source, phases, notes)
