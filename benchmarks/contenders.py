"""Each library's job, started as its users would start it, and kept alive between cases."""

import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
ENV = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def launch_command(name, ranks):
    program = ["-m", "benchmarks.rank"]
    if name == "hixl":
        return [BIN / "hixl", "run", "-n", str(ranks), *program, "hixl"]
    if name == "hixl-zmq":
        return [BIN / "hixl", "run", "-n", str(ranks), "--transport", "zmq", *program, "hixl"]
    if name == "gloo":
        return [*torchrun(ranks), *program, "gloo"]
    # Bound to cores where there are enough, and otherwise told to yield rather than spin.
    crowded = ranks > len(os.sched_getaffinity(0))
    options = {"pml": "ob1", "btl": "self,sm", "mpi_yield_when_idle": int(crowded)}
    return [
        *(BIN / "mpirun", "-n", str(ranks), "--allow-run-as-root", "--oversubscribe"),
        *("--bind-to", "none" if crowded else "core", "--prtemca", "if_include", "lo"),
        *(word for key, value in options.items() for word in ("--mca", key, str(value))),
        *(sys.executable, *program, "openmpi"),
    ]


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [
        *(BIN / "torchrun", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"),
    ]


class Contender:
    def __init__(self, name, ranks):
        address = f"hixl-benchmark-{secrets.token_hex(8)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + address)
            listener.listen(ranks)
            listener.settimeout(180)
            self._job = subprocess.Popen([*launch_command(name, ranks), address], env=ENV)
            self._ranks = [listener.accept()[0] for _ in range(ranks)]
        self._name = name

    def time(self, **case):
        """Seconds for one call, on the slowest rank."""
        return self.run(**case)["seconds"]

    def run(self, **case):
        """The worst rank's figure of each kind."""
        for rank in self._ranks:
            rank.sendall(json.dumps(case).encode() + b"\n")
        answers = [json.loads(rank.recv(4096)) for rank in self._ranks]
        if any(answer["wrong"] for answer in answers):
            raise SystemExit(f"{self._name} gave a wrong result for {case}")
        return {name: max(answer[name] for answer in answers) for name in answers[0]}

    def close(self):
        for rank in self._ranks:
            rank.close()
        self._job.wait(60)
