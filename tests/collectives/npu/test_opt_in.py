"""The stand-ins are importable only for a program that opts in."""

import os
import subprocess
import sys

import pytest

from collectives.npu.visibility import visible_ids
from hixl import UsageError
from tests.support import hixl, script

IS_FOUND = "import importlib.util as u; print(u.find_spec('torch_npu') is not None)"


def python(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_each_way_of_opting_in_makes_the_stand_in_importable(tmp_path):
    for value, expected in ("", "False\n"), ("0", "False\n"), ("1", "True\n"), ("quiet", "True\n"):
        assert python(IS_FOUND, HIXL_NPU=value).stdout == expected
    in_a_child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {IS_FOUND!r}])"
    enable = "import collectives.npu; collectives.npu.enable()"
    assert python(f"{enable}; {IS_FOUND}; {in_a_child}").stdout == "True\nTrue\n"
    assert hixl("run", "--npu", script(tmp_path, IS_FOUND)).stdout == "[0] True\n"


def test_a_real_installation_is_never_replaced(tmp_path):
    (tmp_path / "torch_npu").mkdir()
    script(tmp_path / "torch_npu", "", "__init__.py")
    script(tmp_path / "torch_npu", "print('real')", "npu.py")
    done = python("import torch_npu.npu", HIXL_NPU="1", PYTHONPATH=str(tmp_path))
    assert (done.stdout, done.stderr) == ("real\n", "")


def test_an_invalid_value_names_the_variable():
    assert "HIXL_NPU: 'yes' is not one of" in python("import torch_npu", HIXL_NPU="yes").stderr


def test_visible_devices_are_read_as_ascends_runtime_reads_them(monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    assert visible_ids() == list(range(8))
    for listed, expected in ("", []), ("-1", []), ("2,5", [2, 5]):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
        assert visible_ids() == expected
    for listed in "5,2", "1,1", "0;1", "npu:0":
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
        with pytest.raises(UsageError, match="ASCEND_RT_VISIBLE_DEVICES"):
            visible_ids()
