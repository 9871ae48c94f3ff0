"""Read the Ascend profiler's `communication.json`. Only start and elapsed times are reliable."""

import re
from contextlib import suppress
from typing import Any

from collectives.diagnosis.sources.builder import DumpBuilder, timeline_of
from collectives.diagnosis.sources.files import File, IrrelevantFileError
from collectives.diagnosis.timeline import Timeline
from hixl.errors import UsageError
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind

SOURCE = "Ascend communication file"

_TIMES = "Communication Time Info"
_OPERATOR = re.compile(r"(?:hcom_)?([^@]{0,200}?)_++\d++_(\d{1,15})(?:_\d++)?@(.*)")
_METADATA_KEYS = {"parallel_group_info", "distributed_args", "ENV_VARIABLES", "rank_id"}


def recognises(document: Any) -> bool:
    if not isinstance(document, dict) or not document:
        return False
    first = next(iter(document.values()))
    is_steps = isinstance(first, dict) and bool({"collective", "p2p"} & first.keys())
    return is_steps or bool(_METADATA_KEYS & document.keys())


def read(file: File) -> Dump:
    operators = [
        (step, section, key, operator[_TIMES])
        for step, sections in file.document.items()
        if not _METADATA_KEYS & file.document.keys()
        for section in ("collective", "p2p")
        for key, operator in sections.get(section, {}).items()
        if _TIMES in operator and not key.startswith("Total")
    ]
    if not operators:
        raise IrrelevantFileError("this Ascend profiler file has no times; use communication.json")
    builder = DumpBuilder(*_rank_and_world_size(file))
    for step, section, key, times in operators:
        if file.is_cut_short and "Elapse Time(ms)" not in times:
            continue
        arrival_ns = round(1e3 * float(times["Start Timestamp(us)"]))
        name, sequence, group = (
            match.groups() if (match := _OPERATOR.fullmatch(key)) else (key, -1, "")
        )
        is_shared = section == "collective" or name.lower() == "batchsendrecv"
        builder.add(
            *(name, arrival_ns, arrival_ns + round(1e6 * float(times["Elapse Time(ms)"]))),
            kind=Kind.COLLECTIVE if section == "collective" else Kind.SEND,
            group=builder.group(group) if is_shared else -1,
            sequence=int(sequence),
            step=int(number[0]) if (number := re.search(r"\d{1,9}", step)) else -1,
        )
    return builder.finish(file.is_cut_short)


def join(dumps: list[Dump]) -> Timeline:
    return timeline_of(SOURCE, dumps, can_show_hangs=False)


def _rank_and_world_size(file: File) -> tuple[int, int]:
    """Look in the metadata files in the file's folder and its parent, and then at the path."""
    rank, size = None, 0
    for folder in file.path.absolute().parents[:2]:
        for path in file.find_in(folder, "profiler_metadata.json*"):
            with suppress(UsageError, KeyError, TypeError):
                job = File(path).document["distributed_args"]
                rank, size = job["rank"], job["world_size"]
        infos = file.find_in(folder, "profiler_info_*.json*")
        if len(infos) == 1 and (number := re.search(r"_(\d+)\.", infos[0].name)):
            rank = int(number[1])
        if rank is not None:
            return rank, size
    return file.rank_in_path(), size
