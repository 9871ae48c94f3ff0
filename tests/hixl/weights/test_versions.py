"""Publishing and attaching, between processes that know nothing of each other."""

import gc
import os
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import hixl
from hixl.base.arrays import as_dtype
from hixl.base.units import MiB
from hixl.weights import Publisher, attach, published
from tests.support import HOST_IPS, caught, eventually, needs

TRAINER = """
    publisher = hixl.weights.Publisher({name!r}, **{options!r})
    def publish(value, count=1 << 20):
        return publisher.publish({{key: np.full(count, value, "float32") for key in "abcd"}})
"""
VALUES = "weights.version, sorted({float(v) for a in weights.values() for v in (a.min(), a.max())})"


def trainer(process, name, **options):
    process.run(TRAINER.format(name=name, options=options))
    return process


def values(weights):
    return eval(VALUES, {"weights": weights})


def versions(name):
    return [listing.version for listing in published() if listing.name == name]


def memories(*pids):
    """The inodes of the weights that these processes keep alive."""
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return {line.split()[4] for line in lines if "hixl-weights" in line}


def test_every_kind_of_array_comes_back_as_it_was(name, publisher):
    matrix = np.arange(12.0).reshape(3, 4)
    given = {
        "matrix": matrix,
        "tied": matrix,
        "transposed": matrix.T,
        "scalar": np.float32(3),
        "empty": np.zeros((0, 5), "int8"),
        "flags": np.array([True, False]),
        "half": matrix.astype(as_dtype("bfloat16")),
        "big-endian": matrix.astype(">i4"),
        "device <b>ünï</b>": hixl.current_device().array(matrix + 1),
    }
    assert publisher.publish(given) == 1
    weights = attach(name)
    assert list(weights) == list(given) and weights.version == 1
    for key, array in given.items():
        assert weights[key].dtype == array.dtype and np.array_equal(weights[key], array), key
    assert np.shares_memory(weights["matrix"], weights["tied"])
    assert "read-only" in str(caught(weights["matrix"].fill, 0))
    kept = weights["matrix"]
    weights.close()
    assert "closed" in str(caught(len, weights)) and np.array_equal(kept, matrix)


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        ({"a": [1, 2]}, {}, "tensor 'a': this list is not an array"),
        ({"a": np.array([None])}, {}, "tensor 'a': .*Python objects"),
        ({"a": np.zeros(1, "i4,i4")}, {}, "tensor 'a': a structured"),
        ({1: np.zeros(1)}, {}, "printable text"),
        ({}, {}, "no tensor"),
        (np.zeros(3), {}, "not ndarray"),
        ({"a": np.zeros(1)}, {"version": 5}, "at least 6"),
    ],
)
def test_a_refused_update_changes_nothing(name, publisher, weights, options, cause):
    publisher.publish({"a": np.ones(1)}, version=5)
    with pytest.raises(hixl.UsageError, match=cause):
        publisher.publish(weights, **options)
    assert values(attach(name)) == (5, [1]) and publisher.publish({"a": np.ones(2)}) == 6


def test_a_slow_reader_keeps_its_version_while_memory_is_refilled(name, publisher, start_process):
    def publish(value):
        publisher.publish({key: np.full(MiB, value, "float32") for key in "ab"})

    slow, fast = start_process(), start_process()
    publish(1)
    slow.run(f"kept = hixl.weights.attach({name!r})['a']")  # an array alone holds the version
    fast.run(f"weights = hixl.weights.attach({name!r})")
    seen = set()
    for value in range(2, 12):
        publish(value)
        fast.run("weights = weights.wait_for_newer()")
        assert fast(VALUES) == (value, [value])
        eventually(lambda: versions(name) == [value, 1])  # noqa: B023
        seen |= memories(fast.pid)
    assert slow("np.unique(kept).tolist()") == [1] and len(seen) <= 3


def test_readers_see_only_whole_versions_while_they_change(name, start_process):
    process = trainer(start_process(), name)
    process.submit("[publish(value, 1 << 16) for value in range(1, 400)][-1]")
    latest = 0
    while latest < 399:
        version, found = values(attach(name))
        assert found == [version] and version >= latest
        latest = version


