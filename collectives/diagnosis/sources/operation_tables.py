"""Read Parquet tables with a row for each operation of each worker of a Megatron job.

They come from "Understanding Stragglers in Large Model Training Using What-if Analysis". A table
names no groups or peers. They follow from the operation's type, `stage` and `dp_rank`.
"""

from collections import defaultdict

import numpy as np

from collectives.diagnosis.sources.files import File
from collectives.diagnosis.timeline import Timeline, indices_by_key
from hixl.base.arrays import Array
from hixl.base.phrases import count
from hixl.errors import UsageError
from hixl.trace.dumps import Dump, check_references
from hixl.trace.records import MAX_RANKS, OPERATION, Group, Kind, Process, Status

MAGIC = b"PAR1"
MAX_ROWS = 20_000_000
MAX_TYPES = 1000

_MAX_SECONDS = 4_000_000_000
_LIMITS = {
    **dict.fromkeys(("rank", "dp_rank", "stage"), MAX_RANKS),
    "step": 1 << 31,
    **dict.fromkeys(("start_ts", "duration"), _MAX_SECONDS),
}
_COLUMNS = (*_LIMITS, "optype")

# The kind of each message, and the direction of its peer's stage.
_MESSAGES = {
    "forward-send": (Kind.SEND, 1),
    "forward-recv": (Kind.RECV, -1),
    "backward-send": (Kind.SEND, -1),
    "backward-recv": (Kind.RECV, 1),
}
_COLLECTIVES = {
    "params-all-gather": "data parallel",
    "grads-reduce-scatter": "data parallel",
    "separate-grads-all-reduce": "data parallel",
    "embedding-grads-all-reduce": "embedding",
    "optimizer-clip-main-grad": "pipeline",
}
# Any other type is the worker's own time. So is the all_reduce of the layer norms' gradients, since
# the table has only one rank of each tensor-parallel group.

_Table = dict[str, Array]
_Place = tuple[int, int]  # a worker's `dp_rank` and `stage`


def read(file: File) -> Timeline:
    table, names = _read_columns(file.data)
    starts_s = _lay_out_steps(table)
    records = np.zeros(len(starts_s), OPERATION)
    records["arrival"], records["end"] = starts_s * 1e9, (starts_s + table["duration"]) * 1e9
    records["step"], records["name"] = table["step"], table["optype"]
    records["kind"], records["status"] = Kind.SPAN, Status.SUCCEEDED
    records["group"] = records["peer"] = records["sequence"] = -1

    rows = [at[np.argsort(starts_s[at], kind="stable")] for at in indices_by_key(table["rank"])]
    ranks = {
        (int(table["dp_rank"][at[0]]), int(table["stage"][at[0]])): int(table["rank"][at[0]])
        for at in rows
    }
    if len(ranks) < len(rows):
        raise UsageError("two ranks of the operation table have the same dp_rank and stage")
    groups, steps = _groups(ranks), np.unique(table["step"])
    most = max(int(np.unique(table["step"][at], return_counts=True)[1].max()) for at in rows)
    dumps = {}
    for (place, rank), at in zip(ranks.items(), rows, strict=True):
        own_groups = {name: groups[name, index] for name, index in _groups_of(place).items()}
        dump = Dump(Process(rank), records[at], names=names, groups=tuple(own_groups.values()))
        _connect(dump, list(own_groups), ranks, place)
        _number(dump.operations, most * np.searchsorted(steps, dump.operations["step"]))
        dump.operations = _with_waits(dump.operations)
        check_references(dump)
        dumps[rank] = dump
    timeline = Timeline("operation table", dumps, can_show_hangs=False, has_all_ranks=False)
    if any(_has_unmatched_messages(dump) for dump in dumps.values()):
        timeline.notes.append(
            "some messages of the operation table have no peer in the next or previous stage, as "
            "with virtual stages or a missing worker, so the replay does not wait for them"
        )
    return timeline


