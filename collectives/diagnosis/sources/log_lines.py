"""Pick the lines about timeouts out of a job's log. `job_logs.py` joins the ranks' lines.

The lines come from PyTorch's watchdog for NCCL or HCCL, and from HCCL itself: error EI0002 on the
console, and "Task run failed" in CANN's own log.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from collectives.diagnosis.progress import DEFAULT_GROUP
from hixl.errors import UsageError
from hixl.trace.records import MAX_RANKS, Frame

TIMEOUT_MARKS = (
    *("Watchdog caught collective operation timeout", "Last enqueued NCCL work"),
    *("Task run failed", "EI0002"),
)

_MAX_LINE, _MAX_FRAMES = 10_000, 200
_MAY_MATTER = re.compile(r"[rR]ank|HCCL|EI0002|Heartbeat Lost|Exception Location|#\d")
_PREFIX = re.compile(r"\[rank(\d{1,9})\]:")
_OTHER_RANK = re.compile(r"rank {1,9}: (\d{1,9}) \(local_rank")  # in torchrun's summary
_EXCEPTION = re.compile(r"\]: ?((?:\w++\.)*+\w{0,80}(?:Error|Exception)(?::.*)?$)")
_CONSEQUENCE = re.compile(
    r"[NH]CCL|Dist[A-Z]|Signal|Connection|[Tt]imed? ?out|ERR0[02]\d00|50704[68]|Broken ?[Pp]ipe"
)

_TORCH_TIME = re.compile(r"\[[EWIF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)\.")
_WATCHDOG = re.compile(
    r"\[Rank (\d{1,9})\] Watchdog caught collective operation timeout: Work\w{4}\("
    r"(?:SeqNum=(\d{1,15}), )?OpType=(\w++)(?:, NumelIn=(\d{1,18}), NumelOut=(\d{1,18}))?"
    r"[^)]{0,200}\)[^)]{0,30}\) ran for (\d{1,12}) "
)
_REPEATED = re.compile(r"exception|Error|what\(\)")  # as the process ends
_GROUP = re.compile(
    r"\[PG (?:ID )?(\d{1,9})(?: PG GUID ([^\s(\]]++))? ?(?:\(([^)]{0,200})\))? ?Rank (\d{1,9})\]"
)
_FAILED_WORK = re.compile(r"(?:detected by watchdog at|Timeout at NCCL) work\D{1,20}(\d{1,15})")
_COUNTERS = re.compile(
    r"Last enqueued NCCL work: (-?\d{1,15}), last completed NCCL work: (-?\d{1,15})"
)
_FRAME = re.compile(r"#\d{1,3} (\S++) from (.{1,500}):(\d{1,9})\s*+$")

_PID = re.compile(r"HCCL\((\d{1,9}),|PID: ?(\d{1,9})")
_CANN_TIME = re.compile(r"\d{4}-(\d\d)-(\d\d)-(\d\d):(\d\d):(\d\d)\.")
_RANK_ID = re.compile(r"Device:\d++, RankID:(\d{1,9})\)")
_JOINED = re.compile(r"Entry-HcclCommInit\w*+:ranks\[(\d{1,9})\], rank\[(\d{1,9})\]")
_TAG = re.compile(r"tag\[(?:Hcom)?([A-Za-z]++)_?([^\]]{0,300})\]")
_COMMUNICATOR = re.compile(
    r"group:\[([^\]]{1,300})\].{0,200}?rankSize\[(\d{1,9})\], rankId\[(\d{1,9})\]"
)
_ARGUMENTS = re.compile(r"index\[(\d{1,15})\], count\[(\d{1,18})\].{0,300}?dataType\[(\w++)\]")
_HEARTBEAT = re.compile(
    r"(?:Location\[IP/ID\]:|serverId)\[([^\]/]{1,60})(?:/|\], deviceId\[)(\d{1,9})\]"
    r".{0,200}?((?:Heartbeat Lost|Stuck|Error cqe) Occurred)"
)
_SAME_COUNT = {"allreduce", "broadcast", "reduce", "allgatherbase", "reducescatterbase"}
_SAME_COUNT_IN_HCCL = {"AllReduce", "Broadcast", "Reduce", "AllGather", "ReduceScatter"}


@dataclass
class Timeout:
    """One rank's report of an operation that timed out. None means that the log does not say."""

    name: str
    rank: int | None
    rank_in_group: int | None = None
    pid: int | None = None
    group: str | None = None
    is_group_unique: bool = False  # no other group of the job has that name
    purpose: str = ""
    group_size: int = 0
    sequence: int | None = None
    detail: str = ""  # what must be the same on all ranks
    time_s: float | None = None
    waited_s: float = 0
    stack: list[Frame] = field(default_factory=list)


@dataclass
class Log:
    """What one file says.

    Attributes:
        counters: For each rank that was told to dump, the time, and the numbers of the default
            group's last enqueued and last completed operations.
        exceptions: The first of each rank that is not a consequence of another rank's failure.
        processes: By pid, the size of the process's largest communicator, and its rank in that.
        heartbeats: What HCCL's heartbeat says about other devices.
    """

    timeouts: list[Timeout] = field(default_factory=list)
    counters: dict[int, tuple[float | None, int, int]] = field(default_factory=dict)
    exceptions: dict[int, str] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)
    processes: dict[int, tuple[int, int]] = field(default_factory=dict)
    heartbeats: set[str] = field(default_factory=set)


def mentions_ranks(text: str) -> bool:
    return bool(_PREFIX.search(text) or _JOINED.search(text))


