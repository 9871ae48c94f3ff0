"""A made-up package named `hixl`, with the layouts of Huawei's, in the same environment as ours."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hixl import _native
from tests.support import HIXL, ROOT

OTHER = "raise SystemExit('the other package was imported')"
LAYOUTS = {
    "package": {"hixl/__init__.py": OTHER, "hixl/hixl.so": ""},
    "extension": {"hixl.so": ""},
}


def install_other(folder, layout):
    for name, text in LAYOUTS[layout].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def ours(tmp_path):
    """A copy of our packages, as a wheel installs them."""
    skipped = shutil.ignore_patterns("native")
    for package in ("hixl", "collectives", "kvpool", "launcher"):
        shutil.copytree(ROOT / package, tmp_path / "ours" / package, ignore=skipped)
    shutil.copy(_native.__file__, tmp_path / "ours/hixl")
    return tmp_path / "ours"


def python(folders, *arguments):
    """With -S, the import hook of an editable install is not loaded, so the order is sys.path's."""
    dependencies = [each for each in sys.path if Path(each).name.endswith("-packages")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*folders, *dependencies]))}
    command = [sys.executable, "-S", *arguments]
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, timeout=120)


def name_check(*folders):
    done = python(folders, HIXL, "doctor", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return next(x for x in json.loads(done.stdout)["checks"] if x["name"] == "the name hixl")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("command", [(HIXL, "doctor"), (HIXL, "smi"), ("-m", "launcher", "smi")])
def test_a_command_explains_that_the_other_package_hides_ours(tmp_path, layout, command):
    done = python([install_other(tmp_path, layout), ROOT], *command)
    problem, fix = done.stderr.splitlines()
    assert done.returncode == 1 and f"`import hixl` loads {tmp_path}/hixl" in problem
    assert "Huawei" in problem and fix.startswith("fix: ") and "PYTHONPATH" in fix


def test_a_program_gets_an_import_error(tmp_path):
    done = python([install_other(tmp_path, "package"), ROOT], "-c", "import launcher")
    assert done.stderr.splitlines()[-1].startswith("ImportError: another package named hixl")


def test_the_doctor_explains_that_the_other_package_overwrote_ours(ours):
    done = python([install_other(ours, "package")], HIXL, "doctor")
    problem, fix = done.stderr.splitlines()
    assert done.returncode == 1 and f"overwritten this project's files in {ours}/hixl" in problem
    assert "new virtual environment" in fix


def test_the_doctor_reports_that_ours_overwrote_the_other_package(ours):
    (ours / "hixl/hixl.so").touch()
    check = name_check(ours)
    assert not check["works"] and f"{ours}/hixl/hixl.so" in check["detail"]
    assert "new virtual environment" in check["fix"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_the_doctor_reports_that_ours_hides_the_other_package(ours, tmp_path, layout):
    other = install_other(ours if layout == "extension" else tmp_path / "cann", layout)
    check = name_check(ours, other)
    assert not check["works"] and "hides another package" in check["detail"]
    assert f"{other}/hixl" in check["detail"] and "PYTHONPATH" in check["fix"]


def test_a_second_copy_of_ours_is_no_conflict(ours):
    assert name_check(ours, ROOT)["works"]
