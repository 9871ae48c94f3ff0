"""The publisher's view of its readers, and the removal of the KV that older weights computed.

KV is removed only after the readers have switched. Until then they still read it, and they would
add more of it after the removal.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from typing import Any

from hixl.base.clock import running_s
from hixl.base.phrases import count
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import MismatchError, UsageError, WaitTimeoutError
from hixl.weights.link import Link, link_to
from hixl.weights.messages import Changes, InUse, ListReaders, ReaderState, WaitForChange

_MAX_NAMES_SHOWN = 20


class Readers:
    def __init__(self, name: str, address: str | None, pool: Any, inherited_version: int) -> None:
        self._name, self._address, self._pool = name, address or "", pool
        self._first: InUse | None = None
        self._latest: InUse | None = None
        self._inherited_version = inherited_version
        self._may_have_kv: set[int] = set()  # this publisher's versions
        self._cleared_earlier: set[int] = set()  # an earlier publisher's, with the same numbers too

    def clear_version(self, version: int) -> None:
        """Call this before a version appears: an earlier run may have used its number."""
        if self._pool is not None:
            self._pool.invalidate(version)

    def add_version(self, new: InUse) -> None:
        self._first, self._latest = self._first or new, new
        if self._pool is not None:
            self._may_have_kv.add(new.version)

    def versions(self) -> dict[str, int]:
        readers = self._read_changes({}, 0).readers
        return {name: each.in_use.version for name, each in readers.items() if each.in_use}

    def wait(self, readers: Collection[str] | int, version: int, timeout_s: float | None) -> None:
        is_names = isinstance(readers, Collection) and all(isinstance(x, str) for x in readers)
        if isinstance(readers, str) or not (is_names or isinstance(readers, Integral)):
            raise UsageError(f"readers must be a list of names or a number, not {readers!r:.100}")
        if (first := self._first) is None or (latest := self._latest) is None:
            raise UsageError("nothing has been published yet")
        if not isinstance(version, Integral) or version > latest.version:
            raise UsageError(f"version must be an integer up to {latest.version}, not {version!r}")
        since, limit_s = running_s(), timeout_or_default(timeout_s)
        if version < first.version:
            return
        known, least = self._read_changes({}, 0), InUse(version, first.stamp)
        while lag := _describe_lag(known.readers, readers, least):
            what = f"version {version} of the weights {self._name!r}"
            if refusals := _describe_refusals(known.readers, readers, least):
                raise MismatchError(f"{what} will not be used: {refusals}")
            if (left_s := since + limit_s - running_s()) <= 0:
                raise WaitTimeoutError(f"after {limit_s:g} s, {what} is not in use: {lag}")
            with suppress(WaitTimeoutError):
                self._link.call(WaitForChange(known.serial), left_s)
            known = self._read_changes(known.readers, known.serial)
        if self._pool is not None:
            self._remove_kv(version, {self._inherited_version, *known.earlier_versions})

    def _read_changes(self, readers: dict[str, ReaderState], after: int) -> Changes:
        """Returns `readers` with all changes after that serial number."""
        while True:
            changes = self._link.call(ListReaders(after), timeout_or_default(None))
            readers, after = readers | changes.readers, changes.serial
            if not changes.has_more:
                return changes._replace(readers=readers)

    def _remove_kv(self, before_version: int, earlier: set[int]) -> None:
        own = {version for version in self._may_have_kv.copy() if version < before_version}
        for version in own | (earlier - self._cleared_earlier):
            self._pool.invalidate(version)
        self._may_have_kv -= own
        self._cleared_earlier |= earlier

    @cached_property
    def _link(self) -> Link:
        return link_to(self._name, self._address)


def timeout_or_default(timeout_s: float | None) -> float:
    if timeout_s == 0:
        return 0
    return Settings.from_environment().timeout_s if timeout_s is None else parse_seconds(timeout_s)


def _is_at_least(found: InUse | None, least: InUse) -> bool:
    """No version of an earlier publisher is."""
    return found is not None and found.version >= least.version and found.stamp >= least.stamp


def _describe_lag(
    known: dict[str, ReaderState], readers: Collection[str] | int, least: InUse
) -> str:
    """Empty if the readers are ready."""
    ready = {name for name, state in known.items() if _is_at_least(state.in_use, least)}
    problems = []
    if not isinstance(readers, Collection):
        if len(ready) >= readers:
            return ""
        problems.append(f"{len(ready)} of {count(readers, 'reader')} acknowledged it")
        readers = known
    late = sorted(set(readers) - ready)
    for name in late[:_MAX_NAMES_SHOWN]:
        in_use = known.get(name, ReaderState()).in_use
        state = f"is on version {in_use.version}" if in_use else "has acknowledged nothing"
        problems.append(f"{name!r} {state}")
    if len(late) > _MAX_NAMES_SHOWN:
        problems.append(f"{len(late) - _MAX_NAMES_SHOWN} more lag")
    return "; ".join(problems)


def _describe_refusals(
    known: dict[str, ReaderState], readers: Collection[str] | int, least: InUse
) -> str:
    """Only the readers that lag count."""
    refusals = [
        f"{name!r} has refused version {refused.version}: {reason}"
        for name, (in_use, refused, reason) in known.items()
        if refused and _is_at_least(refused, least) and not _is_at_least(in_use, least)
        if not isinstance(readers, Collection) or name in readers
    ]
    return "; ".join(refusals[:_MAX_NAMES_SHOWN])
