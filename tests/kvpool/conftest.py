"""Pools of several hosts with each kind of directory, and a way to slow a model down."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from hixl.base.units import MiB
from kvpool import Pool, connect
from tests.support import eventually, needs, reserved_port

ANY = "127.0.0.1:0"


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@pytest.fixture
def slower(monkeypatch, tmp_path):
    """Within this context, the `Slow` model of any process takes a quarter of a second a step."""
    monkeypatch.setenv("SLOWER_IF", str(mark := tmp_path / "slower"))

    @contextmanager
    def context():
        mark.touch()
        yield
        mark.unlink()

    return context


@pytest.fixture(params=["embedded", "redis"])
def directory(request, start_process, tmp_path):
    """A directory with its address in `where`. It can be killed, and started again empty."""
    with ExitStack() as stack:
        listen = f"127.0.0.1:{stack.enter_context(reserved_port()).getsockname()[1]}"

        class Directory:
            where = listen if request.param == "embedded" else f"redis://{listen}"

            def start(self):
                if request.param == "embedded":
                    self.process = start_process()
                    return self.process.run(f"kvpool.Pool(64, listen={listen!r})")
                needs(shutil.which("redis-server"), "this needs redis-server")
                command = (
                    f"redis-server --bind 127.0.0.1 --port {listen.split(':')[1]} --save".split()
                )
                self.process = subprocess.Popen(
                    [*command, ""], cwd=tmp_path, stdout=subprocess.DEVNULL
                )
                stack.enter_context(self.process)
                stack.callback(self.process.kill)
                return eventually(lambda: is_listening(listen))

            def kill(self):
                self.process.kill()
                self.process.wait()

        (started := Directory()).start()
        yield started


@pytest.fixture
def start_remote(start_process, directory):
    """A function that starts a pool in a new process, and returns the process and a client."""

    def start(**options):
        process = start_process(HIXL_TRANSPORT="zmq")
        options = {"capacity_bytes": MiB, "listen": ANY, "directory": directory.where, **options}
        return process, connect(process(f"kvpool.Pool(**{options}).address"))

    return start


@pytest.fixture
def local(directory):
    with Pool(MiB, listen=ANY, directory=directory.where) as pool:
        yield connect(pool.address)
