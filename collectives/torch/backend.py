"""Creates the backend of a new process group: the compiled one if possible, else the Python one."""

import logging
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

import hixl
from collectives.api.communicator import runtime_of
from collectives.torch import functions
from collectives.torch.connect import Membership
from collectives.torch.control import GroupControl, control_of
from collectives.torch.extension import load_extension
from collectives.torch.python_group import PythonGroup
from collectives.torch.work import for_torch
from hixl.base.settings import Settings
from hixl.errors import CompileError, HixlError

_SOURCES = Path(__file__).parent / "native"

_log = logging.getLogger("hixl")


def create_backend(options: Any, kind: type[GroupControl] = GroupControl) -> Any:
    """PyTorch calls this on each member of a new group, with its `_DistributedBackendOptions`."""
    extension = _try_extension()
    parent = control_of(dist.group.WORLD)
    membership = Membership(
        *(options.store, options.group_rank, options.group_size, options.group_id),
        options.timeout.total_seconds(),
        tuple(options.global_ranks_in_group),
        runtime_of(parent.comm).group.session if parent else None,
    )
    try:
        control = kind.join(membership)
    except HixlError as error:
        raise for_torch(error) from None
    functions.install()
    return extension.make_backend(control) if extension else PythonGroup(control)


def load_backend() -> ModuleType:
    """Import the compiled backend. The first call on a host compiles it."""
    files = {str(path.relative_to(_SOURCES)): path for path in sorted(_SOURCES.rglob("*.*"))}
    files["hixl_calls.h"] = Path(hixl.__file__).parent / "include/hixl_calls.h"
    return load_extension("hixl_c10d", files, ["-I.", "-Islim"])


@cache
def _try_extension() -> ModuleType | None:
    if not Settings.from_environment().torch_extension:
        return None
    try:
        return load_backend()
    except CompileError as error:
        cause, *output = str(error).splitlines()
        _log.warning(
            "hixl: using the slower Python process group, which lacks some features. %s. "
            "HIXL_TORCH_EXTENSION=0 chooses that group without this message.",
            " ".join([cause, *[line for line in output if "error" in line][:1]]),
        )
        return None
