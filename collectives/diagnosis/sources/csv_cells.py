"""Split CSV text into rows of numbers, with any usual delimiter and decimal mark.

Every cell keeps its position, so an empty cell never moves its neighbours to another column.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError

_SAMPLE_LINES = 40
_SAMPLE_CELLS = 100  # of each line
_NO_VALUE = {"-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\xa0\u202f\u2019])\d{3}(?:\1\d{3})*+(?:([,.])\d++)?")
_DECIMAL = re.compile(r"\d*+([,.])\d++(?:e[-+]?\d++)?", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}([,.])\d{3}")


class Row(NamedTuple):
    line: int
    values: Array  # NaN for a cell that holds no number
    others: dict[int, str]  # the cells that are empty or hold text, by column

    @property
    def num_numbers(self) -> int:
        return len(self.values) - len(self.others)

    def text(self, column: int) -> str:
        if column >= len(self.values):
            return ""
        return self.others.get(column, f"{self.values[column]:.15g}")


def read_rows(lines: Iterable[str]) -> Iterator[Row]:
    """Yield the rows that are neither empty nor comments. Raises `csv.Error` for other text."""
    lines = iter(lines)
    sample = list(islice(lines, _SAMPLE_LINES))
    numeric = [line for line in sample if re.search(r"\d", line)][-20:]
    delimiter = next(
        (d for d in "\t;|," if sum(d in line for line in numeric) > len(numeric) / 2), " "
    )

    def split(text: Iterable[str]) -> Iterator[list[str]]:
        text = map(str.strip, text) if delimiter == " " else text
        return csv.reader(text, delimiter=delimiter, skipinitialspace=True)

    mark = _decimal_mark(split(sample), delimiter)
    for line, cells in enumerate(split(chain(sample, lines)), 1):
        if any(cells) and not delimiter.join(cells[:2]).startswith("# "):
            yield _parse_row(line, cells, mark)


def _decimal_mark(rows: Iterable[list[str]], delimiter: str) -> str:
    """Decide from the numbers that can be read in only one way."""
    doubt = None
    for line, row in enumerate(rows, 1):
        cells = [cell.strip() for cell in row[:_SAMPLE_CELLS]]
        if sum(cell[:1].isdigit() for cell in cells) < len(list(filter(None, cells))) / 2:
            continue  # a title
        for cell in cells:
            if match := _AMBIGUOUS.fullmatch(cell):
                if match[1] == delimiter:
                    return "."
                # If all numbers have the mark, either reading gives the same ratios.
                if any(each.isdigit() and each.strip("0") for each in cells[1:]):
                    doubt = doubt or (line, cell)
            elif match := _DECIMAL.fullmatch(cell):
                return match[1]
            elif (match := _GROUPED.fullmatch(cell)) and (match[2] or match[1] in ",."):
                return match[2] or ",."[match[1] == ","]
    if doubt:
        raise UsageError(
            f"line {doubt[0]}: the mark in {doubt[1]!r} may separate thousands or decimals; "
            "save the file with decimal points and no thousands separators"
        )
    return "."


def _parse_row(line: int, cells: list[str], mark: str) -> Row:
    values, others = np.full(len(cells), np.nan), {}
    for column, cell in enumerate(cells):
        try:
            values[column] = float(cell) if mark == "." else _number(cell, mark)
        except ValueError:
            try:
                values[column] = _number(cell, mark)
            except ValueError:
                others[column] = "" if cell.strip().lower() in _NO_VALUE else cell.strip()
    return Row(line, values, others)


def _number(cell: str, mark: str) -> float:
    text = cell.strip()
    if (grouped := _GROUPED.fullmatch(text)) and grouped[1] != mark:
        text = text.replace(grouped[1], "")
    return float(text.replace(mark, "."))
