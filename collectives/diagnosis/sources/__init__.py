"""Read every supported kind of input. A file's kind is detected from its content, not its name."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from collectives.diagnosis.matrices import WaitMatrices
from collectives.diagnosis.sources import (
    ascend,
    ascend_database,
    flight_recorder,
    hixl_dumps,
    job_logs,
    matrices,
    nccl_inspector,
    operation_tables,
    profiler,
)
from collectives.diagnosis.sources.files import (
    File,
    IrrelevantFileError,
    distinguishing_numbers,
    find_in,
    list_files,
)
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import count, plain
from hixl.base.shortage import find_shortage
from hixl.errors import UsageError
from hixl.trace.dumps import MAGIC, decode

_MAX_NOTED_FILES = 5
_BINARY = (MAGIC, operation_tables.MAGIC, ascend_database.MAGIC)
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)

_Join = Callable[[list[Any]], Timeline | str]  # the text says why logs show nothing


def load(paths: Sequence[Path]) -> tuple[list[Timeline | WaitMatrices], list[str]]:
    """Read files and folders. Return the inputs, and notes about the files that were skipped.

    A bad file in a folder is skipped. It is an error if the caller named that file, or if no file
    can be read.
    """
    if not paths:
        raise UsageError("name a file or a folder of dumps")
    inputs: list[Timeline | WaitMatrices] = []
    parts: dict[_Join, list[Any]] = defaultdict(list)
    errors, irrelevant = [], []
    files = dict(list_files(paths))
    numbers, find_once = distinguishing_numbers(files), cache(find_in)
    for path, is_named in files.items():
        try:
            contents = _read_all(File(path, numbers.get(path), find_once, _check_start))
        except IrrelevantFileError as error:
            irrelevant.append(f"{path}: {error}")
        except UsageError as error:
            if is_named or find_shortage(error):
                raise UsageError(plain(f"{path}: {error}", 2000)) from None
            errors.append(f"{path}: {error}")
        else:
            for join, part in contents:
                (inputs if join is None else parts[join]).append(part)
    joined = {join: join(each) for join, each in parts.items()}
    if flight_recorder.join in joined and isinstance(joined.get(job_logs.join), Timeline):
        joined[job_logs.join] = "the Flight Recorder dumps show more"
    errors += [f"the logs: {each}" for each in joined.values() if isinstance(each, str)]
    inputs[:0] = [each for each in joined.values() if isinstance(each, Timeline)]
    if not inputs:
        folders = ", ".join(map(str, paths))
        raise UsageError(plain([*errors, *irrelevant, f"{folders}: there are no files"][0], 2000))
    notes = [plain(f"skipped {why}", 2000) for why in errors[:_MAX_NOTED_FILES]]
    if (more := len(errors) - len(notes)) > 0:
        notes.append(f"skipped {count(more, 'more file')}")
    return inputs, notes


def _read_all(file: File) -> list[tuple[_Join | None, Any]]:
    """A job's log can hold both timeouts and DeepXTrace's matrices."""
    if file.data.startswith(_BINARY) or not job_logs.recognises(file):
        try:
            return [_read(file)]
        except UsageError:
            if not job_logs.may_belong(file):
                raise
    contents: list[tuple[_Join | None, Any]] = [(job_logs.join, job_logs.read(file))]
    if "[Diagnose]" in file.text:
        with suppress(UsageError):
            contents.append((None, matrices.read_table(file)))
    return contents


def _check_start(file: File) -> None:
    if not file.data.startswith(_BINARY):
        matrices.check_start(file)


def _read(file: File) -> tuple[_Join | None, Any]:
    """Return the function that joins this file with the other ranks' files, and its content."""
    if file.data.startswith(MAGIC):
        return hixl_dumps.timeline_of, decode(file.data)
    if file.data.startswith(operation_tables.MAGIC):
        return None, operation_tables.read(file)
    if file.data.startswith(ascend_database.MAGIC):
        return ascend.join, _checked(ascend.SOURCE, ascend.read_database, file)
    if not file.is_structured:
        return None, matrices.read_table(file)
    if nccl_inspector.recognises(file):
        return nccl_inspector.join, _checked(nccl_inspector.SOURCE, nccl_inspector.read, file)
    profiler.mend(file)
    for reader in (flight_recorder, profiler, ascend):
        if reader.recognises(file.document):
            return reader.join, _checked(reader.SOURCE, reader.read, file)
    return None, matrices.read_document(file)


def _checked(source: str, read: Callable[[File], Any], file: File) -> Any:
    try:
        return read(file)
    except UsageError:
        raise
    except _MALFORMED as error:
        raise UsageError(f"damaged {source}: {_describe_damage(error)}") from None


def _describe_damage(error: Exception) -> str:
    match error:
        case KeyError():
            return f"the field {error} is missing"
        case IndexError():
            return "a list is too short"
        case OverflowError():
            return "a number is out of range"
    return f"a field holds the wrong kind of value ({error})"
