"""The first exchange of a new group's ranks, through its PyTorch store.

A store can outlive its ranks, as torchrun's does, and hold what an earlier attempt wrote before it
died at any point. So every value is read under a random key that its reader has just chosen.
"""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from hixl.base.clock import running_s
from hixl.base.phrases import name_ranks
from hixl.errors import WaitTimeoutError

_MAX_POLL_S = 0.05


class Handshake:
    """Rank 0 calls `gather` and then `reply`. The others call `ask`. Values must fit JSON."""

    def __init__(self, store: Any, rank: int, size: int, timeout_s: float) -> None:
        self._store, self._rank, self._size, self._timeout_s = store, rank, size, timeout_s
        self._key = secrets.token_hex(8)
        self._reply_keys: Sequence[str] = ()

    def gather(self, own: Any) -> list[Any]:
        """Returns the value of each rank."""
        if not (keys := [f"hixl/{self._key}/{rank}" for rank in range(1, self._size)]):
            return [own]
        self._store.set("hixl/key", self._key)
        while not self._poll(lambda: self._store.check(keys)):
            if absent := [rank for rank, key in enumerate(keys, 1) if not self._store.check([key])]:
                raise self._absent_error(absent)
        self._reply_keys, values = zip(*map(json.loads, self._store.multi_get(keys)), strict=True)
        return [own, *values]

    def reply(self, value: Any) -> None:
        for key in self._reply_keys:
            self._store.set(key, json.dumps(value))

    def ask(self, own: Any) -> Any:
        """Returns rank 0's reply."""
        store, reply_key, answered = self._store, f"hixl/{self._key}", set()

        def answer() -> bool:
            if (
                store.check(["hixl/key"])
                and (key := store.get("hixl/key").decode()) not in answered
            ):
                store.set(f"hixl/{key}/{self._rank}", json.dumps([reply_key, own]))
                answered.add(key)
            return bool(store.check([reply_key]))

        if not self._poll(answer):
            raise self._absent_error(self._find_absent())
        return json.loads(store.get(reply_key))

    def _find_absent(self) -> list[int]:
        if not self._store.check(["hixl/key"]):
            return [0]
        prefix = f"hixl/{self._store.get('hixl/key').decode()}"
        return [r for r in range(1, self._size) if not self._store.check([f"{prefix}/{r}"])] or [0]

    def _poll(self, is_done: Callable[[], bool]) -> bool:
        began_s = running_s()
        while not is_done():
            if (waited_s := running_s() - began_s) > self._timeout_s:
                return False
            time.sleep(min(_MAX_POLL_S, 0.001 + waited_s / 10))
        return True

    def _absent_error(self, ranks: list[int]) -> WaitTimeoutError:
        cause = f"timed out after {self._timeout_s:g} s: {name_ranks(ranks)} never joined"
        return WaitTimeoutError(f"the set-up of a process group {cause}", ranks)
