"""`hixl tune`, and the file that it stores."""

import json
import os

import numpy as np
import pytest

import collectives
from collectives.runtime import tuning
from hixl import UsageError
from hixl.base.settings import Settings
from launcher import spawn
from tests.collectives.tables import LENDING, RELAYING, always
from tests.support import hixl


def table_in_use():
    comm = collectives.init()
    assert (comm.all_reduce(np.ones(50_000)) == comm.size).all()
    return comm._links.table


@pytest.mark.slow
def test_later_jobs_of_the_same_shape_use_what_was_measured(tmp_path):
    path = tmp_path / "new folder" / "tuning.json"
    for options in ("-p", 2), ("-p", 3, "--transport", "zmq"):
        done = hixl("tune", *options, "-e", "32K", "--repeats", 1, "-o", path)
        assert done.returncode == 0 and f"Stored in {path}" in done.stdout, done.stderr
    assert json.loads(path.read_text())["tables"].keys() == {"2", "3x1"}
    stored = tuning.parse_table(tuning.stored_table(Settings(tuning=str(path)), "2"))
    assert spawn(table_in_use, 2, env={"HIXL_TUNING": str(path)}) == [stored] * 2


def test_all_ranks_take_the_table_of_rank_0(tmp_path):
    for rank, choice in enumerate([LENDING, RELAYING]):
        tuning.store_table(tmp_path / f"{rank}.json", "2+1", always(choice))

    def rank():
        os.environ["HIXL_TUNING"] = str(tmp_path / f"{min(1, int(os.environ['RANK']))}.json")
        return table_in_use()

    assert spawn(rank, [2, 1]) == [always(LENDING)] * 3


def test_another_shape_or_off_gives_the_default(tmp_path):
    tuning.store_table(path := tmp_path / "hixl" / "tuning.json", "2", always(LENDING))
    found = [
        tuning.stored_table(Settings(cache_home=str(tmp_path), tuning=setting), shape)
        for setting, shape in [("", "2"), (str(path), "2"), ("", "1+1"), ("OFF", "2")]
    ]
    assert list(map(bool, found)) == [True, True, False, False]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:100], "cannot use the tuning file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format is 2, not 1"),
        (lambda text: text.replace("bandwidth", "ring"), "wrong entry"),
        (lambda text: text.replace("true", '"yes"'), "wrong entry"),
        (lambda text: text.replace('"gather"', '"other"'), "wrong entry: 'gather'"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, cause):
    tuning.store_table(path := tmp_path / "tuning.json", "2", always(LENDING))
    path.write_text(change(path.read_text()))
    with pytest.raises(UsageError, match=cause):
        tuning.stored_table(Settings(tuning=str(path)), "2")


def test_an_edited_file_may_have_another_letter_case_and_encoding(tmp_path):
    tuning.store_table(path := tmp_path / "tuning.json", "2", always(LENDING))
    path.write_text(path.read_text().replace("bandwidth", "Bandwidth "), "utf-8-sig")
    assert tuning.parse_table(tuning.stored_table(Settings(tuning=str(path)), "2")) == always(
        LENDING
    )


def test_a_file_that_is_not_ours_is_never_overwritten(tmp_path):
    (path := tmp_path / "notes.json").write_text("[1]")
    done = hixl("tune", "-o", path)
    assert done.returncode == 2 and "it has no tables" in done.stderr and path.read_text() == "[1]"
