"""Registers the PyTorch backend "hixl".

Every `import torch` calls this module through an entry point, so it imports nothing from hixl until
a process group is created.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

# By name, what to call in place of a function of PyTorch's. It gets that function as its first
# argument. This stays empty until the first process group of hixl's is created.
replacements: dict[str, Callable[..., Any]] = {}


@cache
def register_backend() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    dist.Backend.register_backend("hixl", _create_backend, extended_api=True, devices=["cpu"])
    # A program may import these by name before it creates a group.
    for name in ("monitored_barrier", "split_group"):
        make_replaceable(name, dist.distributed_c10d, dist)
    make_replaceable("_set_pg_timeout", dist.distributed_c10d)
    for name in ("_dump_fr_trace", "_dump_fr_trace_json"):
        make_replaceable(name, torch._C._distributed_c10d)  # noqa: SLF001  (has no public name)


def make_replaceable(name: str, *owners: Any) -> None:
    """Let `replacements` replace a function of these modules or classes, if PyTorch has it."""
    if (original := getattr(owners[0], name, None)) is None:
        return

    @wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        if name in replacements:
            return replacements[name](original, *arguments, **options)
        return original(*arguments, **options)

    for owner in owners:
        setattr(owner, name, call)


def _create_backend(options: Any, _: Any) -> Any:
    from collectives.torch.backend import create_backend

    return create_backend(options)
