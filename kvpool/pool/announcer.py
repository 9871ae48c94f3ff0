"""A thread that sends one pool's keys to the directory, and resends them if it has restarted."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from hixl.errors import HixlError
from kvpool.pool.directory import Directory
from kvpool.pool.messages import MAX_KEYS, Update

_BATCH_DELAY_S = 0.01
_REFRESH_S = 1.0  # renews the entry in Redis, and finds out whether the directory has restarted

_log = logging.getLogger("hixl")


class Announcer:
    def __init__(
        self,
        directory: Directory,
        pool_id: str,
        all_keys: Callable[[], list[bytes]],
        has: Callable[[list[bytes]], list[bool]],
    ) -> None:
        self.is_connected = True  # until an update fails
        self._directory, self._pool_id, self._all_keys, self._has = (
            directory,
            pool_id,
            all_keys,
            has,
        )
        self._changed: set[bytes] = set()
        self._is_synchronized = self._closed = False
        self._sending = threading.Lock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hixl-announcer", daemon=True)
        self._thread.start()

    def mark_changed(self, keys: list[bytes]) -> None:
        """Queue an update for keys that have been added or removed."""
        self._changed.update(keys)
        if keys and self.is_connected and not self._wake.is_set():
            self._wake.set()

    def flush(self) -> None:
        """Return when the directory has all changes so far, or at once if it cannot be reached."""
        if self.is_connected:
            with self._sending:
                for _ in range(2):  # the first try may find that the directory has restarted
                    if self.is_connected and (self._changed or not self._is_synchronized):
                        self._try_to_announce()
                    if self._is_synchronized:
                        break

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            with self._sending:
                self._try_to_announce()
            if self._is_synchronized or not self.is_connected:
                self._wake.wait(_REFRESH_S)
                self._wake.clear()
            time.sleep(_BATCH_DELAY_S)
        with self._sending, suppress(HixlError):
            if self.is_connected:
                self.is_connected = False
                self._directory.update(Update(self._pool_id, b"", b"", True))

    def _try_to_announce(self) -> None:
        try:
            self._is_synchronized = self._announce()
            self.is_connected = True
        except (HixlError, OSError) as error:
            if self.is_connected:
                _log.warning("hixl: the pool cannot reach its directory, and will retry: %s", error)
            self._is_synchronized = self.is_connected = False

    def _announce(self) -> bool:
        """Send the changes. Returns False if the directory needs all keys again."""
        keys = [self._changed.pop() for _ in range(len(self._changed))]
        if not self._is_synchronized:
            self._directory.update(Update(self._pool_id, b"", b"", True))
            keys = self._all_keys()
        for start in range(0, max(1, len(keys)), MAX_KEYS):
            some = keys[start : start + MAX_KEYS]
            held = dict(zip(some, self._has(some), strict=True))
            added = b"".join(key for key in held if held[key])
            removed = b"".join(key for key in held if not held[key])
            if not self._directory.update(Update(self._pool_id, added, removed, False)):
                return False
        return True
