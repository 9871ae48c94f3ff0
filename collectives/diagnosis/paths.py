"""Find ranks that use ZeroMQ within their own server, where other ranks use shared memory."""

from collections.abc import Iterator

import numpy as np

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import RankTrace, Timeline, describe_path
from hixl.base.phrases import name_ranks, seconds, sentence
from hixl.trace.records import PATHS, Kind

_ZMQ = PATHS.index("zmq")


def find_slow_paths(timeline: Timeline) -> list[Finding]:
    traces = timeline.traces.values()
    return [*(each for trace in traces for each in _in_groups(trace)), *_in_transfers(timeline)]


def _in_groups(trace: RankTrace) -> Iterator[Finding]:
    """A rank fell back if it shares memory with no peer and is not its server's first rank."""
    for group in trace.dump.groups:
        if len(group.sharers) == 1 and trace.rank in group.neighbours[1:]:
            local_peers = [peer for peer in group.neighbours if peer != trace.rank]
            waits = trace.dump.waits[np.isin(trace.dump.waits["peer"], local_peers)]
            lost_s = float(waits["transit_s"].sum(dtype=float))
            yield Finding(
                kind="slow_path",
                rank=trace.rank,
                src=local_peers[0],
                dst=trace.rank,
                summary=sentence(
                    f"rank {trace.rank} uses ZeroMQ instead of shared memory in group "
                    f"{group.name[:100]!r} to reach {name_ranks(local_peers)} on the same server. "
                    f"This has cost about {seconds(lost_s)} since the start"
                ),
                evidence=(
                    f"rank {trace.rank} could not map the group's shared memory; check whether it "
                    "runs in another container or as another user",
                ),
                group=group.name,
                lost_s=lost_s,
                onset_s=0.0,
            )


def _in_transfers(timeline: Timeline) -> Iterator[Finding]:
    servers = np.array([-1 - rank for rank in range(timeline.size + 1)])
    ids: dict[str, int] = {}
    for rank, dump in timeline.dumps.items():
        servers[rank] = ids.setdefault(dump.process.server_id, len(ids))
    local = {}
    for rank, trace in timeline.traces.items():
        peers = np.minimum(trace.operations["peer"], timeline.size)
        is_local = (servers[peers] == servers[rank]) & (peers != rank)
        local[rank] = np.flatnonzero(is_local & (trace.operations["kind"] >= Kind.READ))
    paths = {rank: timeline.traces[rank].operations["path"][at] for rank, at in local.items()}
    faster = {PATHS[path] for each in paths.values() for path in np.unique(each)} - {"zmq"}
    if not faster:
        return
    for rank, trace in timeline.traces.items():
        slow = local[rank][paths[rank] == _ZMQ]
        for peer in np.unique(trace.operations["peer"][slow]).tolist():
            at = slow[trace.operations["peer"][slow] == peer]
            reads = trace.operations["kind"][at[0]] == Kind.READ
            lost_s = float(trace.duration_s[at].sum())
            yield Finding(
                kind="slow_path",
                rank=rank,
                src=peer if reads else rank,
                dst=rank if reads else peer,
                summary=sentence(
                    f"rank {rank} {'reads from' if reads else 'writes to'} rank {peer} over "
                    f"ZeroMQ, although both are on the same server. These transfers have taken "
                    f"{seconds(lost_s)} in total"
                ),
                evidence=(
                    "other transfers within a server use a faster path: "
                    + " or ".join(map(describe_path, sorted(faster))),
                ),
                lost_s=lost_s,
                onset_s=float(trace.arrival_s[at[0]]),
            )
