"""The publisher's view of its readers, and the removal of the KV that older weights computed.

KV is removed only after the readers have switched. Until then they still read it, and they would
add more of it after the removal.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from hixl.base.clock import running_s, sleep
from hixl.base.phrases import count
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import UsageError, WaitTimeoutError
from hixl.weights.link import Link, link_to
from hixl.weights.messages import InUse, ListReaders

_MAX_NAMES_SHOWN = 20
_MIN_POLL_S, _MAX_POLL_S = 0.001, 0.05


class Readers:
    def __init__(self, name: str, address: str | None, pool: Any, inherited_version: int) -> None:
        self._name, self._address, self._pool = name, address or "", pool
        self._first: InUse | None = None
        self._latest: InUse | None = None
        # The stamp of each version whose KV is not removed yet. The inherited one is the oldest.
        self._may_have_kv = {inherited_version: 0}

    def clear_version(self, version: int) -> None:
        """Call this before a version appears: an earlier run may have used its number."""
        if self._pool is not None:
            self._pool.invalidate(version)

    def add_version(self, new: InUse) -> None:
        self._first, self._latest = self._first or new, new
        if self._pool is not None:
            self._may_have_kv[new.version] = new.stamp

    def list(self) -> dict[str, InUse]:
        return self._link.call(ListReaders(), Settings.from_environment().timeout_s)

    def wait(self, readers: Collection[str] | int, version: int, timeout_s: float | None) -> None:
        is_names = isinstance(readers, Collection) and all(isinstance(x, str) for x in readers)
        if isinstance(readers, str) or not (is_names or isinstance(readers, int)):
            raise UsageError(f"readers must be a list of names or a number, not {readers!r:.100}")
        if (first := self._first) is None or (latest := self._latest) is None:
            raise UsageError("nothing has been published yet")
        if not isinstance(version, int) or not first.version <= version <= latest.version:
            published = f"{first.version} to {latest.version}"
            raise UsageError(f"version must be one of this publisher's, {published}, not {version}")
        since, limit_s = running_s(), timeout_or_default(timeout_s)
        while lag := _describe_lag(self.list(), readers, InUse(version, first.stamp)):
            if (waited_s := running_s() - since) >= limit_s:
                what = f"version {version} of the weights {self._name!r}"
                raise WaitTimeoutError(f"after {limit_s:g} s, {what} is not in use: {lag}")
            sleep(min(max(waited_s / 20, _MIN_POLL_S), _MAX_POLL_S))
        if self._pool is not None:
            for old, stamp in self._may_have_kv.copy().items():
                if old < version or stamp < first.stamp:
                    self._pool.invalidate(old)
                    self._may_have_kv.pop(old, None)

    @cached_property
    def _link(self) -> Link:
        return link_to(self._name, self._address)


def timeout_or_default(timeout_s: float | None) -> float:
    if timeout_s == 0:
        return 0
    return Settings.from_environment().timeout_s if timeout_s is None else parse_seconds(timeout_s)


def _describe_lag(known: dict[str, InUse], readers: Collection[str] | int, least: InUse) -> str:
    """Empty if the readers are ready. Any version of an earlier publisher lags."""
    ready = {
        name for name, x in known.items() if x.version >= least.version and x.stamp >= least.stamp
    }
    if isinstance(readers, int) and len(ready) >= readers:
        return ""
    late = sorted(set(known if isinstance(readers, int) else readers) - ready)
    problems = [
        f"{name!r} is on version {known[name].version}"
        if name in known
        else f"{name!r} has acknowledged nothing"
        for name in late[:_MAX_NAMES_SHOWN]
    ]
    if len(late) > _MAX_NAMES_SHOWN:
        problems.append(f"{len(late) - _MAX_NAMES_SHOWN} more lag")
    if isinstance(readers, int):
        problems.insert(0, f"{len(ready)} of {count(readers, 'reader')} acknowledged it")
    return "; ".join(problems)
