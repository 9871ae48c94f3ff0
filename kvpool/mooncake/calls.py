"""What all the calls of a `MooncakeDistributedStore` share."""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from hixl.errors import HixlError, UsageError
from kvpool.mooncake.backend import Backend
from kvpool.mooncake.codes import BAD_PARAMETERS, RPC_FAILED, log


class Calls:
    def __init__(self) -> None:
        self._connected: Backend | None = None
        self._get_sessions: set[str] = set()

    @property
    def _backend(self) -> Backend:
        if self._connected is None:
            raise UsageError("the store is not set up")
        return self._connected

    def _for_each(self, keys: Sized, action: Callable[[Backend], Any]) -> list[int]:
        """Return the action's code for each key. If it fails, all keys get the same code."""
        try:
            codes: list[int] = np.asarray(action(self._backend), np.int64).tolist()
        except HixlError as error:
            log.warning("hixl: a Mooncake-compatible call failed: %s", error)
            return [BAD_PARAMETERS if isinstance(error, UsageError) else RPC_FAILED] * len(keys)
        return codes
