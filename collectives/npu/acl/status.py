"""pyACL reports an error as a status code, which is the last or only result of a call."""

import logging
import threading
from collections.abc import Callable
from enum import IntEnum
from functools import wraps
from typing import Any

from hixl.errors import DeviceMemoryError, WaitTimeoutError

_log = logging.getLogger("hixl")


class Code(IntEnum):
    UNINITIALIZED = 100001
    REPEAT_INITIALIZE = 100002
    INVALID_PARAMETER = 107000
    INVALID_DEVICE = 107001
    NO_CONTEXT = 107002
    STREAM_OF_OTHER_CONTEXT = 107003
    EVENT_HAS_NO_TIME = 107006
    OUT_OF_MEMORY = 207001
    SYNCHRONIZE_TIMEOUT = 507046


class AclError(Exception):
    """Never reaches the program: `returns_status` turns it into its code."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class _LastError(threading.local):
    message: str | None = None


last_error = _LastError()


def check(condition: bool, message: str, code: Code = Code.INVALID_PARAMETER) -> None:
    if not condition:
        raise AclError(code, message)


def returns_status(num_values: int = 0) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Append the status to a function's `num_values` results, which are zeros after an error.

    The error is also logged, since many programs do not look at the status.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any) -> Any:
            try:
                result = function(*arguments)
                values, code = result if num_values > 1 else [result], 0
            except (AclError, DeviceMemoryError, WaitTimeoutError) as error:
                values, code = [0] * num_values, int(_code_of(error))
                last_error.message = f"{function.__name__} returns {code}: {error}"
                _log.warning("hixl: pyACL's %s", last_error.message)
            return (*values, code) if num_values else code

        return call

    return decorate


def _code_of(error: Exception) -> Code:
    if isinstance(error, AclError):
        return error.code
    return Code.OUT_OF_MEMORY if isinstance(error, DeviceMemoryError) else Code.SYNCHRONIZE_TIMEOUT
