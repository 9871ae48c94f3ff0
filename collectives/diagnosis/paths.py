"""Ranks that reach their own server by ZeroMQ, where their like use memory."""

from collections.abc import Iterator

import numpy as np

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import Lane, Timeline
from hixl.base.phrases import name_ranks, seconds, sentence
from hixl.trace.records import PATHS, Kind

_ZMQ = PATHS.index("zmq")


def find_slow_paths(timeline: Timeline) -> list[Finding]:
    lanes = timeline.lanes.values()
    return [*(each for lane in lanes for each in _in_groups(lane)), *_in_transfers(timeline)]


def _in_groups(lane: Lane) -> Iterator[Finding]:
    """The one that fell back shares memory with nobody, and is not its server's first."""
    for group in lane.dump.groups:
        if len(group.sharers) == 1 and lane.rank in group.neighbours[1:]:
            apart = [peer for peer in group.neighbours if peer != lane.rank]
            waits = lane.dump.waits[np.isin(lane.dump.waits["peer"], apart)]
            lost_s = float(waits["transit_s"].sum(dtype=float))
            yield Finding(
                kind="slow_path",
                rank=lane.rank,
                src=apart[0],
                dst=lane.rank,
                summary=sentence(
                    f"rank {lane.rank} has reached {name_ranks(apart)} of its own server by ZeroMQ "
                    f"since the start, which has cost about {seconds(lost_s)}"
                ),
                evidence=(
                    f"it could not map the shared memory of group {group.name!r}: is it in another "
                    "container, or run by another user?",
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
    near = {}
    for rank, lane in timeline.lanes.items():
        peers = np.minimum(lane.operations["peer"], timeline.size)
        is_near = (servers[peers] == servers[rank]) & (peers != rank)
        near[rank] = np.flatnonzero(is_near & (lane.operations["kind"] >= Kind.READ))
    paths = {rank: timeline.lanes[rank].operations["path"][at] for rank, at in near.items()}
    faster = {PATHS[path] for each in paths.values() for path in np.unique(each)} - {"zmq"}
    if not faster:
        return
    for rank, lane in timeline.lanes.items():
        slow = near[rank][paths[rank] == _ZMQ]
        for peer in np.unique(lane.operations["peer"][slow]).tolist():
            at = slow[lane.operations["peer"][slow] == peer]
            reads = lane.operations["kind"][at[0]] == Kind.READ
            lost_s = float(lane.duration_s[at].sum())
            yield Finding(
                kind="slow_path",
                rank=rank,
                src=peer if reads else rank,
                dst=rank if reads else peer,
                summary=sentence(
                    f"rank {rank} reaches the memory of rank {peer}, on its own server, by ZeroMQ, "
                    f"which has taken {seconds(lost_s)}"
                ),
                evidence=(f"other transfers within a server go by {' or '.join(sorted(faster))}",),
                lost_s=lost_s,
                onset_s=float(lane.arrival_s[at[0]]),
            )