def _read_columns(data: bytes) -> tuple[_Table, tuple[str, ...]]:
    """Return the columns, with `optype` as an index into the names that are returned too."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError("a Parquet file needs pyarrow: pip install 'hixl[parquet]'") from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        spelling = {name.strip().lower(): name for name in file.schema_arrow.names}
        if missing := [name for name in _COLUMNS if name not in spelling]:
            raise UsageError(f"this is not an operation table: it has no {', '.join(missing)}")
        if not 0 < (num_rows := file.metadata.num_rows) <= MAX_ROWS:
            raise UsageError(f"the table has {count(num_rows, 'row')}, not 1 to {MAX_ROWS:,}")
        file = pyarrow.parquet.ParquetFile(
            pyarrow.BufferReader(data), read_dictionary=[spelling["optype"]]
        )
        columns = file.read([spelling[name] for name in _COLUMNS])
        if empty := [name for name in _COLUMNS if columns[spelling[name]].null_count]:
            raise UsageError(f"the column {empty[0]} has empty cells")
        table = {name: _numbers(name, columns[spelling[name]].to_numpy()) for name in _LIMITS}
        types = columns[spelling["optype"]].dictionary_encode().combine_chunks()
        names = ("", *(str(name).strip().lower() for name in types.dictionary.to_pylist()))
        table["optype"] = types.indices.to_numpy().astype(np.int64) + 1
    except UsageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"the Parquet file is damaged or truncated: {error}") from None
    if len(names) > MAX_TYPES:
        raise UsageError(f"the table has more than {MAX_TYPES:,} types of operations")
    return table, names


def _numbers(name: str, values: Array) -> Array:
    if values.dtype.kind not in "iuf":
        raise UsageError(f"the column {name} does not hold numbers")
    is_time = name in ("start_ts", "duration")
    is_valid = (values >= 0) & (values < _LIMITS[name])
    if not is_time:
        is_valid &= values == np.floor(values)
    if not is_valid.all():
        row, what = int(is_valid.argmin()), "a time in seconds" if is_time else "a whole number"
        raise UsageError(
            f"row {row + 1:,}: {name} is {values[row]}, not {what} from 0 to {_LIMITS[name] - 1:,}"
        )
    return values.astype(np.float64 if is_time else np.int64)


def _lay_out_steps(table: _Table) -> Array:
    """Return each row's start. The steps are a sample of the job's, so put them end to end."""
    starts_s, now_s = np.empty(len(table["step"])), 0.0
    for at in indices_by_key(table["step"]):
        starts_s[at] = table["start_ts"][at] - table["start_ts"][at].min() + now_s
        now_s = (starts_s[at] + table["duration"][at]).max()
    if now_s >= _MAX_SECONDS:
        raise UsageError("the table's steps last over 100 years; its times must be in seconds")
    return starts_s


def _groups_of(place: _Place) -> dict[str, int]:
    dp_rank, stage = place
    return {"pipeline": dp_rank, "embedding": dp_rank, "data parallel": stage}


def _groups(ranks: dict[_Place, int]) -> dict[tuple[str, int], Group]:
    members: dict[tuple[str, int], list[int]] = defaultdict(list)
    for place, rank in ranks.items():
        for key in _groups_of(place).items():
            members[key].append(rank)
    # Only the first and the last stage hold the embedding.
    members |= {key: [x[0], x[-1]] for key, x in members.items() if key[0] == "embedding"}
    return {key: Group(f"{key[0]} {key[1]}", tuple(each)) for key, each in members.items()}


def _connect(dump: Dump, groups: list[str], ranks: dict[_Place, int], place: _Place) -> None:
    """Set the kind, group and peer of each communication."""
    operations = dump.operations
    for at in indices_by_key(operations["name"]):
        name = dump.names[operations["name"][at[0]]]
        if name in _MESSAGES:
            operations["kind"][at], direction = _MESSAGES[name]
            if (peer := ranks.get((place[0], place[1] + direction))) is not None:
                operations["group"][at], operations["peer"][at] = groups.index("pipeline"), peer
        elif name in _COLLECTIVES:
            operations["kind"][at] = Kind.COLLECTIVE
            operations["group"][at] = groups.index(_COLLECTIVES[name])


def _number(operations: Array, firsts: Array) -> None:
    """Number the operations of each group or pair, from `firsts` on in each step.

    A missing row then spoils only its own step.
    """
    keys = (operations["peer"] * np.int64(16) + operations["kind"]) * 4 + operations["group"]
    for at in indices_by_key(keys):
        if operations["group"][at[0]] >= 0:
            within_step = np.arange(len(at)) - np.searchsorted(firsts[at], firsts[at])
            operations["sequence"][at] = firsts[at] + within_step + 1


def _with_waits(operations: Array) -> Array:
    """Add a wait for each gap between computations, so that only they count as own time.

    As in the paper, a gap without any row is not work: it can hide a call that was not recorded.
    """
    is_work = operations["kind"] == Kind.SPAN
    operations["is_background"] = ~is_work
    gaps = np.repeat(operations[:1], is_work.sum() + 1)
    gaps["kind"], gaps["name"], gaps["is_background"] = Kind.WAIT, 0, False
    gaps["group"] = gaps["peer"] = gaps["sequence"] = gaps["step"] = -1
    gaps["arrival"][1:] = np.maximum.accumulate(operations["end"][is_work])
    gaps["end"] = np.append(operations["arrival"][is_work], operations["end"].max())
    merged = np.concatenate([operations, gaps[gaps["end"] > gaps["arrival"]]])
    return merged[np.argsort(merged["arrival"], kind="stable")]


def _has_unmatched_messages(dump: Dump) -> bool:
    is_message = np.isin(dump.operations["kind"], (Kind.SEND, Kind.RECV))
    return bool((dump.operations["peer"][is_message] < 0).any())
