"""`attach` and `Weights`: finding a published version, and viewing it without a copy."""

import logging
import mmap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from hixl.base.arrays import Array, to_tensor
from hixl.base.closable import Closable
from hixl.engine.messages import as_name
from hixl.errors import UsageError, WaitTimeoutError
from hixl.weights import modules, resharding, search
from hixl.weights.acknowledgements import timeout_or_default
from hixl.weights.held import Hold, Options
from hixl.weights.manifest import as_version
from hixl.weights.mapping import Rules
from hixl.weights.memory import Drafts
from hixl.weights.messages import MAX_REASON_LENGTH, Acknowledge, InUse
from hixl.weights.modules import Skipped
from hixl.weights.pull import UNAVAILABLE, OnProgress
from hixl.weights.rules import Rule

_log = logging.getLogger("hixl")

Module = TypeVar("Module")


class _Contents(NamedTuple):
    hold: Hold
    data: Array  # all tensors, as read-only bytes
    arrays: dict[str, Array | None]  # None for a tensor that is stored in pieces


class Weights(Mapping[str, Array], Closable):
    """One version: a mapping of tensor names to read-only NumPy arrays. It never changes.

    Get one from `attach`. The version stays in memory until this object is closed or unreferenced,
    and no array or module uses the version.

    Attributes:
        name: The name under which the weights are published.
        version: The version's number.
        stamp: The time of its publication, in nanoseconds. A restarted publisher may use a number
            again, but never a stamp.
        nbytes: The size of the tensors, each rounded up to 256 bytes. Tied tensors count once.

    Raises:
        StaleHandleError: With `lazy`, any use of tensors that are not on this host yet may find
            that the publisher has dropped the version. Attach a newer one.
        PeerLostError: With `lazy`, the host that has such tensors has ended or is unreachable.
    """

    def __init__(self, hold: Hold, options: Options) -> None:
        manifest, data = hold.manifest, hold.view()
        self.name, self.version, self.nbytes = manifest.name, manifest.version, manifest.nbytes
        self.stamp = manifest.stamp
        self._options, self._known = options, search.Known(manifest, hold.needed)
        arrays = dict.fromkeys(manifest.names) | manifest.views(data, 0)
        self._held: _Contents | None = _Contents(hold, data, arrays)

    def __repr__(self) -> str:
        return f"<hixl.weights.Weights {self.name!r}, version {self.version}>"

    def __getitem__(self, name: str) -> Array:
        hold, data, arrays = self._contents()
        array = arrays[name]
        hold.fetch_tensor(name)
        if array is None:
            (array := hold.join_pieces(name, data)).flags.writeable = False
        return array.view()

    def __contains__(self, name: object) -> bool:
        return name in self._contents().arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents().arrays)

    def __len__(self) -> int:
        return len(self._contents().arrays)

    __eq__, __hash__ = object.__eq__, object.__hash__  # arrays have no plain equality

    def tensors(self) -> dict[str, Any]:
        """View the weights as PyTorch tensors, without a copy.

        Returns:
            The tensors by name. They are copy-on-write: only this call's tensors see a write.

        Raises:
            UsageError: PyTorch is not installed, or the weights are closed.
        """
        return {name: to_tensor(array) for name, array in self._private_arrays().items()}

    def load_into(
        self,
        module: Module,
        *,
        strict: bool = True,
        mapping: Mapping[str, Rule] | None = None,
        ignore: Collection[str] = (),
    ) -> Module:
        """Give a model this version's values, without a copy where the layouts agree.

        A module without DTensors, `mapping` or `ignore` uses the version's memory for all its
        tensors. Names are matched as by `load_state_dict`, the module's hooks run, and
        floating-point tensors take the published dtype.

        Otherwise the load is *resharded*: only this rank's parts are read, and each tensor keeps
        its dtype. A module's tensor uses the version's memory if that needs no cast or reordering.
        The tensors of a mapping are always filled in place.

        What DDP, `torch.compile` or activation checkpointing adds to a name does not count, on
        either side. Tied tensors stay tied. Writes to the model's tensors are private to it.

        Args:
            module: A `torch.nn.Module`, or a mapping of names to arrays, tensors, DTensors or
                `Slice`s. It must not be running. Unless the load is resharded, it may be on the
                `meta` device.
            strict: Whether every tensor of either side must be matched. Of several tied names, one
                is enough. If False, the others are skipped with a warning. `load_matching` returns
                them instead.
            mapping: For a name of the model, the published name, or a rule such as `Concat`. A
                placeholder such as `{layer}` matches any text. The first entry that matches
                counts, and other names stay as they are.
            ignore: Published names that may stay unused, such as the layers of other pipeline
                stages. They may have placeholders.

        Returns:
            The same module.

        Raises:
            UsageError: Names, shapes, dtypes or ties do not match. The module is unchanged.
        """
        skipped = self._load(module, strict, mapping, ignore)
        for names, side in zip(skipped, ("the module has", "the weights have"), strict=True):
            if names:
                what = f"{len(names)} name(s) that only {side}"
                _log.warning("hixl: load_into skipped %s, such as %s", what, ", ".join(names[:5]))
        return module

    def load_matching(self, module: Any, *, mapping: Mapping[str, Rule] | None = None) -> Skipped:
        """Load the tensors that both sides have, as `load_into` does, and return the other names.

        Args:
            module: As for `load_into`.
            mapping: As for `load_into`.

        Returns:
            The names that only the module has, and those that only the weights have.

        Raises:
            UsageError: No name matches, or shapes, dtypes or ties do not. The module is unchanged.
        """
        return self._load(module, False, mapping, ())

    def acknowledge(self, reader: str, *, timeout_s: float = 5.0) -> bool:
        """Tell the publisher that a reader now runs on this version, and on no older one.

        Args:
            reader: The name by which `Publisher.wait_for_readers` knows the reader: 1 to 256
                printable characters.
            timeout_s: How long to wait for the publisher's reply, in seconds.

        Returns:
            Whether the publisher has replied. False if it has ended, or is stalled.

        Raises:
            UsageError: The name is invalid, or the weights are closed.
        """
        return self._tell_publisher(reader, None, timeout_s)

    def refuse(self, reader: str, reason: str, *, timeout_s: float = 5.0) -> bool:
        """Tell the publisher that a reader cannot use this version, so that it does not wait.

        Args:
            reader: As for `acknowledge`.
            reason: `Publisher.wait_for_readers` raises an error with its first 1,000 characters.
            timeout_s: As for `acknowledge`.

        Returns:
            Whether the publisher has replied.

        Raises:
            UsageError: The name is invalid, or the weights are closed.
        """
        text = str(reason)[:MAX_REASON_LENGTH].encode(errors="replace").decode()
        return self._tell_publisher(reader, text, timeout_s)

    def newer(self) -> "Weights | None":
        """Attach a newer version, without waiting for one to be published.

        With a `source`, this blocks while the version is being pulled.

        Returns:
            The newest version. None if none was published after this one, or if the source cannot
            be reached.
        """
        try:
            return self.wait_for_newer(0)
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
        hold = search.find(self._options, self._known, timeout_or_default(timeout_s))
        return Weights(hold, self._options)

    def close(self) -> None:
        """Release the version. Arrays and modules that use it stay valid. Idempotent."""
        self._held = None

    def __reduce__(self) -> Any:
        raise UsageError("weights cannot be pickled; attach them by name in the other process")

    def _tell_publisher(self, reader: str, refusal: str | None, timeout_s: float) -> bool:
        request = Acknowledge(self.name, as_name(reader), InUse(self.version, self.stamp), refusal)
        link = self._contents().hold.link()
        try:
            link.call(request, timeout_or_default(timeout_s))
        except UNAVAILABLE:
            return False
        return True

    def _load(self, model: Any, strict: bool, mapping: Any, ignore: Any) -> Skipped:
        hold, data, _ = self._contents()
        rules = Rules.check(mapping, ignore)
        if mapping is None and not rules.ignore and not resharding.is_sharded(model):
            return modules.load_into(model, self._private_arrays(), strict)

        def read(chunks: Sequence[range]) -> tuple[Array, Array]:
            hold.fetch(chunks)
            return data, hold.map(mmap.ACCESS_COPY)

        return resharding.load(model, hold.manifest, rules, strict, read)

    def _private_arrays(self) -> dict[str, Array]:
        """Map the version copy-on-write, because PyTorch has no read-only tensors."""
        hold, data, arrays = self._contents()
        hold.fetch_all()
        whole, joined = hold.manifest.views(hold.map(mmap.ACCESS_COPY), 0), {}
        for name, pieces in hold.manifest.pieces:
            if pieces not in joined:  # tied tensors stay tied
                joined[pieces] = hold.join_pieces(name, data)
            whole[name] = joined[pieces]
        return {name: whole[name] for name in arrays}

    def _contents(self) -> _Contents:
        if self._held is None:
            raise UsageError("the weights are closed")
        return self._held


