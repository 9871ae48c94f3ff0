"""The rank that first gave NaN or infinity to an operation, which then spread it to the rest."""

from collections.abc import Iterator

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import Timeline, describe, key_of
from hixl.base.phrases import count, name_ranks, plain, sentence


def find_non_finite(timeline: Timeline) -> Iterator[Finding]:
    firsts = {rank: dump.non_finite for rank, dump in timeline.dumps.items() if dump.non_finite}

    def place(rank: int) -> tuple[object, int]:
        first, groups = firsts[rank], timeline.dumps[rank].groups
        is_shared = first.group >= 0 and first.sequence >= 0
        return key_of(groups[first.group]) if is_shared else rank, first.sequence

    if not (places := {rank: place(rank) for rank in firsts}):
        return
    earliest: dict[object, int] = {}
    for group, sequence in places.values():
        earliest[group] = min(sequence, earliest.get(group, sequence))
    leaders = [rank for rank, (group, sequence) in places.items() if sequence == earliest[group]]
    origin = min(leaders, key=lambda r: firsts[r].time_ns + timeline.dumps[r].clock_offset_ns)
    origins = [rank for rank in leaders if places[rank] == places[origin]]
    later = firsts.keys() - set(origins)
    among = "of those that left a dump, " if len(timeline.dumps) < timeline.size else ""
    for rank in origins:
        first, dump = firsts[rank], timeline.dumps[rank]
        group = dump.groups[first.group].name if first.group >= 0 else None
        where = plain(first.operation)
        if first.sequence >= 0:
            where += f" number {first.sequence}"
        if group:
            where += f" of {describe(dump.groups[first.group])}"
        if first.step >= 0:
            where += f" in step {first.step}"
        evidence = [f"{first.count:,} of its {count(first.size, 'value')} were not finite"]
        if later:
            evidence.append(f"the inputs of {name_ranks(later)} held some only later")
        yield Finding(
            kind="non_finite",
            rank=rank,
            summary=sentence(
                f"{among}rank {rank} was the first to give NaN or infinity, to {where}"
            ),
            evidence=tuple(evidence),
            group=group,
            operation=first.operation,
            onset_s=(first.time_ns - dump.process.started_ns) * 1e-9,
            onset_step=first.step if first.step >= 0 else None,
            onset_sequence=first.sequence if first.sequence >= 0 else None,
        )
