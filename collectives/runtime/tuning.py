"""The table that chooses how each operation runs at each size: its defaults, and its file.

`hixl tune` measures and stores a table for one *shape* of group, which is the number of ranks on
each server, such as "4" or "8+8". Rank 0 of a group reads the file and sends its table to the other
ranks, so all ranks use the same table.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from collectives.runtime.topology import Topology
from hixl import _native
from hixl._native import NUM_SIZE_CLASSES, Algorithm, Operation
from hixl.base.settings import Settings
from hixl.base.units import KiB, MiB
from hixl.errors import UsageError

FORMAT = 1
MAX_FILE_BYTES = 16 * MiB
OPERATIONS = tuple(Operation.__members__)
NEVER = 1 << 62

# Three sizes in bytes, from which device memory is lent (peers read it in place), ordinary memory
# is lent, and copies bypass the CPU cache. Lending an array that the program has just written is
# slower than copying it, unless the array is large. Where the best size depends on whether the
# cores share a cache, these are the sizes with the smaller loss in the worse case.
_THRESHOLDS = {
    **dict.fromkeys(("send", "broadcast", "scatter"), (16 * MiB, 16 * MiB, 32 * KiB)),
    **dict.fromkeys(("reduce", "gather"), (32 * MiB, NEVER, 64 * KiB)),
    **dict.fromkeys(("reduce_scatter", "all_gather", "all_to_all"), (32 * MiB, NEVER, NEVER)),
    "all_reduce": (NEVER, NEVER, NEVER),
}


class Choice(NamedTuple):
    """How an operation runs in one size class. See `native/collectives/table.hpp`."""

    algorithm: str
    lends_device: bool
    lends_ordinary: bool
    past_cache: bool


# For each operation, a choice for each size class. Class n holds sizes up to 2**n bytes.
Table: TypeAlias = dict[str, list[Choice]]


def default_table(topology: Topology) -> Table:
    """The thresholds were measured with `hixl tune`, on 2 to 8 ranks."""
    table = {}
    for operation in OPERATIONS:
        latency_up_to = _latency_up_to(operation, topology.size, len(topology.servers))
        table[operation] = [
            Choice(
                "latency" if 1 << n <= latency_up_to else "bandwidth",
                *(1 << n >= threshold for threshold in _THRESHOLDS[operation]),
            )
            for n in range(NUM_SIZE_CLASSES)
        ]
    return table


def _latency_up_to(operation: str, size: int, num_servers: int) -> int:
    """The largest size in bytes for which the latency algorithm is the default.

    That algorithm sends all data to one rank or to every rank, so the limit falls as groups grow.
    """
    if num_servers == 1 or operation == "send":
        return 64 * KiB // max(1, size - 1) if operation == "all_reduce" else 0
    if operation == "all_to_all":
        return 8 * KiB
    all_need_all = operation in ("all_reduce", "all_gather", "broadcast")
    return (512 * KiB if all_need_all else 192 * KiB) // (num_servers - 1)


def to_native(table: Table) -> _native.Table:
    native = _native.Table()
    for name, choices in table.items():
        for size_class, choice in enumerate(choices):
            set_choice(native, name, size_class, choice)
    return native


def set_choice(table: _native.Table, operation: str, size_class: int, choice: Choice) -> None:
    table.set(Operation[operation], size_class, Algorithm[choice.algorithm], *choice[1:])


def shape_of(topology: Topology) -> str:
    """For example "4", "8+8", or "64x8" for 64 servers with 8 ranks each."""
    runs = [(len(list(run)), size) for size, run in groupby(map(len, topology.servers))]
    return "+".join(f"{n}x{size}" if n > 2 else "+".join([str(size)] * n) for n, size in runs)


def is_off(settings: Settings) -> bool:
    return settings.tuning.lower() == "off"


def table_path(settings: Settings) -> Path:
    return Path(settings.tuning or settings.cache_folder / "tuning.json")


def stored_table(settings: Settings, shape: str) -> str:
    """The stored table for `shape`, as JSON for `parse_table`. Empty if there is none."""
    if is_off(settings):
        return ""
    path = table_path(settings)
    if settings.tuning and not path.exists():
        raise UsageError(f"HIXL_TUNING: there is no file {path}")
    if (stored := _read_tables(path).get(shape)) is None:
        return ""
    try:
        parse_table(text := json.dumps(stored))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _bad_file_error(path, f"its table for {shape} has a wrong entry: {error}") from None
    return text


def parse_table(text: str) -> Table:
    table = {}
    stored = json.loads(text)
    for name in OPERATIONS:
        rows = stored[name]
        table[name] = [_choice_for(1 << n, rows) for n in range(NUM_SIZE_CLASSES)]
    return table


def check_storable(path: Path) -> None:
    """Raise `UsageError` before a long measurement if its result could not be stored."""
    _read_tables(path)
    with _draft_of(path) as draft:
        draft.write_text("{}")


def store_table(path: Path, shape: str, table: Table) -> None:
    """Replace the file atomically, keeping its tables for other shapes."""
    tables = {**_read_tables(path), shape: {name: _rows(table[name]) for name in OPERATIONS}}
    with _draft_of(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT, "tables": tables}, indent=1) + "\n")
        draft.replace(path)


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            yield Path(folder, path.name)
    except OSError as error:
        raise UsageError(f"cannot write the tuning file {path}: {error.strerror}") from None


def _rows(choices: Sequence[Choice]) -> list[dict[str, Any]]:
    """One row wherever the choice changes. A row applies to sizes above its `above_bytes`."""
    return [
        {"above_bytes": (1 << n) // 2, **choice._asdict()}
        for n, choice in enumerate(choices)
        if n == 0 or choice != choices[n - 1]
    ]


def _choice_for(nbytes: int, rows: list[dict[str, Any]]) -> Choice:
    row = max((row for row in rows if row["above_bytes"] < nbytes), key=lambda r: r["above_bytes"])
    algorithm = str(row.get("algorithm")).strip().lower()
    choice = Choice._make([algorithm, *map(row.get, Choice._fields[1:])])
    if choice.algorithm not in Algorithm.__members__ or set(map(type, choice[1:])) != {bool}:
        raise ValueError(row)
    return choice


def _read_tables(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(MAX_FILE_BYTES))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise _bad_file_error(path, str(error)) from None
    if not isinstance(document, dict) or not isinstance(document.get("tables"), dict):
        raise _bad_file_error(path, "it has no tables")
    if document.get("format") != FORMAT:
        raise _bad_file_error(path, f"its format is {document.get('format')!r:.20}, not {FORMAT}")
    tables: dict[str, Any] = document["tables"]
    return tables


def _bad_file_error(path: Path, why: str) -> UsageError:
    return UsageError(
        f"cannot use the tuning file {path}: {why:.200}. Delete it, or set HIXL_TUNING=off"
    )
