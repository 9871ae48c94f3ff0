"""`attach` and `Weights`: finding a published version, and viewing it without a copy."""

import logging
import mmap
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeVar

from hixl.base.arrays import Array, to_tensor
from hixl.base.clock import running_s, sleep
from hixl.base.closable import Closable
from hixl.base.settings import Settings, parse_seconds
from hixl.engine.messages import as_name
from hixl.errors import UsageError, WaitTimeoutError
from hixl.weights import holders, modules
from hixl.weights.mirror import Mirror, OnProgress
from hixl.weights.modules import Skipped

_log = logging.getLogger("hixl")

_POLL_S = 0.02
_REMOTE_POLL_S = 0.1
_LOG_AFTER_S = 3.0
_MIN_REMOTE_TIMEOUT_S = 1.0  # for another host's replies, even if the caller's time is up
_MAX_STAMP = 2**63

Module = TypeVar("Module")


class _Hold:
    """Keeps a version attachable while this object or any of its mappings is referenced."""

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
    """One version: a mapping of tensor names to read-only NumPy arrays. It never changes.

    Get one from `attach`. The version stays in memory until this object is closed or unreferenced,
    and no array or module uses the version.

    Attributes:
        name: The name under which the weights are published.
        version: The version's number.
        nbytes: The size of the tensors, each rounded up to 256 bytes. Tied tensors count once.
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
        """View the weights as PyTorch tensors, without a copy.

        Returns:
            The tensors by name. They are copy-on-write: only this call's tensors see a write.

        Raises:
            UsageError: PyTorch is not installed, or the weights are closed.
        """
        return {name: to_tensor(array) for name, array in self._private_arrays().items()}

    def load_into(self, module: Module, *, strict: bool = True) -> Module:
        """Make a module's parameters and buffers use this version's memory, without a copy.

        Names are matched as by `load_state_dict`, and the module's hooks run. What DDP,
        `torch.compile` or activation checkpointing adds to a name does not count, on either side.
        Floating-point tensors take the published dtype, and tied tensors stay tied. Writes to the
        module's tensors are private to it.

        Args:
            module: A `torch.nn.Module` on the CPU or the `meta` device. It must not be running.
            strict: Whether the module and the weights must have the same names. Of several tied
                names, the weights need only one. If False, the other names are skipped with a
                warning. `load_matching` returns them instead.

        Returns:
            The same module.

        Raises:
            UsageError: Names, shapes, dtypes or ties do not match. The module is unchanged.
        """
        skipped = modules.load_into(module, self._private_arrays(), strict)
        for names, side in zip(skipped, ("the module has", "the weights have"), strict=True):
            if names:
                what = f"{len(names)} name(s) that only {side}"
                _log.warning("hixl: load_into skipped %s, such as %s", what, ", ".join(names[:5]))
        return module

    def load_matching(self, module: Any) -> Skipped:
        """Load the tensors that both sides have, as `load_into` does, and return the other names.

        Args:
            module: A `torch.nn.Module` on the CPU or the `meta` device. It must not be running.

        Returns:
            The names that only the module has, and those that only the weights have.

        Raises:
            UsageError: No name matches, or shapes, dtypes or ties do not. The module is unchanged.
        """
        return modules.load_into(module, self._private_arrays(), strict=False)

    def newer(self) -> "Weights | None":
        """Attach a newer version, without waiting for one to be published.

        With a `source`, this blocks while the version is being pulled.

        Returns:
            The newest version, or None if none was published after this one.
        """
        try:
            return _find(self.name, self._stamp, self._source, self._on_progress, 0)
        except WaitTimeoutError:
            return None

    def wait_for_newer(self, timeout_s: float | None = None) -> "Weights":
        """Wait until a newer version is published, even by a restarted publisher, and attach it.

        Args:
            timeout_s: The longest time to wait, in seconds. The default is `HIXL_TIMEOUT`.

        Returns:
            The newest version. Versions in between are skipped.

        Raises:
            WaitTimeoutError: No newer version was available in time.
        """
        return _find(self.name, self._stamp, self._source, self._on_progress, _limit(timeout_s))

    def close(self) -> None:
        """Release the version. Arrays and modules that use it stay valid. Idempotent."""
        self._held = None

    def __reduce__(self) -> Any:
        raise UsageError("weights cannot be pickled; attach them by name in the other process")

    def _private_arrays(self) -> dict[str, Array]:
        """Map the version copy-on-write, because PyTorch has no read-only tensors."""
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
    """Attach the newest version of some weights. Waits if none has been published yet.

    Args:
        name: The name that the `Publisher` was given.
        source: The `HOST:PORT` of a publisher on another host. One process on this host pulls each
            version, and the others share its copy. By default, only this host is searched.
        timeout_s: The longest time to wait, in seconds. The default is `HIXL_TIMEOUT`. A pull that
            has started continues as long as it makes progress.
        on_progress: Called as `on_progress(done_bytes, total_bytes)` during a pull. By default,
            progress is printed if stderr is a terminal.

    Returns:
        The version, mapped without a copy.

    Raises:
        WaitTimeoutError: No version was available in time. The message says why.
        DeviceMemoryError: This host has too little free memory for a pull.
        UsageError: An argument is invalid, or the source has another shared secret.
    """
    return _find(as_name(name), 0, source, on_progress, _limit(timeout_s))


class Listing(NamedTuple):
    """One version that exists on this host, as `published` lists it.

    Attributes:
        name: The name of the weights.
        version: The version's number.
        num_tensors: The number of tensor names.
        nbytes: The size of the tensors, as in `Weights.nbytes`.
        num_holders: The number of attachments, plus 1 if it is a running publisher's latest.
        has_publisher: Whether the name has a running publisher on this host.
    """

    name: str
    version: int
    num_tensors: int
    nbytes: int
    num_holders: int
    has_publisher: bool


def published() -> list[Listing]:
    """List the versions that this user's processes hold on this host.

    Returns:
        The versions, sorted by name, and newest first within a name.
    """
    found, with_publisher, described = holders.scan(), holders.keys_with_publisher(), {}
    counts = Counter((key, stamp) for key, stamp, _ in found)
    for holder in found:
        if holder[:2] not in described and (manifest := holders.describe(holder)):
            name, count = manifest.name, counts[holder.key, holder.stamp]
            sizes = len(manifest.names), manifest.nbytes, count
            described[holder[:2]] = Listing(
                name, manifest.version, *sizes, holder.key in with_publisher
            )
    return sorted(described.values(), key=lambda listing: listing.name)


def _limit(timeout_s: float | None) -> float:
    if timeout_s == 0:
        return 0
    return Settings.from_environment().timeout_s if timeout_s is None else parse_seconds(timeout_s)


def _find(
    name: str, after: int, source: str | None, on_progress: OnProgress | None, timeout_s: float
) -> Weights:
    since, has_logged = running_s(), False
    with ExitStack() as stack:
        finder: Mirror | _LocalFinder = _LocalFinder(name)
        if source is not None:
            finder = stack.enter_context(closing(Mirror(name, str(source), on_progress)))
        while True:
            began = time.thread_time()
            left_s = max(since + timeout_s - running_s(), _MIN_REMOTE_TIMEOUT_S)
            if offer := finder.find(after, left_s):
                return Weights(offer, source, on_progress)
            waited_s = running_s() - since
            if waited_s >= timeout_s:
                what = f"newer version of the weights {name!r}" if after else f"weights {name!r}"
                raise WaitTimeoutError(f"no {what} within {timeout_s:g} s: {finder.obstacle}")
            if waited_s > _LOG_AFTER_S and not (after or has_logged):
                _log.warning("hixl: waiting for the weights %r: %s", name, finder.obstacle)
                has_logged = True
            # A search takes longer on a host with many sockets. Use about 1% of a core.
            pause_s = min(100 * (time.thread_time() - began), 1.0)
            pause_s = max(pause_s, _POLL_S if source is None else _REMOTE_POLL_S)
            sleep(min(pause_s, timeout_s - waited_s))


class _LocalFinder:
    """Like a `Mirror`, for versions that are already on this host."""

    def __init__(self, name: str) -> None:
        self._name, self._is_stalled = name, False

    def find(self, known_stamp: int, timeout_s: float) -> holders.Offer | None:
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
            return "the processes that hold the newest version do not reply"
        if holders.key_of(self._name) in holders.keys_with_publisher():
            return "their publisher is running, but has published nothing new"
        others = sorted({listing.name for listing in published()} - {self._name})
        hint = f", which has {others}" if others else ""
        return f"they have no publisher on this host{hint}"
