"""The steps of `publish`, which all ranks take together. A single process is a group of one.

1. The ranks agree on the version's number.
2. If the shards of any rank have changed in name or shape, rank 0 makes a new layout.
3. The first rank of each host finds memory for the version.
4. Each rank copies its shards into its host's memory. When all have, rank 0 commits.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hixl import rpc
from hixl.base.phrases import name_difference
from hixl.base.segment import PAGE, Segment
from hixl.base.settings import Settings
from hixl.errors import MismatchError, PeerLostError, WaitTimeoutError
from hixl.transport.addresses import Address, listen_address, own_ip
from hixl.weights import holders, layout
from hixl.weights.layout import Shard, Write
from hixl.weights.manifest import Manifest, Source, as_version, tensors_start
from hixl.weights.messages import GetDraft, InUse
from hixl.weights.ranks import Ranks
from hixl.weights.versions import Versions


class _HostInfo(NamedTuple):
    address: str
    latest: InUse  # the newest version that remains from an earlier publisher


class _Proposal(NamedTuple):
    version: int
    stamp: int
    needs_layout: bool


class _Assignment(NamedTuple):
    writes: list[Write]
    manifest: Manifest | None  # for the first rank of each host


class Writer:
    """Not thread-safe.

    Attributes:
        address: Where rank 0 listens, or "".
        latest: The latest version.
    """

    def __init__(self, name: str, ranks: Ranks, listen: str | None, spare_s: float) -> None:
        self._name, self._ranks, self._host = name, ranks, ranks.hosts[ranks.rank]
        self._settings = Settings.from_environment()
        self._versions: Versions | None = None
        self._shards: list[Shard] | None = None  # those for which the assignment was made
        self._assignment = _Assignment([], None)
        self._has_published = False
        try:
            infos: list[_HostInfo] = ranks.together(
                lambda: self._open_host(listen, spare_s),
                lambda infos: [[info for info in infos if info]] * len(infos),
                (_HostInfo | None, list[_HostInfo]),
            )
        except BaseException:
            self.close()
            raise
        self._addresses = [info.address for info in infos]
        self.address = self._addresses[0]
        self.latest = max((info.latest for info in infos), key=lambda each: each.stamp)

    def write(
        self,
        find_sources: Callable[[], list[Source]],
        version: int | None,
        before_commit: Callable[[int], object],
    ) -> None:
        """Publish a version. `before_commit` runs on rank 0, and gets the version's number."""
        sources: list[Source] = []
        shards: list[Shard] = []

        def propose() -> _Proposal:
            sources.extend(find_sources())
            shards.extend(layout.describe(sources))
            return _Proposal(self._next_version(version), 0, shards != self._shards)

        def commit(done: list[None]) -> list[None]:
            before_commit(new.version)
            assert self._versions is not None
            self._versions.commit()
            return done

        ranks = self._ranks
        agreed: _Proposal = ranks.together(propose, self._agree, (_Proposal, _Proposal))
        new = InUse(agreed.version, agreed.stamp)
        if agreed.needs_layout:
            self._shards = None
            self._assignment = ranks.together(
                lambda: self._with_samples(shards, sources),
                self._assign,
                (list[Shard], _Assignment),
            )
            self._shards = shards
        try:
            ranks.together(lambda: self._start(new))
            ranks.together(lambda: self._fill(self._memory(new), sources), commit)
            self.latest, self._has_published = new, True
            if len(self._addresses) > 1:
                self._commit_on_other_hosts()
        finally:
            if self._versions is not None:
                self._versions.abandon()

    def latest_manifest(self) -> Manifest:
        """Only the first rank of a host has it."""
        assert self._versions is not None
        return self._versions.latest_manifest()

    def close(self) -> None:
        if self._versions is not None:
            self._versions.close()

    def _open_host(self, listen: str | None, spare_s: float) -> _HostInfo | None:
        ranks, address = self._ranks, None
        if ranks.rank != ranks.hosts.index(self._host):
            return None
        if ranks.rank:
            address = Address(own_ip(Address(ranks.first_ip, 0), self._settings), 0)
        elif listen is not None:
            address = listen_address(listen, self._settings)
        self._versions = Versions(self._name, address, spare_s)
        found = holders.newest_manifest(self._name)
        return _HostInfo(self._versions.address, InUse(*found[1:3]) if found else InUse(0, 0))

    def _next_version(self, wanted: int | None) -> int:
        if wanted is None:
            return self.latest.version + 1
        lowest = self.latest.version + 1 if self._has_published else 0  # a restart may go back
        return as_version(wanted, lowest)

    def _agree(self, proposals: list[_Proposal]) -> list[_Proposal]:
        if versions := name_difference({rank: x.version for rank, x in enumerate(proposals)}):
            raise MismatchError(f"the version is {versions}")
        stamp = max(time.time_ns(), self.latest.stamp + 1)
        needs_layout = any(each.needs_layout for each in proposals)
        return [_Proposal(proposals[0].version, stamp, needs_layout)] * len(proposals)

    def _with_samples(self, shards: list[Shard], sources: list[Source]) -> list[Shard]:
        if len(self._ranks.hosts) == 1:
            return shards
        pairs = zip(shards, sources, strict=True)
        return [shard._replace(sample=x.sample() if x.sample else None) for shard, x in pairs]

    def _assign(self, shards: list[list[Shard]]) -> list[_Assignment]:
        hosts = self._ranks.hosts
        manifest, writes = layout.lay_out(self._name, shards, hosts, self._addresses)
        firsts = {hosts.index(host) for host in range(len(self._addresses))}
        return [_Assignment(x, manifest if i in firsts else None) for i, x in enumerate(writes)]

    def _start(self, new: InUse) -> None:
        if self._versions is not None and (manifest := self._assignment.manifest) is not None:
            self._versions.start(manifest._replace(**new._asdict()), self._host)

    def _memory(self, new: InUse) -> Segment:
        if self._versions is not None:
            return self._versions.memory(new.stamp)
        address, timeout_s = holders.address_of(self._name, "publisher"), self._settings.timeout_s
        first = rpc.BlockingConnection(address, "the first rank of this host", timeout_s)
        return Segment(first.call(GetDraft(new.stamp), timeout_s).fds[0], 0)

    def _fill(self, segment: Segment, sources: list[Source]) -> None:
        start, data = tensors_start(segment.fd), segment.view(segment.nbytes)
        for number, offset, shape, box in self._assignment.writes:
            target = box.of(np.ndarray(shape, sources[number].dtype, data, start + offset))
            if target.flags.c_contiguous:  # faster than a fault for each page
                first_page, skipped = divmod(target.ctypes.data - data.ctypes.data, PAGE)
                segment.mapping.populate(first_page * PAGE, skipped + target.nbytes)
            sources[number].fill(target)

    def _commit_on_other_hosts(self) -> None:
        def commit() -> None:
            if self._host and self._versions is not None:
                self._versions.commit()

        with suppress(PeerLostError, WaitTimeoutError):  # rank 0 has committed; the next call fails
            self._ranks.together(commit)
