"""Reading files of every kind that can be diagnosed. A file is known by its content alone."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from collectives.diagnosis.matrices import Rounds
from collectives.diagnosis.sources import ascend, flight_recorder, matrices, own, profiler
from collectives.diagnosis.sources.files import (
    File,
    Irrelevant,
    find_in,
    list_files,
    telling_numbers,
)
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import count, plain
from hixl.errors import UsageError
from hixl.trace.dumps import MAGIC, decode

_MAX_NOTED_FILES = 5
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)

_Join = Callable[[list[Any]], Timeline]


def load(paths: Sequence[Path]) -> tuple[list[Timeline | Rounds], list[str]]:
    """Also gives notes. Within a folder, a file that cannot be read is one, unless all are."""
    if not paths:
        raise UsageError("name a file or a folder of dumps")
    inputs: list[Timeline | Rounds] = []
    parts: dict[_Join, list[Any]] = defaultdict(list)
    refusals, companions = [], []
    files = dict(list_files(paths))
    numbers, find_once = telling_numbers(files), cache(find_in)
    for path, is_named in files.items():
        try:
            join, part = _read(File(path, numbers.get(path), find_once))
        except Irrelevant as error:
            companions.append(f"{path}: {error}")
        except UsageError as error:
            if is_named:
                raise UsageError(plain(f"{path}: {error}", 2000)) from None
            refusals.append(f"{path}: {error}")
        else:
            (inputs if join is None else parts[join]).append(part)
    if not inputs and not parts:
        folders = ", ".join(map(str, paths))
        raise UsageError(plain([*refusals, *companions, f"{folders}: there is no file"][0], 2000))
    notes = [plain(f"skipped {why}", 2000) for why in refusals[:_MAX_NOTED_FILES]]
    if (more := len(refusals) - len(notes)) > 0:
        notes.append(f"skipped {count(more, 'more file')}")
    return [*(join(each) for join, each in parts.items()), *inputs], notes


def _read(file: File) -> tuple[_Join | None, Any]:
    """What the file holds, and the function that joins it to the other ranks' files."""
    if file.data.startswith(MAGIC):
        return own.timeline_of, decode(file.data)
    if not file.is_structured:
        return None, matrices.read_table(file)
    for reader in (flight_recorder, profiler, ascend):
        if reader.recognises(file.document):
            try:
                return reader.join, reader.read(file)
            except UsageError:
                raise
            except _MALFORMED as error:
                raise UsageError(f"it is a damaged {reader.SOURCE}: {_damage(error)}") from None
    return None, matrices.read_document(file)


def _damage(error: Exception) -> str:
    match error:
        case KeyError():
            return f"the field {error} is missing"
        case IndexError():
            return "a list is too short"
        case OverflowError():
            return "a number is out of range"
    return f"a field holds the wrong kind of value ({error})"
