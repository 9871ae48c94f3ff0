"""The stand-in for pyACL: its runtime calls, on the process's hixl device. It needs no PyTorch."""

from collectives.npu.acl import rt as rt
from collectives.npu.acl import util as util
from collectives.npu.acl.status import AclError, Code, last_error, returns_status
from collectives.npu.coverage import missing_names

__getattr__ = missing_names("acl")

_is_initialized = False


@returns_status()
def init(config_path: str = "") -> None:
    """The configuration file only turns on dumps and profiling of a card, so it is not read."""
    global _is_initialized
    if _is_initialized:
        raise AclError(Code.REPEAT_INITIALIZE, "it has been called already")
    _is_initialized = True


@returns_status()
def finalize() -> None:
    global _is_initialized
    if not _is_initialized:
        raise AclError(Code.UNINITIALIZED, "acl.init has not been called")
    _is_initialized = False


def get_recent_err_msg() -> str | None:
    """Take the message of this thread's last failed call."""
    message, last_error.message = last_error.message, None
    return message


def get_soc_name() -> str:
    return "Ascend910B"
