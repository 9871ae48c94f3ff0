"""Makes the same calls on Mooncake's classes or on ours, and prints each result."""

import ctypes
import hashlib
import importlib
import json
import subprocess
import sys
import time
from itertools import chain
from pathlib import Path

import numpy as np

MASTER = "127.0.0.1:50051"  # in a network namespace of this run's own
KiB, MiB = 1 << 10, 1 << 20
SEGMENT = 32 * MiB


def modules(library):
    package = "kvpool.mooncake" if library == "hixl" else "mooncake"
    return [importlib.import_module(f"{package}.{name}") for name in ("engine", "store")]


def noise(seed, nbytes):
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)


def digest(*arrays):
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()[:16]


def peer(library):
    """Own two regions and a segment. Print the value of each expression that is read."""
    engines, stores = modules(library)
    engine, store = engines.TransferEngine(), stores.MooncakeDistributedStore()
    regions = [noise(n, 256 * KiB) for n in (1, 2)]
    starts = [each.ctypes.data for each in regions]
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.batch_register_memory(starts, [each.nbytes for each in regions]) == 0
    assert store.setup("127.0.0.1", "P2PHANDSHAKE", SEGMENT, 16 << 20, "tcp", "", MASTER) == 0
    assert store.put("from the peer", b"hello") == 0
    print("=", json.dumps([f"127.0.0.1:{engine.get_rpc_port()}", starts]), flush=True)
    for expression in sys.stdin:
        print("=", json.dumps(eval(expression)), flush=True)


def transfers(engine, name, starts, theirs):
    mine = noise(3, 256 * KiB)
    at, (first, second) = mine.ctypes.data, starts
    yield "initialize", engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    yield "register", engine.register_memory(at, mine.nbytes)
    yield "register an overlap", engine.register_memory(at + 64, 64)
    yield "probe", engine.send_probe(name)
    yield "probe nobody", engine.send_probe("127.0.0.1:9")
    here, there, sizes = (
        [at + 7, at + 5000, at + 70_000],
        [first + 3, second, first + 99_999],
        [100, 60_000, 1],
    )
    yield "read", engine.batch_transfer_sync_read(name, here, there, sizes), digest(mine)
    yield "write", engine.batch_transfer_sync_write(name, here[::-1], there, [9, 8, 7]), theirs()
    yield "write one", engine.transfer_sync_write(name, at, second + 1, 4 * KiB), theirs()
    yield "read one", engine.transfer_sync_read(name, at + 1, first, 4 * KiB), digest(mine)
    batches = [
        engine.batch_transfer_async_read(name, [at], [second + 50_000], [KiB]),
        engine.batch_transfer_async_write(name, [at + 9000], [first + 9000], [KiB]),
    ]
    yield (
        "asynchronous",
        all(batches),
        engine.get_batch_transfer_status(batches),
        digest(mine),
        theirs(),
    )
    yield (
        "hints",
        engine.transfer_sync_write(name, at, second, 9, transport_hint="tcp"),
        engine.batch_transfer_sync_read(name, here, there, sizes, transport_hint="tcp"),
        digest(mine),
    )
    yield "lists that differ", engine.batch_transfer_sync_read(name, here, there, sizes[:2])
    yield (
        "past the end",
        engine.transfer_sync_write(name, at, max(starts) + 256 * KiB - 1, 2),
        theirs(),
    )
    yield "to nobody", engine.transfer_sync_write("127.0.0.1:9", at, first, 1)
    yield "unregister", engine.unregister_memory(at)


def setup(store, segment_bytes):
    return store.setup(
        local_hostname="127.0.0.1",
        metadata_server="P2PHANDSHAKE",
        global_segment_size=segment_bytes,
        local_buffer_size=16 << 20,
        protocol="tcp",
        rdma_devices="",
        master_server_addr=MASTER,
    )


def configure(stores, **fields):
    config = stores.ReplicateConfig()
    for name, value in fields.items():
        setattr(config, name, value)
    return config