def test_old_versions_are_freed_with_their_last_reader(name, start_process):
    process, reader = trainer(start_process(), name, spare_s=0), start_process()
    process("publish(1)")
    reader.run(f"weights = hixl.weights.attach({name!r})")
    first = memories(reader.pid)
    process("publish(2), publish(3)")
    assert versions(name) == [3, 1] and len(memories(process.pid) - first) == 1
    reader.run("weights = weights.newer()")
    eventually(lambda: versions(name) == [3])
    assert len(memories(process.pid, reader.pid)) == 1 and reader("weights.newer()") is None


def test_a_spare_is_kept_only_for_a_while(name, start_process):
    process = trainer(start_process(), name, spare_s=2)
    process("[publish(value) for value in range(5)]")
    assert len(memories(process.pid)) <= 2
    eventually(lambda: len(memories(process.pid)) == 1)


def test_a_publisher_that_dies_mid_update_leaves_the_last_version_whole(name, start_process):
    process = trainer(start_process(), name)
    process("publish(1), publish(2)")
    weights = attach(name)
    process.run("""
        from hixl.weights import sources as module
        copy, count = module.copy_values, iter(range(2, -1, -1))
        die = lambda: os.kill(os.getpid(), 9)
        module.copy_values = lambda target, source: copy(target, source) if next(count) else die()
    """)
    process.submit("publish(3)")
    assert process.wait() == -9

    newcomer = start_process()
    newcomer.run(f"weights = hixl.weights.attach({name!r})")
    assert values(weights) == newcomer(VALUES) == (2, [2])
    assert "no publisher" in str(caught(weights.wait_for_newer, 0.05))
    assert trainer(start_process(), name)("publish(4)") == 3
    assert values(weights.wait_for_newer()) == (3, [4])


def test_a_reader_may_start_first_and_a_name_has_one_publisher(name, publisher):
    assert "already have a publisher" in str(caught(Publisher, name))
    error = caught(attach, name, timeout_s=0.05)
    assert isinstance(error, hixl.WaitTimeoutError) and "published nothing" in str(error)
    (timer := threading.Timer(0.1, publisher.publish, [{"a": np.ones(1)}])).start()
    weights = attach(name)
    timer.join()
    assert (name, 1, 1, 256, 2, True) in published()
    publisher.close()
    assert (name, 1, 1, 256, 1, False) in published()
    del weights
    gc.collect()
    eventually(lambda: not versions(name))


def test_a_stalled_holder_is_skipped_but_never_for_an_older_version(name, start_process):
    process = trainer(start_process(), name)
    process("publish(1)")
    old = attach(name)
    process.pause()
    assert attach(name).version == 1
    process.resume()
    process("publish(2)")
    process.pause()
    assert "do not reply" in str(caught(attach, name, timeout_s=0.1)) and old.version == 1


def test_a_forked_child_keeps_the_version_that_it_inherited(name, publisher, start_process):
    publisher.publish({"a": np.ones(MiB)})
    parent = start_process()
    parent.run(f"weights, (out, into) = hixl.weights.attach({name!r}), os.pipe()")
    child = parent("os.fork() or os._exit(len(os.read(out, 1)) + int(weights['a'].max()))")
    parent("weights.close()")
    for value in range(5, 10):
        publisher.publish({"a": np.full(MiB, float(value))})
    assert parent(f"os.write(into, b'x') and os.waitpid({child}, 0)[1] >> 8") == 2


def test_readers_share_one_copy(name, publisher, start_process):
    readers = [start_process() for _ in range(3)]

    def used():
        return sum(psutil.Process(reader.pid).memory_full_info().uss for reader in readers)

    publisher.publish({"a": np.ones(128 * MiB, "u1")})
    before = [reader("0") for reader in readers] and used()
    for reader in readers:
        assert reader(f"int((weights := hixl.weights.attach({name!r}))['a'].min())") == 1
    assert used() - before < 16 * MiB and len(memories(*(reader.pid for reader in readers))) == 1


