"""Mooncake's return codes. Its callers expect no exceptions, so a failure's reason is logged."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from hixl.errors import HixlError

OK, FAILED = 0, -1
NO_SPACE, BAD_PARAMETERS, NOT_FOUND, RPC_FAILED = -200, -600, -704, -900

_P = ParamSpec("_P")
_R = TypeVar("_R")

log = logging.getLogger("hixl")


def on_error_return(code: Any) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Make a function log any `HixlError`, and return `code` instead of raising."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            try:
                return function(*args, **kwargs)
            except HixlError as error:
                log.warning("hixl: a Mooncake-compatible call failed: %s", error)
                return code

        return call

    return decorate
