"""Which ranks this launcher starts, on which cores, and with what in their environment."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import SupportsIndex

from collectives import ranktable
from collectives.api.arguments import as_integer
from collectives.ranktable import Placement, RankTable
from hixl.base import host
from hixl.base.settings import THREAD_VARIABLES, Settings
from hixl.errors import UsageError
from hixl.transport.addresses import Address
from launcher.job import Job

MAX_LOCAL_RANKS = 1024


def count_ranks(job: Job) -> int:
    with closing(Layout(job)) as layout:
        return layout.size


class Layout:
    def __init__(self, job: Job, only_rank: int | None = None) -> None:
        """With `only_rank`, every rank has a launcher of its own."""
        self._generated: int | None = None
        if job.rank_table is None:
            counts = [job.nprocs] if isinstance(job.nprocs, SupportsIndex) else job.nprocs or [1]
            if min(counts := [as_integer("nprocs", count) for count in counts]) < 1:
                raise UsageError(f"nprocs must be at least 1, not {job.nprocs}")
            text = ranktable.generate(counts)
            self.table: RankTable = ranktable.parse(text)
        else:
            self.table = ranktable.load(job.rank_table)
            if not os.path.isfile(job.rank_table):
                raise UsageError(f"{job.rank_table} must be a regular file, for the ranks to read")
            if job.nprocs not in (None, len(self.table.ranks)):
                size = len(self.table.ranks)
                raise UsageError(f"{job.nprocs} ranks were asked for, but the table has {size}")
        self.servers = self.table.servers
        self.size = len(self.table.ranks)

        if only_rank is None and (job.rendezvous is None) != (job.server_id is None):
            raise UsageError("a job on several hosts needs both --rendezvous and --server-id")
        self.launchers: tuple[int, ...]
        self._names = list(self.servers)  # by launcher
        if only_rank is not None:
            self.launchers, self.party = tuple(range(-1, -1 - self.size, -1)), -1 - only_rank
            self.local = [self.table.ranks[only_rank]]
            self._names = [each.server_id for each in self.table.ranks]
        elif job.server_id is None:
            self.launchers, self.party = (-1,), -1
            self.local = list(self.table.ranks)
        elif job.server_id in self.servers:
            self.launchers = tuple(range(-1, -1 - len(self.servers), -1))
            self.party = -1 - list(self.servers).index(job.server_id)
            self.local = self.servers[job.server_id]
        else:
            known = ", ".join(map(repr, self.servers))
            raise UsageError(f"the table has no server {job.server_id!r}; it has {known}")
        if len(self.local) > MAX_LOCAL_RANKS:
            raise UsageError(
                f"one host runs at most {MAX_LOCAL_RANKS} ranks, not {len(self.local)}"
            )

        if job.rank_table is None:
            # In memory, so that no file can be left behind.
            self._generated = os.memfd_create("hixl-rank-table.json")
            os.write(self._generated, text.encode())
            self._table_file = f"/proc/{os.getpid()}/fd/{self._generated}"
        else:
            self._table_file = os.path.abspath(job.rank_table)

    def close(self) -> None:
        if self._generated is not None:
            os.close(self._generated)

    @property
    def is_first(self) -> bool:
        """The launcher of rank 0's server holds the coordinator."""
        return self.party == -1

    def server_of(self, launcher: int) -> str:
        return self._names[-1 - launcher]

    def fingerprint(self) -> str:
        ranks = [(each.server_id, each.device_id) for each in self.table.ranks]
        return hashlib.sha256(repr(ranks).encode()).hexdigest()[:12]

    def cores(self, placement: Placement) -> list[int] | None:
        """An equal share of this process's cores, if there is at least one for each rank."""
        cores = sorted(os.sched_getaffinity(0))
        share, index = len(cores) // len(self.local), self.local.index(placement)
        return cores[index * share : (index + 1) * share] or None

    def environment(
        self, placement: Placement, base: Mapping[str, str], settings: Settings, master: Address
    ) -> dict[str, str]:
        server = self.servers[placement.server_id]
        threads = base.get("OMP_NUM_THREADS") or str(max(1, host.num_cores() // len(self.local)))
        own = replace(
            settings,
            launcher="hixl",
            rank=placement.rank,
            world_size=self.size,
            server_id=placement.server_id,
            device_id=placement.device_id,
        )
        return {
            **dict.fromkeys(THREAD_VARIABLES, threads),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            **base,
            **own.to_environment(),
            "LOCAL_RANK": str(server.index(placement)),
            "LOCAL_WORLD_SIZE": str(len(server)),
            "MASTER_ADDR": master.ip,
            "MASTER_PORT": str(master.port),
            "RANK_ID": str(placement.rank),
            "RANK_TABLE_FILE": self._table_file,
        }