def storing(store, stores):
    source, out = noise(4, 256 * KiB), np.zeros(256 * KiB, np.uint8)
    at, to = source.ctypes.data, out.ctypes.data
    yield "register", [store.register_buffer(each, 256 * KiB) for each in (at, to)]
    yield "the peer's", store.get("from the peer").decode(), store.get("absent").decode()
    yield "put twice", store.put("a", b"one"), store.put("a", b"other"), store.get("a").decode()
    yield "sizes", store.get_size("a"), store.get_size("absent")
    config = configure(stores, data_type=stores.ObjectDataType.TENSOR, group_ids=["g", "g"])
    pieces, sizes = [[at, at + 9000, at + 5], [at + 64]], [[100, 4 * KiB, 3], [64 * KiB]]
    yield "gather", store.batch_put_from_multi_buffers(["b", "c"], pieces, sizes, config)
    yield "again", store.batch_put_from_multi_buffers(["b", "d"], pieces[::-1], sizes[::-1])
    yield (
        "exist",
        store.batch_is_exist(["absent", "b", "x", "d"]),
        store.is_exist("c"),
        store.is_exist("x"),
    )
    places, rooms = [[to, to + 500], [to + 9000], [to + 20_000]], [[199, 4000], [10], [64 * KiB]]
    yield (
        "scatter",
        store.batch_get_into_multi_buffers(["b", "absent", "c"], places, rooms),
        digest(out),
    )
    yield "put from", store.batch_put_from(["e", "f"], [at + 1, at + 2], [1000, 2000])
    yield "more room", store.batch_get_into(["e", "x"], [to + 100_000, to], [5000, 9]), digest(out)
    yield "less room", store.batch_get_into(["f"], [to], [1999]), digest(out)
    yield (
        "singly",
        store.put_from("g", at, 77),
        store.get_into("g", to, 77),
        store.get_into("x", to, 77),
    )
    yield "empty", store.batch_put_from(["h"], [at], [0]), store.batch_is_exist([])
    yield "lists that differ", store.batch_put_from(["i", "j"], [at], [1, 1])
    replicas = store.batch_get_replica_desc(["b"])
    yield (
        "replicas",
        {key: [each.is_memory_replica() for each in its] for key, its in replicas.items()},
    )
    yield "remove", store.remove("a", force=True), store.remove("absent"), store.is_exist("a")
    yield "remove all", store.remove_all(force=True), store.batch_is_exist(["b", "from the peer"])
    yield from whole_values(store, at)
    yield from ranges(store, to, out)
    yield from leases(store)


def texts(values):
    return [None if each is None else bytes(each).hex() for each in values]


def whole_values(store, at):
    yield "parts", store.put_parts("p", b"ab", b"", np.arange(3, dtype="u1"))
    yield "batch", store.put_batch(["p", "r", "s"], [b"new", b"r", b"ss"]), store.put_batch([], [])
    yield "bad batches", store.put_batch(["t", "u"], [b"t"]), store.put_batch(["v"], [b""])
    yield "no parts", store.put_parts("n"), store.put_parts("n", b"", b""), store.is_exist("n")
    yield "no new parts", store.upsert_parts("r", b""), store.upsert_parts("n"), store.is_exist("r")
    yield (
        "no bytes",
        store.put("n", b""),
        store.upsert("r", b""),
        texts(store.get_batch(["n", "r"])),
    )
    yield "get batch", texts(store.get_batch(["p", "absent", "s"]))
    buffers = store.batch_get_buffer(["s", "absent", "r"])
    yield "buffers", texts(buffers), buffers[0].size(), len(buffers[2]), store.get_buffer("x")
    yield "pointer", ctypes.string_at(buffers[0].ptr(), 2).decode()
    for value in (b"first", b"again", b"of another size"):
        yield "upsert", store.upsert("w", value), store.get("w").decode()
    yield (
        "other upserts",
        store.upsert_parts("p", b"1", b"2"),
        store.upsert_batch(["r", "y"], [b"R", b"Y"]),
        store.upsert_from("s", at, 5),
        store.batch_upsert_from(["w", "z"], [at + 1, at + 2], [3, 4]),
        texts(store.get_batch(list("pryswz"))),
    )


