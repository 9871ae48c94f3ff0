"""How each format's bytes become a tree of plain values, and a changed tree becomes bytes again."""

import json
import pickle
import zlib
from collections.abc import Callable
from typing import NamedTuple

import msgpack
import numpy as np

from hixl.errors import UsageError
from hixl.trace.dumps import decode
from hixl.trace.records import OPERATION, WAIT


class Form(NamedTuple):
    load: Callable
    dump: Callable


class Parser(NamedTuple):
    samples: list[bytes]
    read: Callable[[bytes], object]
    form: Form | None = None
    error: type | tuple[type, ...] = UsageError
    has_checksum: bool = False  # so damaged bytes give the sample's value, or none


def with_length(form):
    """A header after its length in 8 bytes, and then data."""

    def load(data):
        stop = 8 + int.from_bytes(data[:8], "little")
        return [form.load(data[8:stop]), data[stop:]]

    def dump(tree):
        header = form.dump(tree[0])
        return len(header).to_bytes(8, "little") + header + tree[1]

    return Form(load, dump)


def with_checksum(prefix=b""):
    """MessagePack whose checksum is recomputed after a change, as a faulty writer would do."""

    def dump(tree):
        body = msgpack.packb(tree)
        return prefix + body + zlib.crc32(body).to_bytes(4)

    return Form(lambda data: msgpack.unpackb(data[len(prefix) : -4]), dump)


def _load_trace(data):
    dump = decode(data)
    records = ([list(record) for record in each.tolist()] for each in (dump.operations, dump.waits))
    return [json.loads(data.partition(b"\n")[0]), *records]


def _dump_trace(tree):
    header, operations, waits = tree
    with np.errstate(over="ignore"):
        parts = [
            np.array(list(map(tuple, records)), dtype).tobytes()
            for records, dtype in ((operations, OPERATION), (waits, WAIT))
        ]
    return b"".join([JSON.dump(header), b"\n", *parts])


JSON = Form(json.loads, lambda tree: json.dumps(tree).encode())
JSON_LINES = Form(
    lambda data: list(map(json.loads, data.splitlines())),
    lambda tree: b"\n".join(map(JSON.dump, tree)),
)
MSGPACK = Form(msgpack.unpackb, msgpack.packb)
PICKLE = Form(pickle.loads, pickle.dumps)  # it loads only our own samples
TRACE = Form(_load_trace, _dump_trace)
