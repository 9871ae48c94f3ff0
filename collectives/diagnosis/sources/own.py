"""hixl's own dumps."""

from collectives.diagnosis.timeline import Timeline
from hixl.trace.dumps import Dump


def timeline_of(dumps: list[Dump]) -> Timeline:
    """Of the latest job. Of a rank's several processes, the one that joined it stands for all."""
    latest = max(dumps, key=lambda dump: (dump.process.rank >= 0, dump.process.started_ns)).process
    ours = [dump for dump in dumps if dump.process[1:4] == latest[1:4]]  # size, name, attempt
    notes = []
    if len(ours) < len(dumps):
        notes.append(
            f"{len(dumps) - len(ours)} of the dumps are of an earlier job or attempt, and were "
            "left out; name those files to diagnose it"
        )
    if latest.rank < 0:  # processes that no launcher has numbered
        for rank, dump in enumerate(sorted(ours, key=_start)):
            dump.process = dump.process._replace(rank=rank)
    starts = {d.process.host: d.process.started_ns for d in sorted(ours, key=_start, reverse=True)}
    for dump in ours:  # so that times count from the job's start, by each host's own clock
        dump.process = dump.process._replace(started_ns=starts[dump.process.host])
    ours.sort(key=lambda dump: (bool(dump.groups), len(dump.operations) + dump.num_dropped))
    by_rank = {dump.process.rank: dump for dump in ours if dump.process.rank >= 0}
    chosen = {dump.process.pid for dump in by_rank.values()}
    helpers = [dump for dump in ours if dump.process.pid not in chosen]
    return Timeline("hixl dumps", by_rank, helpers=helpers, notes=notes)


def _start(dump: Dump) -> int:
    return dump.process.started_ns
