"""The pool's side of one client. Its holds last no longer than its connection."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import psutil

from hixl.base.arrays import Array
from hixl.base.codec import DecodeError
from hixl.base.units import format_bytes
from hixl.errors import UsageError
from hixl.transport import unix
from kvpool.errors import PoolFullError
from kvpool.keys import VERSION_BYTES, split
from kvpool.pool import messages
from kvpool.pool.federation import Federation
from kvpool.pool.messages import ABSENT, CLIENTS, MAX_KEYS, PRESENT, Numbers, pack, unpack
from kvpool.pool.store import Hold
from kvpool.pool.tiers import Tiers


class Session:
    def __init__(
        self,
        line: socket.socket,
        tiers: Tiers,
        federation: Federation | None,
        describe: Callable[[], dict[str, Any]],
    ) -> None:
        self._line, self._tiers = line, tiers
        self._federation, self._describe = federation, describe
        self._holds: dict[int, Hold] = {}
        pid = unix.peer_pid(line)
        self._owner = f"process {pid}"
        with suppress(psutil.Error):
            command = " ".join(map(os.path.basename, psutil.Process(pid).cmdline()[:2]))
            self._owner += f" ({command:.60})"

    def serve(self) -> None:
        """Until the client hangs up, or says something that no client of ours would."""
        room = memoryview(bytearray(messages.MAX_MESSAGE_BYTES))
        try:
            while count := self._line.recv_into(room):
                self._answer(CLIENTS.decode(room[:count]))
        except (OSError, DecodeError, ValueError, KeyError):
            pass
        finally:
            for hold in self._holds.values():
                self._tiers.store.release(hold)

    def _answer(self, request: Any) -> None:
        if isinstance(request, messages.Release):
            return self._release(request.hold)
        if isinstance(request, messages.Hello):
            return self._welcome(request.serial)
        try:
            answer: Any = self._carry_out(request)
        except (PoolFullError, UsageError) as error:
            self._release(request.serial)
            answer = messages.Refused(request.serial, isinstance(error, PoolFullError), str(error))
        self._line.send(CLIENTS.encode(answer))
        return None

    def _carry_out(self, request: Any) -> Any:
        tiers, keys = self._tiers, split(getattr(request, "keys", b""))
        if len(keys) > MAX_KEYS or getattr(request, "serial", None) in self._holds:
            raise DecodeError("too many keys, or a serial in use")
        match request:
            case messages.Lookup(serial):
                return Numbers(serial, pack([self._lookup(keys)]))
            case messages.Contains(serial):
                return Numbers(serial, pack(self._contains(keys)))
            case messages.Pin(serial):
                return Numbers(serial, self._pin(serial, keys))
            case messages.Reserve(serial):
                return Numbers(serial, self._reserve(request, keys))
            case messages.Commit(serial, number):
                tiers.commit(self._holds[number])
                self._release(number)
                return Numbers(serial, b"")
            case messages.Remove(serial):
                removed = self._remove(keys, b"")
                return Numbers(serial, pack([key in removed for key in keys]))
            case messages.Invalidate(serial, version):
                return Numbers(serial, pack([len(self._remove([], version))]))
            case messages.Describe(serial):
                return messages.Described(serial, json.dumps(self._describe()))
        raise DecodeError("the message is not a request")

    def _welcome(self, serial: int) -> None:
        with ExitStack() as stack:
            fds = []
            for writable in (True, False):
                fds.append(self._tiers.segment.reopen(writable))
                stack.callback(os.close, fds[-1])
            socket.send_fds(self._line, [CLIENTS.encode(Numbers(serial, b""))], fds)

    def _lookup(self, keys: list[bytes]) -> int:
        count = self._tiers.count_leading(keys)
        if self._federation is not None and (rest := keys[count:]):
            count += int(np.argmin([*self._contains(rest), False]))
        return count

    def _contains(self, keys: list[bytes]) -> Array:
        here = np.fromiter(map(self._tiers.has, keys), bool)
        if self._federation is None or here.all():
            return here
        return np.asarray(np.logical_or.reduce([here, *self._federation.locate(keys).values()]))

    def _pin(self, serial: int, keys: list[bytes]) -> bytes:
        hold = self._holds[serial] = self._tiers.pin(keys, self._owner)
        if self._federation is not None:
            self._tiers.promote(hold, "remote_hits", self._federation.fill)
        sizes = [entry.nbytes if entry else 0 for entry in hold.places]
        num_misses = hold.places.count(None)
        self._tiers.count(hits=len(keys) - num_misses, misses=num_misses, got_bytes=sum(sizes))
        return pack([[entry.offset if entry else ABSENT for entry in hold.places], sizes])

    def _reserve(self, request: messages.Reserve, keys: list[bytes]) -> bytes:
        store, sizes = self._tiers.store, unpack(request.sizes).tolist()
        if (
            len(sizes) != len(keys)
            or min(sizes, default=0) < 0
            or len(request.version) != VERSION_BYTES
        ):
            raise DecodeError("the sizes or the version do not fit")
        if (largest := max(sizes, default=0)) > store.capacity_bytes:
            raise UsageError(
                f"a value of {largest} bytes cannot fit a pool of {store.capacity_bytes}"
            )
        hold = self._holds[request.serial] = store.hold(keys, self._owner, is_use=False)
        offsets = [PRESENT if entry else ABSENT for entry in hold.places]
        missing = hold.missing()
        store.reserve(hold, [(at, sizes[at], request.version) for at in missing])
        if missing and not hold.drafts and (holders := list(store.holders(hold).items())):
            listed = ", ".join(f"{who} holds {format_bytes(n)}" for who, n in holders[:8])
            room = f"{sizes[missing[0]]} bytes in the pool's {format_bytes(store.capacity_bytes)}"
            raise PoolFullError(f"no room for {room}: {listed}")
        for position, draft in hold.drafts.items():
            offsets[position] = draft.offset
        return pack(offsets)

    def _remove(self, keys: list[bytes], version: bytes) -> set[bytes]:
        if self._federation is not None:  # first, or a get here could fetch them back
            self._federation.forget(keys, version)
        return self._tiers.remove(keys, version)

    def _release(self, number: int) -> None:
        if hold := self._holds.pop(number, None):
            self._tiers.store.release(hold)
