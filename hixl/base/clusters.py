"""Reads a process's rank and job from the variables of torchrun, mpirun or Slurm."""

import hashlib
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

# The default rendezvous ports. They lie below the kernel's ephemeral ports, which start at 32768.
_PORTS = range(20_000, 29_000)


class _Launcher(NamedTuple):
    """The names of one launcher's environment variables."""

    name: str
    size: str
    rank: str
    local_size: str
    local_rank: str
    job: tuple[str, ...]  # all of these together identify the job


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
    # SLURM_NTASKS would be wrong: it is also set for a batch script, which is a single process.
    _Launcher("Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "", "SLURM_LOCALID", _STEP),
)


def translate(environment: Mapping[str, str]) -> dict[str, str]:
    """Derive hixl's variables from those of another launcher.

    The result has no `HIXL_RENDEZVOUS` if the job is on one host. It has no `HIXL_JOB` if the
    variables do not say how the ranks can find each other.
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
    # Always include Slurm's ids, because its programs often set the same MASTER_PORT in every job.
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
    """The first host of a Slurm node list such as `rack[1-2]-gpu[007-012,020],login`."""
    return re.sub(r"\[(\d++)[^][]*\]", r"\1", nodes).partition(",")[0]