def ranges(store, to, out):
    out[:] = 0
    store.put("long", noise(5, 10_000)), store.put("short", b"0123456789")
    yield (
        "ranges",
        store.get_into_ranges(
            [to, to + 9000],
            [["long", "short"], ["absent", "short", "long"]],
            [[[0, 500], [2000]], [[0], [10, 20], [100]]],
            [[[9000, 7], [3]], [[0], [8, 0], [0]]],
            [[[400, 1], [7]], [[5], [3, 2], [10_000]]],
        ),
        digest(out),
    )
    keys, pieces = ["long", "short"], ([[to, to + 50], [to + 99]], [[10, 20], [4]], [[5, 900], [6]])
    yield "no session", store.batch_get_into_multi_buffer_ranges(keys, *pieces)
    yield "session", store.batch_get_session_start([*keys, "absent"])
    yield "in a session", store.batch_get_into_multi_buffer_ranges(keys, *pieces), digest(out)
    yield "past the end", store.batch_get_into_multi_buffer_ranges(["short"], [[to]], [[5]], [[6]])
    yield "session ends", store.batch_get_session_end(keys)
    yield "after it", store.batch_get_into_multi_buffer_ranges(keys, *pieces)


def leases(store):
    store.remove_all(force=True)
    keys = ["got", "seen", "sized", "unread", "spare"]
    store.put_batch(keys, [b"x"] * 5)
    store.get("got"), store.is_exist("seen"), store.get_size("sized")
    yield "forced", store.batch_remove(keys[:2], force=True), store.remove_all(force=True)


def segments(store, stores, ask_peer):
    """The store has no segment. The peer has one, and now another client adds one."""
    other, value = stores.MooncakeDistributedStore(), noise(6, MiB)
    yield "another segment", setup(other, SEGMENT), other.get_hostname().split(":")[0]
    keys = [f"key {number}" for number in range(48)]
    yield "they add up", [store.put(key, value) for key in keys], sum(store.batch_is_exist(keys))
    store.remove_all(force=True)

    store.put("plain", value), store.put("leased", value), store.is_exist("leased")
    store.put("hard", value, configure(stores, with_hard_pin=True))
    store.put("soft", value, configure(stores, soft_pin_action=stores.SoftPinAction.ENABLE))
    for number in range(120):
        while store.put(f"flood {number}", value) == -200:  # Mooncake evicts in the background
            time.sleep(0.01)
        store.is_exist("leased")
    yield "pins", store.batch_is_exist(["plain", "leased", "hard", "soft"])
    store.remove_all(force=True)

    places = {
        "theirs": configure(stores, preferred_segment=ask_peer("store.get_hostname()")),
        "ours": configure(stores, preferred_segments=[other.get_hostname()]),
        "both": configure(stores, replica_num=2),
        "many": configure(stores, replica_num=5),
        "none": configure(stores, replica_num=0),
    }
    yield "placed", [store.put(key, key.encode(), config) for key, config in places.items()]
    yield (
        "copies",
        [
            [
                each.get_memory_descriptor().buffer_descriptor.size
                for each in store.get_replica_desc(key)
            ]
            for key in places
        ],
    )
    yield "one leaves", ask_peer("store.close()"), texts(store.get_batch(list(places)))
    yield "close", other.close(), store.close()


def names(stores):
    kinds = stores.ObjectDataType, stores.SoftPinAction
    yield "enums", [{name: int(it) for name, it in kind.__members__.items()} for kind in kinds]
    address = (allocator := stores.MooncakeHostMemAllocator()).alloc(MiB)
    ctypes.memset(address, 1, MiB)
    yield "allocator", address % 4096, allocator.free(address)


def main(library):
    engines, stores = modules(library)
    children = []
    try:
        if library == "mooncake":
            (program := Path(sys.modules["mooncake"].__file__).with_name("mooncake_master")).chmod(
                0o755
            )
            children.append(subprocess.Popen([program], stdout=subprocess.DEVNULL))
            while "C383" not in Path("/proc/net/tcp").read_text():  # 50051
                time.sleep(0.05)
        store = stores.MooncakeDistributedStore()
        first = [("no segment yet", setup(store, 0), store.put("a", b"1"), store.is_exist("a"))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(
            other := subprocess.Popen([sys.executable, __file__, library, "peer"], **pipes)
        )

        def read_reply():
            return json.loads(next(line for line in other.stdout if line.startswith("= "))[1:])

        def ask_peer(expression="digest(*regions)"):
            print(expression, file=other.stdin, flush=True)
            return read_reply()

        for result in chain(
            first,
            names(stores),
            transfers(engines.TransferEngine(), *read_reply(), ask_peer),
            storing(store, stores),
            segments(store, stores, ask_peer),
        ):
            print("=", json.dumps(result), flush=True)
    finally:
        for child in children:
            child.kill()
            child.wait()


if __name__ == "__main__":
    (peer if sys.argv[2:] else main)(sys.argv[1])