def attach(
    name: str,
    *,
    source: str | None = None,
    timeout_s: float | None = None,
    on_progress: OnProgress | None = None,
    lazy: bool = False,
    version: int | None = None,
    reuse_memory: bool = False,
) -> Weights:
    """Attach the newest version of some weights. Waits if none has been published yet.

    Args:
        name: The name that the `Publisher` was given.
        source: The `HOST:PORT` of a publisher on another host. The readers on this host share
            one copy of each version, and pull it together. By default, only this host is searched.
        timeout_s: The longest time to wait, in seconds. The default is `HIXL_TIMEOUT`. A pull that
            has started continues as long as it makes progress.
        on_progress: Called as `on_progress(done_bytes, total_bytes)` during a pull. By default,
            progress is printed if stderr is a terminal.
        lazy: Whether to pull from other hosts only the parts that are used, when they are first
            used. A newer version then comes with the parts that were used of this one. By default
            the whole version is pulled at once.
        version: The number of a version to attach instead of the newest, so that the ranks of an
            engine get the same one. The call waits until it is published.
        reuse_memory: Whether `newer` and `wait_for_newer` pull into the memory of a version that
            is no longer used. That is faster, but the memory stays allocated between updates.

    Returns:
        The version, mapped without a copy.

    Raises:
        WaitTimeoutError: No version was available in time. The message says why.
        StaleHandleError: `version` has been replaced, and neither this host nor the source has it.
        DeviceMemoryError: This host has too little free memory for a pull.
        UsageError: An argument is invalid, or the source has another shared secret.
    """
    source, drafts = "" if source is None else str(source), Drafts() if reuse_memory else None
    options = Options(as_name(name), source, on_progress, bool(lazy), drafts)
    if version is not None:
        version = as_version(version, 0)
    return Weights(search.find(options, None, timeout_or_default(timeout_s), version), options)
