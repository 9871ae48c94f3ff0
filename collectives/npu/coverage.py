"""What the stand-ins say about themselves: that they are simulated, and what they do not cover."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from hixl.base.settings import Settings
from hixl.errors import HixlError


class NotCoveredError(HixlError, NotImplementedError):
    """The program uses a part of Ascend's interface that the simulated NPU does not have."""


class _MissingNameError(NotCoveredError, AttributeError):
    """As an `AttributeError`, it lets a program test for a name with `hasattr`."""


def explain(what: str) -> str:
    """The message for a name, a call or an argument that is not covered."""
    return f"{what} is not covered by hixl's simulated NPU; docs/npu.md lists what is"


def not_covered(what: str) -> NotCoveredError:
    """The error for a call or an argument, as in `not_covered("npu_swiglu with dim=0")`."""
    return NotCoveredError(explain(what))


def missing_names(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of the stand-in that programs know as `module`."""

    def refuse(name: str) -> NoReturn:
        raise _MissingNameError(explain(f"{module}.{name}"))

    return refuse


def announce() -> None:
    """Say that the device is simulated: once for a job, and not again in its child processes."""
    settings = Settings.from_environment()
    if settings.npu != "quiet" and settings.rank == 0:
        print(
            "hixl: the NPU is simulated on the CPU. Its speed and rounding are not a card's.",
            file=sys.stderr,
        )
    os.environ.update(HIXL_NPU="quiet")
