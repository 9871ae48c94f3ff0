"""Makes the same calls on Mooncake's classes or on ours, and prints each result."""

import hashlib
import json
import subprocess
import sys
import time
from itertools import chain
from pathlib import Path

import numpy as np

MASTER = "127.0.0.1:50051"  # in a network namespace of this run's own
KiB = 1024


def classes(library):
    if library == "hixl":
        from kvpool.mooncake import MooncakeDistributedStore, ReplicateConfig, TransferEngine
    else:
        from mooncake.engine import TransferEngine
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig
    return TransferEngine, MooncakeDistributedStore, ReplicateConfig


def noise(seed, nbytes):
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)


def digest(*arrays):
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()[:16]


def peer(library):
    """Own two regions and the store's memory. For each input line, print the regions' digest."""
    TransferEngine, Store, _ = classes(library)
    engine, store, regions = TransferEngine(), Store(), [noise(n, 256 * KiB) for n in (1, 2)]
    starts = [each.ctypes.data for each in regions]
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.batch_register_memory(starts, [each.nbytes for each in regions]) == 0
    assert store.setup("127.0.0.1", "P2PHANDSHAKE", 64 << 20, 16 << 20, "tcp", "", MASTER) == 0
    assert store.put("from the peer", b"hello") == 0
    print("=", json.dumps([f"127.0.0.1:{engine.get_rpc_port()}", starts]), flush=True)
    for _ in sys.stdin:
        print("=", json.dumps(digest(*regions)), flush=True)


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
    yield "lists that differ", engine.batch_transfer_sync_read(name, here, there, sizes[:2])
    yield (
        "past the end",
        engine.transfer_sync_write(name, at, max(starts) + 256 * KiB - 1, 2),
        theirs(),
    )
    yield "to nobody", engine.transfer_sync_write("127.0.0.1:9", at, first, 1)
    yield "unregister", engine.unregister_memory(at)


def storing(store, config):
    source, out = noise(4, 256 * KiB), np.zeros(256 * KiB, np.uint8)
    at, to = source.ctypes.data, out.ctypes.data
    yield (
        "setup",
        store.setup(
            local_hostname="127.0.0.1",
            metadata_server="P2PHANDSHAKE",
            global_segment_size=0,
            local_buffer_size=16 << 20,
            protocol="tcp",
            rdma_devices="",
            master_server_addr=MASTER,
        ),
    )
    yield "register", [store.register_buffer(each, 256 * KiB) for each in (at, to)]
    yield "the peer's", store.get("from the peer").decode(), store.get("absent").decode()
    yield "put twice", store.put("a", b"one"), store.put("a", b"other"), store.get("a").decode()
    yield "sizes", store.get_size("a"), store.get_size("absent")
    config.replica_num, config.preferred_segment = 1, ""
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
    yield "close", store.close()


def main(library):
    TransferEngine, Store, ReplicateConfig = classes(library)
    children = []
    try:
        if library == "mooncake":
            (program := Path(sys.modules["mooncake"].__file__).with_name("mooncake_master")).chmod(
                0o755
            )
            children.append(subprocess.Popen([program], stdout=subprocess.DEVNULL))
            while "C383" not in Path("/proc/net/tcp").read_text():  # 50051
                time.sleep(0.05)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(
            other := subprocess.Popen([sys.executable, __file__, library, "peer"], **pipes)
        )

        def read_reply():
            return json.loads(next(line for line in other.stdout if line.startswith("= "))[1:])

        def theirs():
            print(file=other.stdin, flush=True)
            return read_reply()

        engine = TransferEngine()
        for result in chain(
            transfers(engine, *read_reply(), theirs), storing(Store(), ReplicateConfig())
        ):
            print("=", json.dumps(result), flush=True)
    finally:
        for child in children:
            child.kill()
            child.wait()


if __name__ == "__main__":
    (peer if sys.argv[2:] else main)(sys.argv[1])
