"""Reads a process's rank and job from the variables of torchrun, an MPI launcher or Slurm."""

import hashlib
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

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


# MASTER_ADDR does not identify a job, because its ranks may have different names for one host.
_MASTER = ("MASTER_PORT",)
_STEP = "SLURM_JOB_ID", "SLURM_STEP_ID"
_TORCHRUN = _Launcher("torchrun", "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK", _MASTER)
_OPEN_MPI = _Launcher(
    "mpirun",
    *("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_HYDRA = _Launcher(  # of MPICH and Intel MPI
    "mpiexec", "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID", (*_MASTER, *_STEP)
)
# SLURM_NTASKS would be wrong: it is also set for a batch script, which is a single process.
_SLURM = _Launcher("Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "", "SLURM_LOCALID", _STEP)


def translate(environment: Mapping[str, str]) -> dict[str, str]:
    """Derive hixl's variables from those of another launcher.

    The result has no `HIXL_RENDEZVOUS` if the job is known to be on one host. It has no `HIXL_JOB`
    if the variables do not say how the ranks can find each other.
    """
    launcher = _innermost_launcher(environment)
    if launcher is None or environment[launcher.size] == "1" or environment.get("HIXL_LAUNCHER"):
        return {}
    size, names = environment[launcher.size], [environment.get(name) for name in launcher.job]
    found = {
        "HIXL_LAUNCHER": launcher.name,
        "WORLD_SIZE": size,
        "RANK": environment[launcher.rank],
        "HIXL_DEVICE_ID": environment.get(launcher.local_rank, ""),
        "HIXL_SERVER_ID": socket.gethostname(),
    }
    is_one_host = size == environment.get(launcher.local_size)
    if launcher is _SLURM:
        is_one_host = environment.get("SLURM_STEP_NUM_NODES") == "1"
    if launcher is _HYDRA and is_one_host:
        names.append(_hydra_proxy())
    # Always include Slurm's ids, because its programs often set the same MASTER_PORT in every job.
    seed = repr([*names, *map(environment.get, (*_STEP, "TORCHELASTIC_RUN_ID"))])
    digest = hashlib.sha256(seed.encode(errors="replace")).hexdigest()

    master = environment.get("MASTER_ADDR", "").strip().strip("[]")
    host = master or _first_node(environment.get("SLURM_STEP_NODELIST", ""))
    if host.lower() in ("localhost", "::1", "0.0.0.0", "::"):
        host = "127.0.0.1"
    if host and not is_one_host:
        host = f"[{host}]" if ":" in host else host
        found["HIXL_RENDEZVOUS"] = f"{host}:{_PORTS[int(digest, 16) % len(_PORTS)]}"
    is_named = any(names) or (launcher is _TORCHRUN and master)
    if (is_named and (host or is_one_host)) or environment.get("HIXL_RENDEZVOUS"):
        found["HIXL_JOB"] = digest[:8]
    return found


def _innermost_launcher(environment: Mapping[str, str]) -> _Launcher | None:
    """torchrun may be started by an MPI launcher, and either by Slurm.

    A launcher must give both the size and the rank. Batch scripts often export only WORLD_SIZE.
    """
    # `srun --mpi=pmi2` sets PMI_RANK too, but none of Hydra's own variables.
    last = (_HYDRA, _SLURM) if environment.get(_HYDRA.local_size) else (_SLURM, _HYDRA)
    for launcher in (_TORCHRUN, _OPEN_MPI, *last):
        if environment.get(launcher.size) and environment.get(launcher.rank):
            return launcher
    return None


def _hydra_proxy() -> str | None:
    """MPICH has no variable that names a job. But one process starts all its ranks on a host."""
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if ancestor.name() == "hydra_pmi_proxy":
                return str(ancestor.pid)
    return None


def _first_node(nodes: str) -> str:
    """The first host of a Slurm node list such as `rack[1-2]-gpu[007-012,020],login`."""
    return re.sub(r"\[(\d++)[^][]*\]", r"\1", nodes).partition(",")[0]
