"""The public function of the PyTorch backend."""

from typing import Any

import torch.distributed as dist

from collectives.api.communicator import Communicator
from collectives.torch.control import control_of
from hixl.errors import UsageError


def communicator_of(group: Any = None) -> Communicator:
    """Get the communicator behind a process group, for example to use it for `ExpertParallel`.

    Args:
        group: A process group of the backend "hixl". By default, PyTorch's default group.

    Returns:
        Its communicator, which is closed when the process group is destroyed.

    Raises:
        UsageError: The group has another backend, or there is no default group.
    """
    if (control := control_of(group or dist.group.WORLD)) is None:
        raise UsageError("expected a process group of the backend 'hixl'")
    return control.comm