def parse(lines: Iterable[str]) -> Log:
    parser = _Parser()
    for line in lines:
        if _MAY_MATTER.search(line):
            # Ranks that share a file can write into each other's lines.
            for part in re.split(r"(?=\[rank\d{1,9}\]:)", line.replace("\xa0", " ")):
                parser.read(part[:_MAX_LINE])
    return parser.log


class _Parser:
    def __init__(self) -> None:
        self.log = Log()
        self._latest: dict[object, Timeout] = {}  # by ranks and sequence number, or by pid
        self._messages: set[str] = set()
        self._stack: list[Frame] | None = None  # that the next lines belong to

    def read(self, line: str) -> None:
        rank = _rank(match[1]) if (match := _PREFIX.match(line)) else None
        if rank is not None:
            self.log.ranks.add(rank)
            if (match := _EXCEPTION.search(line, 0, 2000)) and not _CONSEQUENCE.search(match[1]):
                self.log.exceptions.setdefault(rank, match[1].strip())
        elif match := _OTHER_RANK.search(line):
            self.log.ranks.add(_rank(match[1]))
        if match := _WATCHDOG.search(line):
            self._read_watchdog(line, rank, match)
        elif match := _GROUP.search(line):
            self._read_group(line, rank, match)
        elif "Stack trace of the failed collective:" in line:
            self._stack = timeout.stack if (timeout := self._latest.get(("rank", rank))) else None
        elif self._stack is not None and (match := _FRAME.search(line)):
            if f"#{len(self._stack)} " in match[0] and len(self._stack) < _MAX_FRAMES:
                self._stack.append(Frame(match[1], match[2], int(match[3])))
        elif match := _HEARTBEAT.search(line):
            self.log.heartbeats.add(f"{match[3]!r} on device {match[2]} of host {match[1]}")
        else:
            self._read_hccl(line, rank)

    def _read_watchdog(self, line: str, rank: int | None, match: re.Match[str]) -> None:
        own, sequence, name, num_in, num_out, waited_ms = match.groups()
        key = rank, _rank(own), sequence and int(sequence)
        if match[0] in self._messages and _REPEATED.search(line, 0, match.start()):
            return
        self._messages.add(match[0])
        timeout = Timeout(name, rank, key[1], sequence=int(sequence) if sequence else None)
        timeout.time_s, timeout.waited_s = _time_s(_TORCH_TIME, line), int(waited_ms) / 1000
        if num_in is not None:
            kind, counts = name.replace("_", "").lower(), sorted(map(int, (num_in, num_out)))
            timeout.detail = f"{num_in} elements" if kind in _SAME_COUNT else ""
            if kind.startswith(("allgather", "reducescatter")) and counts[0]:
                size, rest = divmod(counts[1], counts[0])
                timeout.group_size = size if not rest and key[1] < size <= MAX_RANKS else 0
        self._latest[key] = self._latest["rank", rank] = timeout
        self.log.timeouts.append(timeout)

    def _read_group(self, line: str, rank: int | None, match: re.Match[str]) -> None:
        number, name, purpose, own = match.groups()
        is_default = purpose == "default_pg" or (name or number) == DEFAULT_GROUP
        if work := _FAILED_WORK.search(line):
            if timeout := self._latest.get((rank, _rank(own), int(work[1]))):
                timeout.group = DEFAULT_GROUP if is_default else name or number
                timeout.is_group_unique = is_default or name is not None
                timeout.purpose = "" if is_default or purpose == "undefined" else purpose or ""
        elif is_default and (work := _COUNTERS.search(line)):
            self.log.counters[_rank(own)] = _time_s(_TORCH_TIME, line), int(work[1]), int(work[2])

    def _read_hccl(self, line: str, rank: int | None) -> None:
        pid = int(match[1] or match[2]) if (match := _PID.search(line)) else None
        if pid is not None and (match := _RANK_ID.search(line)):
            self.log.processes[pid] = MAX_RANKS + 1, _rank(match[1])
            self.log.ranks.add(_rank(match[1]))
        elif pid is not None and (match := _JOINED.search(line)):
            joined = _rank(match[1]), _rank(match[2])
            if joined[0] > self.log.processes.get(pid, (0, 0))[0]:
                self.log.processes[pid] = joined
        if "Task run failed" not in line and "EI0002" not in line:
            return
        if match := _TAG.search(line):
            timeout = Timeout(match[1], rank, None, pid, match[2] or None, is_group_unique=True)
            timeout.time_s = _time_s(_CANN_TIME, line)
            self._latest["pid", pid] = timeout
            self.log.timeouts.append(timeout)
        if (latest := self._latest.get(("pid", pid))) is None:
            return
        if match := _COMMUNICATOR.search(line):
            latest.group, latest.rank_in_group = match[1], _rank(match[3])
            latest.group_size = _rank(match[2])
        if match := _ARGUMENTS.search(line):
            latest.sequence = int(match[1])
            latest.detail = f"{match[2]} x {match[3]}" * (latest.name in _SAME_COUNT_IN_HCCL)
            entered_s = _time_s(_CANN_TIME, line.partition("timeStamp")[2])
            if entered_s is not None and latest.time_s is not None:
                latest.waited_s = max(0, latest.time_s - entered_s)


def _rank(digits: str) -> int:
    if int(digits) >= MAX_RANKS:
        raise UsageError(f"the log names rank {digits}, and a job has at most {MAX_RANKS:,} ranks")
    return int(digits)


def _time_s(pattern: re.Pattern[str], line: str) -> float | None:
    """Return the seconds since the start of the year, which PyTorch does not print."""
    with suppress(ValueError):
        if match := pattern.search(line):
            month, day, hour, minute, second = map(int, match.groups())
            time = datetime(2000, month, day, hour, minute, second)
            return (time - datetime(2000, 1, 1)).total_seconds()
    return None
