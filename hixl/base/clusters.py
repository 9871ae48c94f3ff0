"""Reading a process's place in its job from what torchrun, mpirun or Slurm has told it."""

import hashlib
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

# Where several hosts meet, unless told. The kernel hands out ports from 32768 up.
_PORTS = range(20_000, 29_000)


class _Launcher(NamedTuple):
    """The names of its variables."""

    name: str
    size: str
    rank: str
    local_size: str
    local_rank: str
    job: tuple[str, ...]  # all of these together name the job


_MASTER = "MASTER_ADDR", "MASTER_PORT"
_STEP = "SLURM_JOB_ID", "SLURM_STEP_ID"
# Innermost first: torchrun may be started by mpirun, and either by Slurm.
_LAUNCHERS = (
    _Launcher("torchrun", "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK", _MASTER),
    _Launcher(
        "mpirun",
        *("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
        *("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    # Not SLURM_NTASKS, which a batch script has too, though it is only one process.
    _Launcher("Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "", "SLURM_LOCALID", _STEP),
)


def translate(environment: Mapping[str, str]) -> dict[str, str]:
    """Our own variables, as another launcher implies them.

    A job with no rendezvous is on one host. With no job, nothing says where the ranks meet.
    """
    launcher = next((each for each in _LAUNCHERS if environment.get(each.size)), None)
    if launcher is None or environment[launcher.size] == "1" or environment.get("HIXL_LAUNCHER"):
        return {}
    size, names = environment[launcher.size], [environment.get(name) for name in launcher.job]
    found = {
        "HIXL_LAUNCHER": launcher.name,
        "WORLD_SIZE": size,
        "RANK": environment.get(launcher.rank, ""),
        "HIXL_DEVICE_ID": environment.get(launcher.local_rank, ""),
        "HIXL_SERVER_ID": socket.gethostname(),
    }
    # Slurm's too, since programs that it starts often set the same MASTER_PORT each time.
    seed = repr([*names, *map(environment.get, (*_STEP, "TORCHELASTIC_RUN_ID"))])
    digest = hashlib.sha256(seed.encode(errors="replace")).hexdigest()

    is_one_host = size == environment.get(launcher.local_size)
    if launcher.name == "Slurm":
        is_one_host = environment.get("SLURM_STEP_NUM_NODES") == "1"
    host = environment.get("MASTER_ADDR") or _first_node(environment.get("SLURM_STEP_NODELIST", ""))
    is_one_host |= host in ("localhost", "127.0.0.1", "::1")
    if host and not is_one_host:
        host = f"[{host}]" if ":" in host else host
        found["HIXL_RENDEZVOUS"] = f"{host}:{_PORTS[int(digest, 16) % len(_PORTS)]}"
    if (any(names) and (host or is_one_host)) or environment.get("HIXL_RENDEZVOUS"):
        found["HIXL_JOB"] = digest[:8]
    return found


def _first_node(nodes: str) -> str:
    """Of a list such as `rack[1-2]-gpu[007-012,020],login`."""
    return re.sub(r"\[(\d++)[^][]*\]", r"\1", nodes).partition(",")[0]
