"""A wait matrix gives the same cells however a person or a program has laid it out."""

import numpy as np
import pytest

import hixl
from collectives.diagnosis import diagnose
from collectives.diagnosis.sources import load

SIZE = 12
WAITS = np.random.default_rng(0).integers(10, 20, (SIZE, SIZE)).astype(float)
WAITS[5, 2] = 1500
IS_PAIR = ~np.eye(SIZE, dtype=bool)
ALPHABETICAL = sorted(range(SIZE), key=str)


def table(
    delimiter=",",
    diagonal="0",
    form="{:g}".format,
    row=None,
    column=None,
    corner="",
    rows=range(SIZE),
    columns=range(SIZE),
):
    lines = [[diagonal if i == j else form(WAITS[i, j]) for j in columns] for i in rows]
    if row:
        lines = [[row(i), *line] for i, line in zip(rows, lines, strict=True)]
    if column:
        lines.insert(0, [*[corner] * bool(row and corner is not None), *map(column, columns)])
    return "".join(delimiter.join(line) + "\n" for line in lines)


def read(folder, text):
    (folder / "waits.csv").write_text(text)
    (waits,), _ = load([folder / "waits.csv"])
    return waits.phases[""][0], waits.notes


named = "rank {}".format
LAYOUTS = {
    "plain": {},
    "pandas": {"row": str, "column": str, "form": str},
    "pandas, no index": {"column": str},
    "pandas, no header": {"row": str},
    "named corner": {"row": str, "column": str, "corner": "rank"},
    "R": {"row": lambda n: f'"{n + 1}"', "column": lambda n: f'"V{n + 1}"', "corner": None},
    "names": {"row": named, "column": named},
    "from and to": {"row": "from {}".format, "column": "to {}".format, "corner": "waits"},
    "pivot table": {"row": named, "column": named, "rows": ALPHABETICAL, "columns": ALPHABETICAL},
    "sorted rows": {"row": str, "column": str, "rows": range(SIZE)[::-1]},
    "sorted rows, no header": {"row": named, "rows": ALPHABETICAL},
    "German": {"delimiter": ";", "form": lambda v: f"{v:_.1f}".translate({95: ".", 46: ","})},
}


@pytest.mark.parametrize("diagonal", ["0", "", "NaN", "-", "NA"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_cell_stays_with_its_ranks(tmp_path, layout, diagonal):
    text = table(diagonal=diagonal, **LAYOUTS[layout])
    for saved in (text, text[:-1], f"Waits in step 7\n\n{text}\nExported today\n"):
        matrix, notes = read(tmp_path, saved)
        assert np.array_equal(matrix[IS_PAIR], WAITS[IS_PAIR]) and not notes


def test_units_totals_and_a_column_of_notes_are_not_ranks(tmp_path):
    heading, *lines = table(row=str, column=str, diagonal="").splitlines()
    rows = [f"{line},999,ok" for line in lines]
    lines = [f"{heading},Total,Note", "-" + ",-" * 14, ",us" * 14, *rows, "Total" + ",99" * 13]
    assert np.array_equal(read(tmp_path, "\n".join(lines))[0][IS_PAIR], WAITS[IS_PAIR])


@pytest.mark.parametrize("label", [str, named])
def test_labels_may_be_in_the_last_column(tmp_path, label):
    lines = table(row=label, column=label, corner="rank", diagonal="").splitlines()
    text = "".join(",".join(line.split(",")[::-1]) + "\n" for line in lines)
    assert np.array_equal(read(tmp_path, text)[0][IS_PAIR], WAITS[IS_PAIR])


def test_a_row_that_was_filtered_out_is_noted_and_moves_no_other(tmp_path):
    text = table(row=str, column=str, rows=[n for n in range(SIZE) if n != 3])
    matrix, (note,) = read(tmp_path, text)
    assert matrix[5, 2] == 1500 and note.endswith("lacks the wait times of rank 3")
    with pytest.raises(hixl.UsageError, match="11 rows of 12"):
        read(tmp_path, table(rows=range(1, SIZE)))


def test_aligned_text_that_has_lost_its_diagonal_is_refused(tmp_path):
    with pytest.raises(hixl.UsageError, match="each row lacks a number"):
        read(tmp_path, table(" ", "", row=str))
    with pytest.raises(hixl.UsageError, match="each row lacks a number"):
        read(tmp_path, table(" ", "", row=str, column=str))


def test_a_finding_gives_labels_that_are_not_the_ranks_numbers(tmp_path):
    read(tmp_path, table(row=lambda n: f"gpu{n + 8}", column=lambda n: f"gpu{n + 8}"))
    assert "In the file, rank 2 is 'gpu10' and rank 5 is 'gpu13'." in diagnose(tmp_path).verdict
