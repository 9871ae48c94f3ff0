"""Pools of several hosts, with each kind of directory."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest

from hixl.base.units import MiB
from kvpool import Pool, connect
from tests.support import needs, reserved_port

ANY = "127.0.0.1:0"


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
                return stack.callback(self.process.kill)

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
