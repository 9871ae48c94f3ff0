"""What several test files share. Ranks import this too, so it stays light."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
HIXL = str(Path(sys.executable).with_name("hixl"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ZMQ = {"HIXL_TRANSPORT": "zmq"}
HOST_IPS = ("192.0.2.1", "192.0.2.2")  # within the namespaces of the `hosts` fixture

# Four ranks on each kind of path, as options for `spawn`.
PATHS = {"shm": {"nprocs": 4}, "zmq": {"nprocs": 4, "env": ZMQ}, "both": {"nprocs": [3, 1]}}


_SHELL = """
import hixl, kvpool, numpy as np, os, sys, time
device = hixl.current_device()
for _line in sys.stdin:
    try:
        print(repr(eval(_line)), flush=True)
    except Exception as error:
        last_error = str(error)
        print(repr(type(error).__name__), flush=True)
"""


class OtherProcess(subprocess.Popen):
    """A separate Python process that evaluates expressions. An exception gives its class name."""

    def __init__(self, within=(), **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [*within, sys.executable, "-c", _SHELL]
        super().__init__(command, text=True, env={**os.environ, **env}, cwd=ROOT, **pipes)

    def __call__(self, expression):
        self.submit(expression)
        return self.result()

    def submit(self, expression):
        print(expression, file=self.stdin, flush=True)

    def result(self):
        return eval(self.stdout.readline())

    def run(self, source):
        assert self(f"exec({textwrap.dedent(source)!r}, globals())") is None, self("last_error")

    def pause(self):
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self.send_signal(signal.SIGCONT)


def hixl(*arguments, **options):
    command = [HIXL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def script(folder, source, name="job.py"):
    (folder / name).write_text(textwrap.dedent(source))
    return folder / name


def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def caught(function, *arguments, **options):
    """The exception that the call raises."""
    try:
        function(*arguments, **options)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def reserved_port():
    """A socket that keeps its port from others, but not from a listener that asks for it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def needs(available, reason):
    import pytest

    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_jobs(suite, layouts, slow=()):
    """Parameters that keep the tests of each layout on one worker, which runs their job once."""
    import pytest

    def marks(name):
        group = pytest.mark.xdist_group(f"{suite} {name}")
        return [group, pytest.mark.slow] if name in slow else [group]

    return [pytest.param(name, marks=marks(name)) for name in layouts]


def isolated():
    """A prefix for a command that may look for outside addresses, or leave processes behind."""
    unshare = ["unshare", "--net", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0
    needs(works, "this needs unshare and iproute2, and the right to make namespaces")
    return prefix


def fetch_model():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(
            MODEL, allow_patterns=["*.safetensors", "*.json", "*.txt"], ignore_patterns="*/*"
        )
    except Exception as error:
        needs(False, f"cannot download {MODEL}: {error}")
