"""Decides which ranks this launcher starts, on which cores, and with which environment."""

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
    """The ranks of a job, and this launcher's share of them.

    Attributes:
        launchers: The ids of all launchers at the coordinator: -1, -2 and so on. Ranks have the
            ids from 0 up.
        party: This launcher's id.
        local: The ranks that this launcher starts.
    """

    def __init__(self, job: Job, only_rank: int | None = None) -> None:
        """With `only_rank`, each rank has its own launcher, as on Ray."""
        self._table_fd: int | None = None
        if job.rank_table is None:
            counts = [job.nprocs] if isinstance(job.nprocs, SupportsIndex) else job.nprocs or [1]
            if min(counts := [as_integer("nprocs", count) for count in counts]) < 1:
                raise UsageError(f"nprocs must be at least 1, not {job.nprocs}")
            text = ranktable.generate(counts)
            self.table: RankTable = ranktable.parse(text)
        else:
            self.table = ranktable.load(job.rank_table)
            if not os.path.isfile(job.rank_table):
                raise UsageError(f"{job.rank_table} must be a regular file: each rank reads it")
            if job.nprocs not in (None, len(self.table.ranks)):
                size = len(self.table.ranks)
                raise UsageError(f"nprocs is {job.nprocs}, but the rank table has {size} ranks")
        self.servers = self.table.servers
        self.size = len(self.table.ranks)

        if only_rank is None and (job.rendezvous is None) != (job.server_id is None):
            raise UsageError("a job on several hosts needs both --rendezvous and --server-id")
        self.launchers: tuple[int, ...]
        self._server_ids = list(self.servers)  # one for each launcher
        if only_rank is not None:
            self.launchers, self.party = tuple(range(-1, -1 - self.size, -1)), -1 - only_rank
            self.local = [self.table.ranks[only_rank]]
            self._server_ids = [each.server_id for each in self.table.ranks]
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
            # Keep the generated table in memory, so that no file can be left behind.
            self._table_fd = os.memfd_create("hixl-rank-table.json")
            os.write(self._table_fd, text.encode())
            self._table_file = f"/proc/{os.getpid()}/fd/{self._table_fd}"
        else:
            self._table_file = os.path.abspath(job.rank_table)

    def close(self) -> None:
        if self._table_fd is not None:
            os.close(self._table_fd)

    @property
    def is_first(self) -> bool:
        """Whether this launcher starts rank 0, and therefore runs the coordinator."""
        return self.party == -1

    def server_of(self, launcher: int) -> str:
        return self._server_ids[-1 - launcher]

    def fingerprint(self) -> str:
        ranks = [(each.server_id, each.device_id) for each in self.table.ranks]
        return hashlib.sha256(repr(ranks).encode()).hexdigest()[:12]

    def cores(self, placement: Placement) -> list[int] | None:
        """The rank's equal share of this process's cores, or None with fewer cores than ranks."""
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
