"""Extends the functions of PyTorch that know only its own backends.

Each takes the original function first, and calls it for a group that is not hixl's.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from _hixl_autoload import make_replaceable, replacements
from collectives.torch import flight_recorder
from collectives.torch.control import control_of
from collectives.torch.python_group import PythonGroup
from hixl.errors import UsageError

Original = Callable[..., Any]


@cache
def install() -> None:
    make_replaceable("_register_pg_in_world", c10d)
    make_replaceable("_get_ddp_logging_data", DistributedDataParallel)
    for name in ("name", "_get_backend_name"):
        make_replaceable(name, dist.ProcessGroup)
        replacements[name] = _backend_name
    replacements.update(
        monitored_barrier=_monitored_barrier,
        split_group=_split_group,
        _set_pg_timeout=_set_timeout,
        _register_pg_in_world=_register,
        _get_ddp_logging_data=_ddp_logging_data,
        _dump_fr_trace=flight_recorder.dump,
        _dump_fr_trace_json=flight_recorder.dump_json,
    )


def _backend_name(original: Original, group: Any) -> Any:
    """PyTorch calls every other backend "custom"."""
    name = original(group)
    return control.backend_name if name == "custom" and (control := control_of(group)) else name


def _ddp_logging_data(original: Original, model: Any) -> Any:
    return original(model) | {"backend_name": model.process_group.name()}


def _register(original: Original, pg: Any, *arguments: Any, **options: Any) -> None:
    """With a backend string such as "cpu:hixl", PyTorch leaves the default backend undefined."""
    if pg.name() == "undefined" and control_of(pg):
        pg._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    original(pg, *arguments, **options)


def _monitored_barrier(
    original: Original,
    group: Any = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> Any:
    if control_of(chosen := group or dist.group.WORLD) is None:
        return original(group, timeout, wait_all_ranks)
    if timeout is None:
        return chosen.monitored_barrier()
    return chosen.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)


def _set_timeout(original: Original, timeout: timedelta, group: Any = None) -> None:
    chosen = group or dist.group.WORLD
    chosen.set_timeout(timeout) if control_of(chosen) else original(timeout, group)


def _split_group(
    original: Original,
    parent_pg: Any = None,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """PyTorch's own needs an accelerator."""
    parent = parent_pg or dist.group.WORLD
    if not split_ranks or control_of(parent) is None or isinstance(parent, PythonGroup):
        return original(parent_pg, split_ranks, timeout, pg_options, group_desc, backend)
    listed = [rank for ranks in split_ranks for rank in ranks]
    if len(set(listed)) < len(listed) or not set(listed) <= set(range(parent.size())):
        raise UsageError(f"{split_ranks} must list distinct ranks from 0 to {parent.size() - 1}")
    ranks = sorted(next((each for each in split_ranks if parent.rank() in each), split_ranks[0]))
    name = c10d._process_group_name(ranks, use_hashed_name=True)
    group = parent.split_group(ranks, timeout=timeout, group_name=name, group_desc=group_desc)
    if group is not None:
        world_ranks = map(partial(dist.get_global_rank, parent), ranks)
        c10d._register_pg_in_world(
            group,
            backend_name=dist.get_backend(parent),
            store=group.get_group_store(),
            group_name=name,
            backend_config=dist.get_backend_config(parent),
            rank_mapping={world_rank: rank for rank, world_rank in enumerate(world_ranks)},
        )
    return group
