"""Registers the PyTorch backend "hixl".

Every `import torch` calls this module through an entry point, so it imports nothing from hixl until
a process group is created.
"""

from typing import Any


def register_backend() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("hixl", _create_group, extended_api=True, devices=["cpu"])


def _create_group(options: Any, _: Any) -> Any:
    from collectives.torch.group import HixlGroup

    return HixlGroup(options)
