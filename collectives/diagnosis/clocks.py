"""Put the records of all ranks on one clock, for pictures. The analysis never needs that."""

from collections import defaultdict

import numpy as np

from collectives.diagnosis.timeline import Participant, SyncGroup, Timeline

_MIN_OPERATIONS = 3
_MIN_SKEW_NS = 1e6


def clock_offsets_ns(timeline: Timeline) -> dict[int, int]:
    """Return what to add to each rank's times, so that they count from the job's first record.

    A dump's own offset is used first. The ranks of a collective leave it at about the same time, so
    if one seems always to leave much earlier or later than its peer, its clock is corrected too.
    """
    offsets = {rank: dump.clock_offset_ns for rank, dump in timeline.dumps.items()}
    groups: dict[int, list[tuple[SyncGroup, Participant]]] = defaultdict(list)
    for group in timeline.sync_groups if timeline.has_end_times else ():
        for member in () if group.is_point_to_point else group.participants:
            groups[member.trace.rank].append((group, member))

    aligned, visited = set[int](), set[int]()
    for first in groups:
        pending = [] if first in aligned else [first]
        aligned.add(first)
        while pending:
            for group, reference in groups[rank := pending.pop()]:
                if id(group) in visited:
                    continue
                visited.add(id(group))
                for member in group.participants:
                    if (peer := member.trace.rank) not in aligned:
                        offsets[peer] += _skew_ns(reference, member, offsets[rank] - offsets[peer])
                        aligned.add(peer)
                        pending.append(peer)

    starts_ns = [
        int(dump.operations["arrival"].min()) + offsets[rank]
        for rank, dump in timeline.dumps.items()
        if len(dump.operations)
    ]
    zero_ns, limit_ns = min(starts_ns, default=0), (1 << 63) - 1
    return {rank: max(-limit_ns, min(each - zero_ns, limit_ns)) for rank, each in offsets.items()}


def _skew_ns(reference: Participant, member: Participant, known_ns: int) -> int:
    ours, theirs = (each.trace.operations[each.indices] for each in (reference, member))
    _, at_ours, at_theirs = np.intersect1d(
        ours["sequence"], theirs["sequence"], return_indices=True
    )
    if len(at_ours) < _MIN_OPERATIONS:
        return 0
    gaps_ns = ours["end"][at_ours] - theirs["end"][at_theirs] + float(known_ns)
    low_ns, skew_ns, high_ns = np.quantile(gaps_ns, [0.25, 0.5, 0.75])
    # A root that leaves each broadcast early is not ahead by more than the others' time in it.
    longest_ns = max(np.median(each["end"] - each["arrival"]) for each in (ours, theirs))
    is_clock = abs(skew_ns) > max(_MIN_SKEW_NS, 3 * (high_ns - low_ns), longest_ns)
    return int(skew_ns) if is_clock else 0
