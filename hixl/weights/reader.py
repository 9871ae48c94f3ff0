"""Attaching: finding a version, and viewing it in place."""

import logging
import mmap
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeVar

from hixl.base.arrays import Array, to_tensor
from hixl.base.closable import Closable
from hixl.base.settings import Settings, parse_seconds
from hixl.engine.messages import as_name
from hixl.errors import UsageError, WaitTimeoutError
from hixl.weights import holders, modules
from hixl.weights.mirror import Mirror, OnProgress

_log = logging.getLogger("hixl")

_POLL_S = 0.02
_REMOTE_POLL_S = 0.1
_MENTION_WAIT_S = 3.0
_LEAST_PATIENCE_S = 1.0  # with another host, however little time is left
_MAX_STAMP = 2**63

Module = TypeVar("Module")


class _Hold:
    """Keeps a version on offer, until neither it nor any of its mappings is referenced."""

    def __init__(self, offer: holders.Offer) -> None:
        self._offer = offer
        weakref.finalize(self, offer.withdraw).atexit = False

    def map(self, access: int) -> dict[str, Array]:
        memory = _Memory(self._offer.fd, 0, access=access)
        memory.hold = self
        return self._offer.manifest.views(memory, self._offer.start)


class _Memory(mmap.mmap):
    hold: _Hold


class Weights(Mapping[str, Array], Closable):
    """One whole version, as read-only NumPy arrays by name. It never changes.

    The version lasts until this is closed or unreferenced, and no array or module uses it.
    """

    def __init__(self, offer: holders.Offer, source: str | None, on_progress: OnProgress | None):
        manifest = offer.manifest
        self.name, self.version, self.nbytes = manifest.name, manifest.version, manifest.nbytes
        self._stamp, self._source, self._on_progress = manifest.stamp, source, on_progress
        hold = _Hold(offer)
        self._held: tuple[_Hold, dict[str, Array]] | None = hold, hold.map(mmap.ACCESS_READ)

    def __repr__(self) -> str:
        return f"<hixl.weights.Weights {self.name!r}, version {self.version}>"

    def __getitem__(self, name: str) -> Array:
        return self._contents()[1][name].view()

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents()[1])

    def __len__(self) -> int:
        return len(self._contents()[1])

    __eq__, __hash__ = object.__eq__, object.__hash__  # arrays have no plain equality

    def tensors(self) -> dict[str, Any]:
        """The same as PyTorch's tensors. A write to one copies the page, for this call's alone."""
        return {name: to_tensor(array) for name, array in self._private_arrays().items()}

    def load_into(self, module: Module, *, strict: bool = True) -> Module:
        """Make a `torch.nn.Module` run on this version, with no copy. It takes on their dtypes.

        With `strict`, the two must have the same names, apart from tied ones. If anything does
        not fit, the module is left as it was.
        """
        modules.load_into(module, self._private_arrays(), strict)
        return module

    def newer(self) -> "Weights | None":
        """The newest version, if there is one after this. It does not wait for one."""
        try:
            return _find(self.name, self._stamp, self._source, self._on_progress, 0)
        except WaitTimeoutError:
            return None

    def wait_for_newer(self, timeout_s: float | None = None) -> "Weights":
        """The newest version, once there is one after this. It waits through a restart."""
        return _find(self.name, self._stamp, self._source, self._on_progress, _limit(timeout_s))

    def close(self) -> None:
        self._held = None

    def __reduce__(self) -> Any:
        raise UsageError("weights cannot be pickled; attach them by name in the other process")

    def _private_arrays(self) -> dict[str, Array]:
        """PyTorch has no read-only tensors."""
        return self._contents()[0].map(mmap.ACCESS_COPY)

    def _contents(self) -> tuple[_Hold, dict[str, Array]]:
        if self._held is None:
            raise UsageError("the weights are closed")
        return self._held


def attach(
    name: str,
    *,
    source: str | None = None,
    timeout_s: float | None = None,
    on_progress: OnProgress | None = None,
) -> Weights:
    """The newest version of the weights called `name`, waiting for the first if need be.

    With `source`, the `HOST:PORT` of their publisher, each version is pulled once for this host.
    `on_progress(done_bytes, total_bytes)` then replaces the line that a terminal is shown.
    """
    return _find(as_name(name), 0, source, on_progress, _limit(timeout_s))


class Listing(NamedTuple):
    name: str
    version: int
    num_tensors: int
    nbytes: int
    num_holders: int  # attachments, and the publisher if this is its latest
    has_publisher: bool


def published() -> list[Listing]:
    """Every version that this user's processes hold on this host, by name and then newest first."""
    found, described = holders.scan(), {}
    counts = Counter((key, stamp) for key, stamp, _ in found)
    for holder in found:
        if holder[:2] not in described and (manifest := holders.describe(holder)):
            name, count = manifest.name, counts[holder.key, holder.stamp]
            sizes = len(manifest.names), manifest.nbytes, count
            described[holder[:2]] = Listing(
                name, manifest.version, *sizes, holders.has_publisher(name)
            )
    return sorted(described.values(), key=lambda listing: listing.name)


def _limit(timeout_s: float | None) -> float:
    if timeout_s == 0:
        return 0
    return Settings.from_environment().timeout_s if timeout_s is None else parse_seconds(timeout_s)


def _find(
    name: str, after: int, source: str | None, on_progress: OnProgress | None, timeout_s: float
) -> Weights:
    since, has_mentioned = time.monotonic(), False
    with ExitStack() as stack:
        finder: Mirror | _Nearby = _Nearby(name)
        if source is not None:
            finder = stack.enter_context(closing(Mirror(name, str(source), on_progress)))
        while True:
            began = time.thread_time()
            left_s = max(since + timeout_s - time.monotonic(), _LEAST_PATIENCE_S)
            if offer := finder.look(after, left_s):
                return Weights(offer, source, on_progress)
            waited_s = time.monotonic() - since
            if waited_s >= timeout_s:
                what = f"newer version of the weights {name!r}" if after else f"weights {name!r}"
                raise WaitTimeoutError(f"no {what} within {timeout_s:g} s: {finder.obstacle}")
            if waited_s > _MENTION_WAIT_S and not (after or has_mentioned):
                _log.warning("hixl: waiting for the weights %r: %s", name, finder.obstacle)
                has_mentioned = True
            # A look takes longer where there are many sockets; stay near 1% of a core.
            pause_s = min(100 * (time.thread_time() - began), 1.0)
            pause_s = max(pause_s, _POLL_S if source is None else _REMOTE_POLL_S)
            time.sleep(min(pause_s, timeout_s - waited_s))


class _Nearby:
    """Like a `Mirror`, for versions that are already on this host."""

    def __init__(self, name: str) -> None:
        self._name, self._is_stalled = name, False

    def look(self, known_stamp: int, timeout_s: float) -> holders.Offer | None:
        try:
            fd = holders.obtain(self._name, range(known_stamp + 1, _MAX_STAMP))
        except TimeoutError:
            self._is_stalled = True
            return None
        self._is_stalled = False
        return None if fd is None else holders.Offer(fd)

    @property
    def obstacle(self) -> str:
        if self._is_stalled:
            return "the processes that hold the newest version do not answer"
        if holders.has_publisher(self._name):
            return "their publisher is running, but has published nothing new"
        others = sorted({listing.name for listing in published()} - {self._name})
        hint = f", which has {others}" if others else ""
        return f"they have no publisher on this host{hint}"
