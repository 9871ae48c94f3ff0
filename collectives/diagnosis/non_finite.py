"""Find the first rank whose input held NaN or infinity. Collectives spread it to the others."""

from collections.abc import Iterator

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import Timeline, describe_group, group_key
from hixl.base.phrases import name_ranks, plain, sentence


def find_non_finite(timeline: Timeline) -> Iterator[Finding]:
    firsts = {rank: dump.non_finite for rank, dump in timeline.dumps.items() if dump.non_finite}

    def position(rank: int) -> tuple[object, int]:
        first, groups = firsts[rank], timeline.dumps[rank].groups
        is_shared = first.group >= 0 and first.sequence >= 0
        return group_key(groups[first.group]) if is_shared else rank, first.sequence

    if not (positions := {rank: position(rank) for rank in firsts}):
        return
    earliest: dict[object, int] = {}
    for group, sequence in positions.values():
        earliest[group] = min(sequence, earliest.get(group, sequence))
    earliest_ranks = [
        rank for rank, (group, sequence) in positions.items() if sequence == earliest[group]
    ]
    origin = min(
        earliest_ranks, key=lambda r: firsts[r].time_ns + timeline.dumps[r].clock_offset_ns
    )
    origins = [rank for rank in earliest_ranks if positions[rank] == positions[origin]]
    later = firsts.keys() - set(origins)
    among = "among the ranks that have a dump, " if len(timeline.dumps) < timeline.size else ""
    for rank in origins:
        first, dump = firsts[rank], timeline.dumps[rank]
        group = dump.groups[first.group].name if first.group >= 0 else None
        where = plain(first.operation)
        if first.sequence >= 0:
            where += f" number {first.sequence}"
        if group:
            where += f" of {describe_group(dump.groups[first.group])}"
        if first.step >= 0:
            where += f" in step {first.step}"
        evidence = [
            f"NaN or infinite values in the input of rank {rank}: {first.count:,} of {first.size:,}"
        ]
        if later:
            evidence.append(
                f"the inputs of {name_ranks(later)} held such values only in later operations"
            )
        yield Finding(
            kind="non_finite",
            rank=rank,
            summary=sentence(
                f"{among}rank {rank} was the first whose input held NaN or infinity, in {where}"
            ),
            evidence=tuple(evidence),
            group=group,
            operation=first.operation,
            onset_s=(first.time_ns - dump.process.started_ns) * 1e-9,
            onset_step=first.step if first.step >= 0 else None,
            onset_sequence=first.sequence if first.sequence >= 0 else None,
        )
