"""Find the wait matrix in a CSV file, as NumPy, pandas, R or a spreadsheet saves it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from collectives.diagnosis.matrices import MAX_SIZE, check_size
from collectives.diagnosis.sources.csv_cells import Row, read_rows
from collectives.diagnosis.sources.files import UNKNOWN_KIND
from hixl.base.arrays import Array
from hixl.errors import UsageError

_FIRST_ROWS = 12  # enough to get past titles
_TOTAL = re.compile(r"(?:grand |row |column |sub)?(?:total|sum|mean|average|avg|all)s?\b", re.I)


class Table(NamedTuple):
    matrix: Array  # NaN where the file has no value
    labels: tuple[str, ...]  # the same for rows and columns; empty if the file has none


def check_start(lines: Iterable[str]) -> None:
    """Refuse a matrix that is too large, from its first lines."""
    try:
        rows = list(islice(read_rows(lines), _FIRST_ROWS))
    except (csv.Error, UsageError):  # the file may be of another kind
        return
    _check_width(rows)


def read(lines: Iterable[str], may_be_cut: bool) -> Table:
    """Ignore titles, comments and totals. `may_be_cut` means that the last line has no end."""
    try:
        _check_width(rows := list(islice(remaining := read_rows(lines), _FIRST_ROWS)))
        rows += islice(remaining, 2 * MAX_SIZE)
    except csv.Error:
        raise UsageError(UNKNOWN_KIND) from None
    heading, body = _heading_and_body(rows)
    if len(body) > MAX_SIZE + 1 or len(rows) == _FIRST_ROWS + 2 * MAX_SIZE:
        raise UsageError(f"a wait matrix has at most {MAX_SIZE:,} rows")
    width = Counter(len(row.values) for row in body[:-1]).most_common(1)[0][0]
    if _is_numeric_heading(body, width):
        heading, *body = body
    titles = [heading.text(column) for column in range(len(heading.values))] if heading else []
    if titles and len(titles) == width - 1 and titles[0]:  # R and aligned text have no corner cell
        titles.insert(0, "")
    titles += [""] * (width - len(titles))

    label_column, columns = _label_and_value_columns(body, titles[:width])
    check_size(len(columns))
    is_cut = may_be_cut and _is_short(body[-1], columns, len(body))
    if len(columns) > 16 * len(body):  # so that a small file cannot allocate a large matrix
        raise _not_square(len(body), len(columns))
    matrix = np.full((len(body), len(columns)), np.nan)
    for index, row in enumerate(body):
        if not (is_cut and row is body[-1]):
            _check_row(row, columns, width, _is_short(row, columns, index + 1))
            present = columns[: np.searchsorted(columns, len(row.values))]
            matrix[index, : len(present)] = row.values[present]
    row_labels = [] if label_column is None else [row.text(label_column) for row in body]
    return _in_rank_order(matrix, row_labels, [titles[each] for each in columns], is_cut)


def _check_width(rows: list[Row]) -> None:
    if wide := [row for row in rows if row.num_numbers > MAX_SIZE]:
        has_labels = len(wide) > 2 and _are_ranks([row.values[0] for row in wide[1:]])
        check_size(wide[-1].num_numbers - has_labels)


def _heading_and_body(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    most = max((row.num_numbers for row in rows), default=0)
    heading, body = None, list[Row]()
    for row in rows:
        texts = [text for text in row.others.values() if text]
        first = next((text for c in range(len(row.values)) if (text := row.text(c))), "")
        if body and (_TOTAL.match(first) or (heading and row.others == heading.others and texts)):
            continue  # a total, or the heading of another page
        if row.num_numbers >= max(1, most / 2) and len(texts) < max(2, row.num_numbers):
            body.append(row)
        elif not body:
            heading = row if row.num_numbers + len(set(texts)) >= most - 1 > 0 else heading
        elif row.num_numbers and (not texts or row.num_numbers + len(texts) >= most):
            body.append(row)  # it is damaged or cut short, and not a footer such as "Page,1"
    if len(body) < 2:
        raise UsageError(UNKNOWN_KIND)
    return heading, body


def _are_ranks(values: Sequence[float] | Array) -> bool:
    """Check for whole numbers at equal distances, in any order. Wait times never look so."""
    ordered = np.sort(values)
    if len(ordered) < 2 or not np.isfinite(ordered).all() or (ordered % 1).any():
        return False
    steps = np.diff(ordered)
    is_clear = len(ordered) > 3 or (ordered[0] <= 1 and steps[0] == 1)
    return bool(is_clear and steps[0] > 0 and (steps == steps[0]).all())


def _is_numeric_heading(body: list[Row], width: int) -> bool:
    first = body[0]
    numbers = np.delete(first.values, list(first.others))
    row_labels = [row.values[0] for row in body[1:]]
    if 0 in first.others or len(first.values) < width:  # the corner is above the rows' labels
        return _are_ranks(numbers) and (
            0 in body[1].others or np.isin(row_labels, numbers).all().item()
        )
    if len(body) == len(numbers) and _are_ranks(row_labels):  # the corner holds a number
        return min(row_labels) == 0 and _are_ranks(numbers[1:])
    return len(body) > len(numbers) and _are_ranks(numbers)


def _label_and_value_columns(body: list[Row], titles: list[str]) -> tuple[int | None, list[int]]:
    texts, numbers = np.zeros((2, len(titles)), int)
    for row in body:
        numbers[: len(row.values)] += 1
        for column, text in row.others.items():
            if column < len(titles):
                numbers[column] -= 1
                texts[column] += bool(text)
    columns = [c for c in np.flatnonzero(numbers > texts).tolist() if not _TOTAL.match(titles[c])]
    if not columns:
        raise UsageError(UNKNOWN_KIND)
    if not all(titles[each] for each in columns[1:]):  # so an empty column may be a rank's
        columns = [c for c in range(columns[0], columns[-1] + 1) if not _TOTAL.match(titles[c])]
    if titles[columns[-1]].lower() == "rank" and len(columns) > 2:
        return columns[-1], columns[:-1]
    first = [row.values[columns[0]] for row in body if len(row.values) > columns[0]]
    is_named = {f"{each:.15g}" for each in first} <= {titles[each] for each in columns[1:]}
    if is_named or (_are_ranks(first) and len(columns) > len(body)):
        return columns[0], columns[1:]
    if _are_ranks(first) and min(first) == 0 and len(first) > 3:
        raise UsageError("the first column numbers the rows, but then each row lacks a number")
    known = set(_keys([titles[each] for each in columns]))
    for column in np.flatnonzero(texts).tolist():  # labels that match the heading may be anywhere
        if (keys := _keys([row.text(column) for row in body])) and known.issuperset(keys):
            return column, columns
    return next(reversed(np.flatnonzero(texts[: columns[0]]).tolist()), None), columns


def _is_short(row: Row, columns: list[int], number: int) -> bool:
    """The last cell of the last row may be left out, because it is on the diagonal."""
    return len(row.values) <= columns[-1] - (number == len(columns))


def _check_row(row: Row, columns: list[int], width: int, is_short: bool) -> None:
    for column, text in row.others.items():
        if text and column in columns:
            raise UsageError(f"line {row.line}: {text[:50]!r} is not a number")
    if is_short or np.isfinite(row.values[width:]).any():
        raise UsageError(f"line {row.line} has {len(row.values)} cells, and others have {width}")


def _not_square(num_rows: int, num_columns: int) -> UsageError:
    return UsageError(f"a wait matrix is square, but this has {num_rows} rows of {num_columns}")


def _in_rank_order(matrix: Array, rows: list[str], columns: list[str], is_cut: bool) -> Table:
    """Match rows and columns by their labels, which a spreadsheet may have sorted or filtered."""
    size = matrix.shape[1]
    row_keys, column_keys = (_keys(each) for each in (rows, columns))
    if not (row_keys and column_keys and {*row_keys} <= {*column_keys}):
        if len(matrix) > size or (len(matrix) < size and not is_cut):
            raise _not_square(len(matrix), size)
        if row_keys and column_keys and {*row_keys} & {*column_keys} and not is_cut:
            raise UsageError("the labels of the rows differ from the labels of the columns")
        if row_keys and len(matrix) == size:  # columns have no usable labels, so are in order
            column_keys, columns = sorted(row_keys, key=_order), _sorted_like(rows, row_keys)
        else:
            column_keys, columns = column_keys or [*range(size)], columns if column_keys else []
            row_keys = column_keys[: len(matrix)]
    order = sorted(range(size), key=lambda column: _order(column_keys[column]))
    places = {column_keys[column]: place for place, column in enumerate(order)}
    square = np.full((size, size), np.nan)
    square[[places[key] for key in row_keys]] = matrix[:, order]
    return Table(square, tuple(columns[column] for column in order) if columns else ())


def _keys(labels: list[str]) -> list[int | str]:
    """Identify each label by its number if it has one, as in "from 3" and "to 3"."""
    numbers = [re.findall(r"\d{1,9}", label) for label in labels]
    keys: list[int | str] = [*labels]
    if all(len(each) == 1 for each in numbers) and len({int(n) for (n,) in numbers}) == len(keys):
        keys = [int(number) for (number,) in numbers]
    return keys if all(labels) and len(set(keys)) == len(keys) else []


def _order(key: int | str) -> int:
    return key if isinstance(key, int) else 0  # names keep the order of the file


def _sorted_like(labels: list[str], keys: list[int | str]) -> list[str]:
    return [
        label for label, _ in sorted(zip(labels, keys, strict=True), key=lambda x: _order(x[1]))
    ]
