"""Argument checks. The arguments of the operations are checked in `native/collectives`."""

import operator
from typing import Any

from hixl.errors import UsageError


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None


def as_rank(name: str, value: Any, size: int) -> int:
    if not 0 <= (rank := as_integer(name, value)) < size:
        raise UsageError(f"{name} is {rank}, but the ranks are 0 to {size - 1}")
    return rank
