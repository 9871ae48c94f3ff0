"""Commands and servers that lack descriptors, threads, memory, disk space or a place for output."""

import json
import os
import re
import resource
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from benchmarks.simulated import simulate
from collectives.diagnosis import diagnose
from hixl import current_device
from hixl.trace import devices
from launcher import spawn
from tests.support import HIXL, ROOT, caught, hixl, isolated

CAUSES = {
    "descriptors": "too many open files",
    "threads": "too many threads",
    "memory": "memory|too many threads",  # a thread's stack is memory too
}
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
ENV |= {"HIXL_SECRET": "x" * 32, "PYTHONPATH": str(ROOT)}
POOL = "pool serve --capacity 1M --address NAME --listen 127.0.0.1:0"
SERVE = "serve --model toy --port 0 --pool-size 0 --cache 1M --prefill 0"
WEIGHTS = "weights serve w.safetensors --name NAME --listen 127.0.0.1:0"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def words(command):
    return command.replace("NAME", secrets.token_hex(8)).split()


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dumps").mkdir()
    simulate(tmp_path / "dumps", 4, 50)
    save_file({"w": np.ones(4)}, "w.safetensors")


def shell(line, prefix=()):
    command = [*prefix, "bash", "-c", line.replace("hixl ", f"{HIXL} ")]
    return subprocess.run(command, capture_output=True, text=True, env=ENV, timeout=120)


@pytest.mark.parametrize(
    ("lacking", "command"),
    [
        slow("descriptors", "run -n 2 --trace out true"),
        ("descriptors", POOL),
        slow("threads", POOL),
        slow("threads", "run -n 2 true"),
        slow("memory", POOL),
        *(slow(lacking, WEIGHTS) for lacking in CAUSES),
        slow("memory", "bench pool -b 64K -e 64K -n 1"),
        slow("descriptors", "bench all_reduce -b 1K -e 1K -n 1"),
    ],
)
@pytest.mark.slow
def test_a_shortage_ends_a_command_with_one_line_and_a_status_of_its_own(lacking, command):
    program = [sys.executable, "-m", "tests.launcher.limited", lacking, *words(command)]
    done = subprocess.run(program, capture_output=True, env=ENV, timeout=300, check=True)
    *failures, (last_status, _, _) = map(json.loads, done.stdout.splitlines())
    assert last_status == 0 and failures
    for status, _, errors in failures:
        assert status == 125, errors
        assert re.fullmatch(f"hixl: .*({CAUSES[lacking]}).*\n", errors)


@contextmanager
def spare_descriptors(count):
    """Other threads of the process must open nothing meanwhile."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_shortage_makes_no_reader_skip_a_file_or_a_process():
    def rank():
        def open_file(path, mode, real=Path.open):
            with spare_descriptors("rank1" not in path.name):
                return real(path, mode)

        current_device()
        with spare_descriptors(1):
            errors = [caught(devices)]
        with spare_descriptors(0):
            errors.append(caught(diagnose, "dumps"))
        with mock.patch.object(Path, "open", open_file):
            errors.append(caught(diagnose, "dumps"))
        return list(map(str, errors))

    assert all("Too many open files" in error for error in spawn(rank, 1, env=ENV)[0])


def test_libraries_that_do_not_load_give_no_status_that_means_a_finding():
    done = shell("ulimit -v 50000; hixl diagnose --check dumps")
    assert done.returncode == 125 and re.fullmatch("hixl: cannot load its .*\n", done.stderr)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hixl diagnose --check dumps >/dev/full", "No space left on device"),
        ("hixl ranktable generate >&-", "it is closed"),
        ("hixl run echo result >/dev/full", "No space left on device"),
        slow("hixl run echo result >&-", "it is closed"),
    ],
)
def test_lost_output_is_no_success(line, cause):
    done = shell(line)
    assert done.returncode == 125 and re.fullmatch(f"hixl: cannot write .*{cause}.*\n", done.stderr)


@pytest.mark.parametrize("command", ["diagnose --check dumps", "ranktable generate"])
def test_a_reader_that_has_exited_ends_a_command_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as output:
        done = subprocess.run([HIXL, *words(command)], stdout=output, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    "command",
    [
        "ranktable generate -o full/file",
        slow("tune -o full/file"),
        slow("diagnose --check --html full/file dumps"),
        slow("trace export dumps -o full/file"),
    ],
)
def test_a_full_disk_is_named(command):
    fill = "mkdir full && mount -t tmpfs -o size=4k tmpfs full && echo >full/other"
    done = shell(f"{fill} && hixl {command}; echo $? full/*", isolated())
    assert re.fullmatch("hixl: cannot write .*full/file: no space left on the disk\n", done.stderr)
    assert done.stdout.startswith("125 ")
    assert "generate" not in command or "file" not in done.stdout  # it would refuse to overwrite


@contextmanager
def server(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": ENV, **options}
    with psutil.Popen([HIXL, *command], text=True, **options) as running:
        try:
            yield running
        finally:
            running.terminate()


def test_a_server_keeps_running_when_its_output_is_full():
    command = words(POOL)
    with open("/dev/full", "w") as full, server(command, stdout=full) as running:
        assert running.stderr.readline().endswith("the server keeps running\n")
        assert hixl("pool", "stats", command[command.index("--address") + 1]).returncode == 0
    assert running.returncode == 0


@pytest.mark.parametrize(("command", "path"), [(f"{POOL} --metrics 0", ""), slow(SERVE, "/models")])
def test_an_http_server_waits_quietly_for_a_free_descriptor(command, path):
    with server(words(command)) as running:
        found = (re.search(r"http://([\d.]+):(\d+)/\w+", line) for line in running.stdout)
        url = next(filter(None, found))
        urllib.request.urlopen(url[0] + path).close()
        limits = running.rlimit(psutil.RLIMIT_NOFILE)
        running.rlimit(psutil.RLIMIT_NOFILE, (20, limits[1]))
        with socket.create_connection((url[1], int(url[2]))):
            before_s = sum(running.cpu_times()[:2])
            time.sleep(1.5)
            assert sum(running.cpu_times()[:2]) - before_s < 0.2
        running.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert urllib.request.urlopen(url[0] + path).status == 200
        running.terminate()
        assert len(running.stderr.readlines()) <= 1


def test_a_subcommand_that_cannot_be_imported_ends_with_one_line():
    code = "import sys; sys.modules['rich'] = None; from launcher.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "pool"], capture_output=True, text=True)
    assert done.returncode == 125
    assert re.fullmatch("hixl: cannot load its libraries: .*rich.*\n", done.stderr)
