"""The checks of `hixl doctor`: versions, limits and settings, and a test of each data path."""

import os
import platform
import resource
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import psutil
import zmq

import collectives
import hixl
from hixl import _native
from hixl.base import host
from hixl.base.settings import Settings
from hixl.base.units import format_bytes
from hixl.errors import HixlError
from hixl.streams.compiler import find_compiler
from hixl.transport.addresses import host_ip
from hixl.transport.secret import secret_file
from launcher.conflicts import find_hidden_package

_EXTRAS = {"torch": "models", "ray": "ray", "redis": "redis", "prometheus_client": "metrics"}
_JOB_TIMEOUT_S = 60
_SETTINGS_PREFIXES = "HIXL_", "HCCL_", "RANK", "WORLD_SIZE", "OMPI_", "PMI_", "SLURM_"


class Check(NamedTuple):
    name: str
    works: bool
    detail: str
    fix: str = ""
    is_needed: bool = False  # whether no job can run without it


def check_host() -> dict[str, Any]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    versions = {name: _version(name) for name in ("hixl", "numpy", "pyzmq", *_EXTRAS)}
    checks = [
        _package_name(),
        *_paths(),
        _encryption(),
        _network(),
        _compiler(),
        *_extras(versions),
    ]
    return {
        "versions": {
            **versions,
            "libzmq": zmq.zmq_version(),
            "python": platform.python_version(),
            "linux": f"{platform.release()} {platform.machine()}",
        },
        "instructions": _native.instruction_sets(),
        "limits": {
            "cores": host.num_cores(),
            "memory": format_bytes(host.total_bytes()),
            "available memory": format_bytes(host.available_bytes()),
            "open files": f"{soft}, at most {hard}",
        },
        "settings": _settings(),
        "checks": [check._asdict() for check in checks],
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _settings() -> dict[str, dict[str, Any]]:
    """For each `HIXL_*` variable: the value in effect, and the variable that set it."""
    settings, listed = Settings.from_environment(), {}
    for setting in settings.variables():
        if settings.chose(setting.name) or not setting.metadata["is_place"]:
            value = getattr(settings, setting.name)
            shown = "(hidden)" if value and not setting.repr else value
            listed[setting.metadata["variable"]] = {
                "value": shown,
                "from": settings.sources.get(setting.name),
            }
    return listed


def _package_name() -> Check:
    """The other case, in which `import hixl` loads the wrong package, stops the command earlier."""
    if conflict := find_hidden_package():
        return Check("the name hixl", False, conflict.problem, conflict.fix)
    return Check("the name hixl", True, "no other package has this name")


def _try_paths() -> str:
    """Runs on three ranks, the first two on one server. Rank 0 returns the paths that it used."""
    comm = collectives.init()
    if comm.all_reduce(np.ones(1))[0] != 3:
        raise HixlError("all_reduce gave a wrong sum")
    with hixl.Engine() as engine:
        memories = hixl.current_device().zeros(64, "uint8"), np.zeros(64, np.uint8)
        own = [engine.register(each).descriptor for each in memories]
        paths = [engine.open(each).path for each in comm.all_gather_values(own)[1]]
        comm.barrier()
    return " ".join([comm.path_to(1), comm.path_to(2), *paths]) if comm.rank == 0 else ""


def _paths() -> list[Check]:
    """Run a small job in a separate process, without the user's settings."""
    source = f"import launcher, {__name__} as own; print(launcher.spawn(own._try_paths, [2, 1])[0])"
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS_PREFIXES)
    }
    name, fix = "starting a job", "use Linux 5.3 or later, with /bin/sh and /proc"
    if not getattr(psutil.net_if_stats().get("lo"), "isup", True):
        return [Check(name, False, "loopback is down", "ip link set lo up", True)]
    try:
        options: dict[str, Any] = {"env": env, "capture_output": True, "timeout": _JOB_TIMEOUT_S}
        done = subprocess.run([sys.executable, "-P", "-c", source], text=True, **options)
    except subprocess.TimeoutExpired:
        return [Check(name, False, f"three ranks took over {_JOB_TIMEOUT_S} s", fix, True)]
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line]
        return [Check(name, False, next(iter(errors), "it failed"), fix, True)]
    within, across, device, ordinary = done.stdout.split()[-4:]
    sharing = "let the processes share a user and a network namespace, and allow memfd_create"
    reading = (
        "allow process_vm_readv: sysctl kernel.yama.ptrace_scope=0, or in Docker --cap-add "
        "SYS_PTRACE; or keep the data in device buffers"
    )
    return [
        Check(name, True, "three ranks on two servers", is_needed=True),
        Check("collectives within a server", within == "shm", within, sharing),
        Check("collectives across servers", across == "zmq", across),
        Check("transfers of device buffers", device == "mapped", device, sharing),
        Check("transfers of ordinary arrays", ordinary == "process_vm", ordinary, reading),
    ]


def _encryption() -> Check:
    fix = "install pyzmq's own wheel, or on a network that you trust set HIXL_ENCRYPT=0"
    has_secret = Settings.from_environment().secret or os.path.exists(secret_file())
    detail = "CURVE" if zmq.has("curve") else "libzmq has no CURVE"
    detail += "" if has_secret else f"; the secret will be created in {secret_file()}"
    return Check("encryption between hosts", zmq.has("curve"), detail, fix)


def _network() -> Check:
    fix = "set HIXL_INTERFACE to an interface that is up, or HIXL_IP to one of its addresses"
    return _check_call(
        "an address for other hosts", lambda: host_ip(Settings.from_environment(), None), fix
    )


def _compiler() -> Check:
    def compile_one() -> str:
        hixl.Kernel("void nothing(int64_t block, int64_t num_blocks) {}", "nothing")
        return find_compiler(Settings.from_environment())[0]

    return _check_call("kernels in C", compile_one, "install a C compiler, or set CC to its path")


def _check_call(name: str, action: Callable[[], str], fix: str) -> Check:
    try:
        return Check(name, True, action())
    except HixlError as error:
        return Check(name, False, str(error).partition("\n")[0], fix)


def _extras(versions: dict[str, str | None]) -> list[Check]:
    return [
        Check(
            name,
            bool(versions[name]),
            versions[name] or "not installed",
            f"pip install '.[{extra}]'",
        )
        for name, extra in _EXTRAS.items()
    ]
