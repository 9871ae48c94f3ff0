"""Replays a trace of requests through the pool's index, to find the hit ratio at a capacity.

A trace is in Mooncake's format: a JSON object on each line, whose `hash_ids` name its blocks. An
id may stand for a block with its prefix, as in Mooncake's traces, or for its tokens alone.
"""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from hixl.base.units import GiB, MiB, format_bytes
from hixl.errors import UsageError
from kvpool.keys import digest
from kvpool.pool.space import ALIGNMENT
from kvpool.pool.store import Store

MAX_LINE_LENGTH = 16 * MiB
MAX_TRACE_LENGTH = 2 * GiB  # in characters, after decompression


class Replayed(NamedTuple):
    capacity_blocks: int
    hit_blocks: int
    total_blocks: int


def read_trace(path: Path) -> list[list[bytes]]:
    """Return each request's keys. A key stands for an id and all the ids before it."""

    @cache  # equal keys are then one object
    def next_key(previous: bytes, block_id: int | str) -> bytes:
        return digest(previous + str(block_id).encode(errors="surrogatepass"), b"trace")

    trace = []
    for number, line in read_lines(path):
        ids = _ids_in(line, f"{path}, line {number}")
        trace.append(list(accumulate(ids, next_key, initial=b""))[1:])
    if not any(trace):
        raise UsageError(f"{path} holds no block")
    return trace


def replay(
    trace: Sequence[Sequence[bytes]],
    capacity_blocks: int,
    policy: str = "adaptive",
    on_request: Callable[[], object] = lambda: None,
) -> Replayed:
    """Each request gets its blocks, and puts the missing ones. Hits end at the first miss."""
    store, hit_blocks = Store(capacity_blocks * ALIGNMENT, policy), 0
    for keys in trace:
        hold = store.hold(keys, "", is_use=True)
        missing = hold.missing()
        hit_blocks += missing[0] if missing else len(keys)
        store.reserve(hold, [(position, ALIGNMENT, b"") for position in missing])
        store.commit(hold)
        store.release(hold)
        on_request()
    return Replayed(capacity_blocks, hit_blocks, sum(map(len, trace)))


def _ids_in(line: str, where: str) -> list[int | str]:
    if line.lstrip().startswith("["):
        raise UsageError(f"{where}: expected one JSON object on each line, not an array")
    try:
        request = json.loads(line, parse_float=_as_number)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: this is not JSON: {getattr(error, 'msg', error)}") from None
    ids = request.get("hash_ids") if isinstance(request, dict) else None
    if not isinstance(ids, list) or not all(type(each) in (int, str) for each in ids):
        raise UsageError(f"{where}: expected an object whose hash_ids lists integers")
    return ids


def _as_number(text: str) -> int | float:
    """Data frames write the id 7 as 7.0. From 2^53 on, a float may have lost some of its digits."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line of a trace that is not blank. It may be gzipped."""
    number = length = 0
    try:
        with path.open("rb") as raw:
            data = (
                io.BufferedReader(gzip.GzipFile(fileobj=raw))
                if raw.peek(2)[:2] == b"\x1f\x8b"
                else raw
            )
            text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace")
            while line := text.readline(MAX_LINE_LENGTH):
                number, length = number + 1, length + len(line)
                if length > MAX_TRACE_LENGTH:
                    raise UsageError(f"{path} holds more than {format_bytes(MAX_TRACE_LENGTH)}")
                if len(line) == MAX_LINE_LENGTH:
                    raise UsageError(
                        f"{path}, line {number}: it is longer than {MAX_LINE_LENGTH} characters"
                    )
                if line.strip():
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        where = f" after line {number}" if number else ""
        raise UsageError(
            f"cannot read {path}{where}: {getattr(error, 'strerror', None) or error}"
        ) from None
