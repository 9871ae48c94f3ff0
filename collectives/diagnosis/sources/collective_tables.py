"""Compare the ranks' records of each collective, for inputs that hixl did not check itself."""

from collections import defaultdict

import numpy as np

from collectives.diagnosis.progress import UNNAMED
from collectives.diagnosis.timeline import Timeline, indices_by_key
from hixl.base.arrays import Array
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind, Status


def by_group(timeline: Timeline) -> list[tuple[list[tuple[Dump, Array, Array]], Array]]:
    """Return the participants and the arrival times of each group's collectives.

    The arrival times have a row for each participant and a column for each sequence number, with 0
    for a missing record. A participant is a dump, the indices of its records, and their columns.
    """
    found: dict[str, list[tuple[Dump, Array]]] = defaultdict(list)
    for dump in timeline.dumps.values():
        shared = np.flatnonzero(dump.operations["kind"] == Kind.COLLECTIVE)
        for part in indices_by_key(dump.operations["group"][shared]):
            name = dump.groups[dump.operations["group"][shared[part[0]]]].name
            found[name].append((dump, shared[part]))
    groups = []
    for members in found.values():
        sequences = [dump.operations["sequence"][at] for dump, at in members]
        distinct = np.unique(np.concatenate(sequences))
        participants = [
            (*member, np.searchsorted(distinct, own))
            for member, own in zip(members, sequences, strict=True)
        ]
        arrivals = np.zeros((len(members), len(distinct)), np.int64)
        for row, (dump, at, columns) in zip(arrivals, participants, strict=True):
            row[columns] = dump.operations["arrival"][at]
        groups.append((participants, arrivals))
    return groups


def mark_mismatches(timeline: Timeline) -> None:
    """Mark only the first mismatch in each group, because it causes the later ones."""
    for participants, arrivals in by_group(timeline):
        numbers: dict[str, int] = {}
        calls = np.zeros(arrivals.shape, np.int64)
        for row, (dump, at, columns) in zip(calls, participants, strict=True):
            number = np.array([numbers.setdefault(name, len(numbers) + 1) for name in dump.names])
            row[columns] = (number[dump.operations["name"][at]] << 32) + number[
                dump.operations["detail"][at]
            ]
            if UNNAMED in dump.names:
                row[columns[dump.operations["name"][at] == dump.names.index(UNNAMED)]] = 0
        for column in np.flatnonzero(((calls != calls.max(axis=0)) & (calls > 0)).any(axis=0))[:1]:
            for dump, at, columns in participants:
                dump.operations["status"][at[columns == column]] = Status.MISMATCH
