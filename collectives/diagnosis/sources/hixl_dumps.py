"""Join hixl's own dumps into a timeline."""

from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import count
from hixl.trace.dumps import Dump


def timeline_of(dumps: list[Dump]) -> Timeline:
    """Use only the dumps of the latest job and attempt.

    If a rank has several processes, the process that joined the job represents the rank.
    """
    latest = max(dumps, key=lambda dump: (dump.process.rank >= 0, dump.process.started_ns)).process
    ours = [dump for dump in dumps if dump.process[1:4] == latest[1:4]]  # size, name, attempt
    notes = []
    if len(ours) < len(dumps):
        notes.append(
            f"ignored {count(len(dumps) - len(ours), 'dump')} from an earlier job or attempt; "
            "to diagnose that run, pass only its files"
        )
    if latest.rank < 0:  # started without a launcher, so number the processes by start time
        for rank, dump in enumerate(sorted(ours, key=_start)):
            dump.process = dump.process._replace(rank=rank)
    starts = {d.process.host: d.process.started_ns for d in sorted(ours, key=_start, reverse=True)}
    for dump in ours:  # count times from the job's start, on each host's own clock
        dump.process = dump.process._replace(started_ns=starts[dump.process.host])
    ours.sort(key=lambda dump: (bool(dump.groups), len(dump.operations) + dump.num_dropped))
    by_rank = {dump.process.rank: dump for dump in ours if dump.process.rank >= 0}
    chosen = {dump.process.pid for dump in by_rank.values()}
    other_processes = [dump for dump in ours if dump.process.pid not in chosen]
    return Timeline("hixl dumps", by_rank, other_processes=other_processes, notes=notes)


def _start(dump: Dump) -> int:
    return dump.process.started_ns
