"""Mooncake's callers expect failures as numbers. The reason goes to the log."""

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


def or_else(code: Any) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """The function gives `code` where it would raise one of our errors."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            try:
                return function(*args, **kwargs)
            except HixlError as error:
                log.warning("hixl: a call in Mooncake's style failed: %s", error)
                return code

        return call

    return decorate
