"""Starts a job for each library with that library's own launcher, and keeps it between cases."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks import peers
from collectives import ranktable

BIN = Path(sys.executable).parent
ENV = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# hixl encrypts on every address except loopback, so the benchmarks' namespace also has this one.
OTHER_IP = "192.0.2.1"

_PROGRAM = ["-m", "benchmarks.rank"]
_OPEN_MPI = {
    "openmpi": {"btl": "self,sm"},
    "openmpi-coll-sm": {"btl": "self,sm", "coll_sm_priority": 100},
    "openmpi-tcp": {"btl": "self,tcp", "btl_tcp_if_include": "lo"},
}


def launch_command(name, ranks):
    """MPI ranks are bound to cores if there are enough. Otherwise they yield when idle."""
    is_oversubscribed = ranks > len(os.sched_getaffinity(0))
    if name == "gloo":
        return [*torchrun(ranks), *_PROGRAM, "gloo"]
    if name in _OPEN_MPI:
        return [*_open_mpi(name, ranks, is_oversubscribed), sys.executable, *_PROGRAM, "mpi"]
    if name in peers.MPI_PACKAGES:
        return [*_hydra(name, ranks, is_oversubscribed), sys.executable, *_PROGRAM, "mpi"]
    if name == "hixl-release":
        folder = peers.RELEASE_FOLDER
        command = ["env", "-C", folder, folder / ".venv/bin/hixl"]
        return [*command, "run", "-n", str(ranks), *_PROGRAM, "hixl"]
    (server,) = ranktable.parse(ranktable.generate([ranks])).servers
    options = {
        "hixl": [],
        "hixl-zmq": ["--transport", "zmq"],
        "hixl-curve": [
            "--transport",
            "zmq",
            "--rendezvous",
            f"{OTHER_IP}:{_free_port()}",
            "--server-id",
            server,
        ],
    }[name]
    environment = ["env", f"HIXL_SECRET={secrets.token_hex()}"]
    return [*environment, BIN / "hixl", "run", "-n", str(ranks), *options, *_PROGRAM, "hixl"]


def _open_mpi(name, ranks, is_oversubscribed):
    options = {"pml": "ob1", "mpi_yield_when_idle": int(is_oversubscribed), **_OPEN_MPI[name]}
    return [
        *(BIN / "mpirun", "-n", str(ranks), "--allow-run-as-root", "--oversubscribe"),
        *("--bind-to", "none" if is_oversubscribed else "core", "--prtemca", "if_include", "lo"),
        *(word for key, value in options.items() for word in ("--mca", key, str(value))),
    ]


def _hydra(name, ranks, is_oversubscribed):
    """MPICH and Intel MPI have the same launcher, and each ignores the other's variables."""
    folder = peers.FOLDER / name
    environment = {
        "MPI4PY_MPIABI": "mpich",
        "MPI4PY_LIBMPI": folder / "lib/libmpi.so.12",
        "LD_LIBRARY_PATH": folder / "lib",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": int(is_oversubscribed and name == "mpich"),
        "I_MPI_ROOT": folder,
        "I_MPI_FABRICS": "shm",
        "I_MPI_PIN": int(not is_oversubscribed),
        **({"I_MPI_THREAD_YIELD": 2, "I_MPI_SPIN_COUNT": 1} if is_oversubscribed else {}),
    }
    return [
        *("env", *(f"{key}={value}" for key, value in environment.items())),
        *(folder / "bin/mpiexec.hydra", "-launcher", "fork", "-n", str(ranks)),
        *("-hosts", "127.0.0.1", "-localhost", "127.0.0.1"),
        *(("-bind-to", "core") if name == "mpich" and not is_oversubscribed else ()),
    ]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(ranks):
    return [
        *(BIN / "torchrun", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={_free_port()}"),
    ]


class LibraryJob:
    def __init__(self, name, ranks):
        address = f"hixl-benchmark-{secrets.token_hex(8)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + address)
            listener.listen(ranks)
            listener.settimeout(1)
            self._job = subprocess.Popen([*launch_command(name, ranks), address], env=ENV)
            self._ranks = []
            while len(self._ranks) < ranks:
                if self._job.poll() is not None:
                    raise SystemExit(f"{name} did not start")
                with suppress(TimeoutError):
                    self._ranks.append(listener.accept()[0])
        self._name = name

    def time(self, **case):
        """Seconds for one call, on the slowest rank."""
        return self.run(**case)["seconds"]

    def run(self, **case):
        """Run a case on all ranks, and return the maximum of each figure."""
        for rank in self._ranks:
            rank.sendall(json.dumps(case).encode() + b"\n")
        replies = [json.loads(rank.recv(4096)) for rank in self._ranks]
        if any(reply["wrong"] for reply in replies):
            raise SystemExit(f"{self._name} gave a wrong result for {case}")
        return {name: max(reply[name] for reply in replies) for name in replies[0]}

    def close(self):
        for rank in self._ranks:
            rank.close()
        self._job.wait(60)
