"""What every `import torch` calls, through an entry point. So it loads nothing of hixl's yet."""

from typing import Any


def register_backend() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("hixl", _create_group, extended_api=True, devices=["cpu"])


def _create_group(options: Any, _: Any) -> Any:
    from collectives.torch.group import HixlGroup

    return HixlGroup(options)
