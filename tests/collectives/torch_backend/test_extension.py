"""The builder, with a module that includes no header of PyTorch's and so compiles quickly."""

import multiprocessing
import os
import time

import pytest
import torch

import hixl
from collectives.torch import extension
from tests.support import caught

SOURCE = """
#include <Python.h>
#include "answer.hpp"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny"};
PyMODINIT_FUNC PyInit_tiny() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", kAnswer);
  return module;
}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """`CXX` logs each run in the file `runs`, and waits while the file `hold` exists."""
    (compiler := tmp_path / "cxx").write_text(
        f"#!/bin/sh\necho $$ >> {tmp_path}/runs\n"
        f'while [ -e {tmp_path}/hold ]; do sleep 0.02; done\nexec c++ "$@"\n'
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("HIXL_TORCH_CACHE", str(tmp_path / "cache"))
    return tmp_path


def write(folder, answer):
    folder.mkdir()
    (folder / "tiny.cpp").write_text(SOURCE)
    (folder / "answer.hpp").write_text(f"constexpr int kAnswer = {answer};")
    return sorted(folder.iterdir())


def start(files):
    """The process exits with the module's answer, or with 1 after a `CompileError`."""

    def load():
        try:
            os._exit(extension.load_extension("tiny", files).answer)
        except hixl.CompileError:
            os._exit(1)

    (process := multiprocessing.get_context("fork").Process(target=load)).start()
    return process


def answers(*processes):
    return [each.join(100) or each.exitcode for each in processes]


def runs(folder):
    return [int(pid) for pid in (folder / "runs").read_text().split()]


def test_one_of_many_ranks_builds_even_after_a_builder_was_killed(folder):
    (folder / "hold").touch(), (folder / "runs").touch()
    killed = start(files := write(folder / "a", 42))
    while not runs(folder):
        time.sleep(0.01)
    ranks = [start(files) for _ in range(4)]
    killed.kill(), killed.join(), os.kill(runs(folder)[0], 9)
    (folder / "hold").unlink()
    assert answers(*ranks) == [42] * 4 and len(runs(folder)) == 2
    assert sorted(each.suffix for each in (folder / "cache").iterdir()) == [".lock", ".so"]


def test_the_cache_is_keyed_by_sources_and_pytorch_and_needs_no_compiler(folder, monkeypatch):
    assert answers(start(write(folder / "a", 42))) == [42]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answers(start(moved := write(folder / "b", 42))) == [42]
    error = caught(extension.load_extension, "tiny", write(folder / "c", 43))
    assert isinstance(error, hixl.CompileError) and "'no-such-compiler'; set CXX" in str(error)
    with monkeypatch.context() as upgraded:
        upgraded.setattr(torch, "__version__", "99")
        assert answers(start(moved)) == [1]
    os.truncate(next((folder / "cache").glob("*.so")), 5000)
    assert answers(start(moved)) == [1]


def test_a_failed_build_shows_the_compilers_output_and_is_tried_again_later(folder):
    files = write(folder / "a", "undeclared")
    for count in (1, 2):
        assert "undeclared" in str(caught(extension.load_extension, "tiny", files))
        assert len(runs(folder)) == count