def test_another_user_gets_nothing(name, publisher, start_process):
    needs(os.geteuid() == 0, "becoming another user needs root")
    publisher.publish({"a": np.ones(1)})
    (holder,) = [
        h for h in hixl.weights.holders.scan() if h.key == hixl.weights.holders.key_of(name)
    ]
    other = start_process()
    other.run(f"""
        import array, socket
        os.setuid(65534)
        client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        client.connect("\\0{holder.address}")
    """)
    assert other("socket.recv_fds(client, 1, 1)[:2]") == (b"", [])


def test_another_host_pulls_each_version_once_and_shares_it(name, hosts, start_process):
    process = trainer(start_process(*hosts[0]), name, listen=f"{HOST_IPS[0]}:0")
    source, readers = process("publisher.address"), [start_process(*hosts[1]) for _ in range(3)]
    process("publish(1, 5 << 20)")
    for reader in readers:
        reader.run("from hixl.weights import holders, search")
        reader.run("holders._ANSWER_S = search._MIN_REMOTE_TIMEOUT_S = 60")
        reader.run("progress = []; f = lambda *done: progress.append(done)")
        reader.submit(
            f"(weights := hixl.weights.attach({name!r}, source={source!r}, on_progress=f)).version"
        )
    assert [reader.result() for reader in readers] == [1] * 3
    pulls = list(filter(None, [reader("progress") for reader in readers]))
    assert max(map(len, pulls)) == 4 and all(x[0][0] == 0 and x[-1][0] == x[-1][1] for x in pulls)
    assert len(memories(*(reader.pid for reader in readers))) == 1
    assert readers[0]("weights.newer()") is None

    for reader in readers:
        reader.submit("(weights := weights.wait_for_newer()).version")
    process("publish(2)")
    assert [(reader.result(), reader(VALUES)) for reader in readers] == [(2, (2, [2]))] * 3
    eventually(lambda: len(memories(*(reader.pid for reader in readers))) == 1)
    assert start_process(*hosts[1])(f"hixl.weights.attach({name!r}).version") == 2

    intruder = start_process(*hosts[1], HIXL_SECRET="not the secret of this user")
    assert intruder(f"hixl.weights.attach({name!r}, source={source!r})") == "UsageError"
    assert (
        readers[0](f"hixl.weights.attach('x', source={source!r}, timeout_s=0.1)")
        == "WaitTimeoutError"
    )
    assert "publishes no such weights" in readers[0]("last_error")


def test_a_pull_outlasts_updates_and_survives_the_pullers_death(name, hosts, start_process):
    process = trainer(start_process(*hosts[0]), name, listen=f"{HOST_IPS[0]}:0")
    source = process("publisher.address")
    process("publish(1, 5 << 20)")
    pull = f"weights := hixl.weights.attach({name!r}, source={source!r}, on_progress=pause)"
    doomed, reader = start_process(*hosts[1]), start_process(*hosts[1])
    for each in (doomed, reader):
        each.run("pause = lambda done, total: done == 32 << 20 and (print(0, flush=True), input())")
    assert doomed(f"({pull}).version") == 0
    reader.submit(f"({pull}).version")
    doomed.kill()
    assert reader.result() == 0
    process("[publish(value, 5 << 20) for value in (2, 3, 4)]")
    assert reader("") == 1 and reader(VALUES) == (1, [1])


def test_another_host_gets_a_version_though_updates_outpace_its_pull(name, hosts, start_process):
    process, reader = (
        trainer(start_process(*hosts[0]), name, listen=f"{HOST_IPS[0]}:0"),
        start_process(*hosts[1]),
    )
    source = process("publisher.address")
    process.submit("[(publish(value, 4 << 20), time.sleep(0.05)) for value in range(1, 10_000)]")
    reader.run(f"weights = hixl.weights.attach({name!r}, source={source!r})")
    version, found = reader(VALUES)
    assert found == [version]


def test_a_stopped_source_does_not_hold_a_reader_long_past_its_timeout(name, start_process):
    process = trainer(start_process(), name, listen="127.0.0.1:0")
    source = process("publisher.address")
    process.pause()
    since = time.monotonic()
    error = caught(attach, name, source=source, timeout_s=0.1)
    assert "did not reply" in str(error) and time.monotonic() - since < 30
