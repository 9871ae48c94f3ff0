"""Read the Ascend profiler's `communication.json` or SQLite files. Only times are reliable."""

import re
from contextlib import suppress
from typing import Any

from collectives.diagnosis.sources.ascend_database import Operator, Table, read_table, step_number
from collectives.diagnosis.sources.builder import DumpBuilder, kind_of, timeline_of
from collectives.diagnosis.sources.files import File, IrrelevantFileError
from collectives.diagnosis.timeline import Timeline
from hixl.errors import UsageError
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind

SOURCE = "Ascend communication file"

_TIMES = "Communication Time Info"
_OPERATOR = re.compile(r"(?:hcom_)?([^@]{0,200}?)_++\d++_(\d{1,15})(?:_\d++)?@(.*)")
_METADATA_KEYS = {"parallel_group_info", "distributed_args", "ENV_VARIABLES", "rank_id"}
_FORMS = ("JSON", "CommAnalyzerTime", "COMMUNICATION_OP")

_Part = tuple[str, Dump]  # the form, and its content


def recognises(document: Any) -> bool:
    if not isinstance(document, dict) or not document:
        return False
    first = next(iter(document.values()))
    is_steps = isinstance(first, dict) and bool({"collective", "p2p"} & first.keys())
    return is_steps or bool(_METADATA_KEYS & document.keys())


def read(file: File) -> _Part:
    operators = []
    for step, sections in () if _METADATA_KEYS & file.document.keys() else file.document.items():
        for key, operator in (sections.get("collective", {}) | sections.get("p2p", {})).items():
            times = operator.get(_TIMES)
            if times is None or key.startswith("Total"):
                continue
            if "Elapse Time(ms)" in times or not file.is_cut_short:
                start_ns = round(1e3 * float(times["Start Timestamp(us)"]))
                end_ns = start_ns + round(1e6 * float(times["Elapse Time(ms)"]))
                operators.append(Operator(key, start_ns, end_ns, step_number(step)))
    return _convert(file, Table("JSON", operators, None))


def read_database(file: File) -> _Part:
    return _convert(file, read_table(file.data))


def join(parts: list[_Part]) -> Timeline:
    """One run is often stored in several forms. Use the form that has most ranks."""
    ranks = {x: {dump.process.rank for form, dump in parts if form == x} for x in _FORMS}
    best = max(_FORMS, key=lambda form: len(ranks[form]))
    dumps = [dump for form, dump in parts if form == best]
    if best != "JSON":  # the framework's file repeats the table in CANN's file
        dumps = [*{(x.process.rank, *x.operations["arrival"][:1]): x for x in dumps}.values()]
    return timeline_of(SOURCE, dumps, can_show_hangs=False)


def _convert(file: File, table: Table) -> _Part:
    if not table.operators:
        raise IrrelevantFileError("this Ascend profiler file has no times; use communication.json")
    builder = DumpBuilder(*_rank_and_world_size(file, table.rank))
    for key, start_ns, end_ns, step in table.operators:
        name, sequence, group = (
            match.groups() if (match := _OPERATOR.fullmatch(key)) else (key, -1, "")
        )
        is_collective = kind_of(name.partition("@")[0]) is Kind.COLLECTIVE
        is_shared = is_collective or name.lower() == "batchsendrecv"
        builder.add(
            *(name, start_ns, end_ns),
            kind=Kind.COLLECTIVE if is_collective else Kind.SEND,
            group=builder.group(group) if is_shared else -1,
            sequence=int(sequence),
            step=step,
        )
    return table.name, builder.finish(file.is_cut_short)


def _rank_and_world_size(file: File, known: int | None) -> tuple[int, int]:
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
            break
    rank = rank if known is None else known
    return file.rank_in_path() if rank is None else rank, size
