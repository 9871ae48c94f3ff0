"""Publishers with several ranks, acknowledgements, and what travels between hosts.

The ranks are threads where that is enough. Processes are "hosts" if they cannot see each other's
offers, so that they must pull.
"""

import math
import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import collectives
import hixl
import kvpool
from hixl.base.units import MiB
from hixl.weights import Publisher, Slice, attach, chunks, server
from launcher import spawn
from tests.support import caught, eventually

MATRIX = np.arange(70.0).reshape(7, 10)


@pytest.fixture
def on_ranks(name):
    """Calls `function(rank, publisher)` on 3 ranks, and returns their results or errors."""
    rows, barrier = {}, threading.Barrier(3)

    def join(rank):
        def all_gather(row):
            rows[rank] = row
            barrier.wait()
            return np.stack([rows[each] for each in range(3)])

        return Publisher(name, group=SimpleNamespace(rank=rank, all_gather=all_gather))

    def run(function, ranks=range(3)):
        started = [threads.submit(function, rank, publishers[rank]) for rank in ranks]
        return [each.exception() or each.result() for each in started]

    with ThreadPoolExecutor(3) as threads:
        publishers = list(threads.map(join, range(3)))
        yield run
        run(lambda _, publisher: publisher.close())


def shards(rank, scale=1):
    matrix = MATRIX * scale
    return {
        "rows": Slice(matrix[4 * rank : 4 * rank + 4], (7, 10), (min(4 * rank, 7), 0)),
        "columns": Slice(matrix[:, 4 * rank : 4 * rank + 4], (7, 10), (0, 4 * rank)),
        "replicated": matrix,
        f"stage {rank}": matrix,
    }


def scale_of(weights):
    (scale,) = {float(array[0, 1]) for array in weights.values()}
    assert len(weights) == 6 and all(np.array_equal(x, MATRIX * scale) for x in weights.values())
    return scale


def test_an_error_on_one_rank_is_raised_on_all_and_changes_nothing(name, on_ranks):
    assert on_ranks(lambda rank, publisher: publisher.publish(shards(rank))) == [1] * 3
    for publish, kind, cause in [
        (lambda r, p: p.publish({"a": [1]} if r == 2 else shards(r)), hixl.UsageError, "'a'"),
        (lambda r, p: p.publish(shards(r), version=5 + r // 2), hixl.MismatchError, "6 on rank 2"),
        (lambda r, p: p.publish(shards(r) if r else {}), hixl.UsageError, "30 of its 70"),
        (lambda r, p: p.publish({"a": MATRIX + r}), hixl.MismatchError, "different values"),
    ]:
        assert all(type(x) is kind and cause in str(x) for x in on_ranks(publish))
        assert scale_of(attach(name)) == 1
    assert on_ranks(lambda rank, publisher: publisher.publish(shards(rank, 2))) == [2] * 3
    assert scale_of(attach(name)) == 2


def test_late_ranks_are_named(name, on_ranks):
    on_ranks(lambda rank, publisher: publisher.publish(shards(rank)))
    on_ranks(lambda _, publisher: setattr(publisher._writer._ranks, "_timeout_s", 0.2), [0])
    errors = on_ranks(lambda rank, publisher: publisher.publish(shards(rank, 2)), [0])
    errors += on_ranks(lambda rank, publisher: publisher.publish(shards(rank, 2)), [2])
    errors += on_ranks(lambda rank, publisher: publisher.publish(shards(rank, 2)), [1])
    assert all(type(x) is hixl.WaitTimeoutError and x.ranks == (1, 2) for x in errors)
    assert scale_of(attach(name)) == 1


def publish_on_two_hosts_until_a_rank_dies(name):
    comm = collectives.init()
    hixl.weights.holders._prefix = lambda: f"hixl-weights/host{comm.rank // 2}/"
    assert "rank 0 needs `listen`" in str(caught(Publisher, name, group=comm))
    publisher = Publisher(name, group=comm, listen="127.0.0.1:0")
    for scale in (1, 2, 3):
        assert publisher.publish(shards(comm.rank, scale)) == scale
        assert scale_of(weights := attach(name, lazy=scale == 2)) == scale
        assert weights.acknowledge(f"reader {comm.rank}")
        publisher.wait_for_readers(3)
        comm.barrier()
    comm.close()
    if comm.rank == 1:
        hixl.weights.sources.copy_values = lambda *_, **__: os._exit(1)
    error = caught(publisher.publish, shards(comm.rank, 4))
    return type(error), error.ranks, scale_of(attach(name))


def test_ranks_on_two_hosts_publish_and_one_that_dies_midway_changes_nothing(name):
    first, _, third = spawn(publish_on_two_hosts_until_a_rank_dies, 3, args=[name], keep_going=True)
    assert first == (hixl.PeerLostError, (1,), 3) and third[0::2] == first[0::2]


def test_the_trainer_sees_who_lags_and_old_kv_goes_only_after_all_have_switched(name):
    def has_kv():
        return [version for version in (1, 2, 3) if pool.contains([f"kv {version}"])[0]]

    with kvpool.Pool(MiB) as running, kvpool.connect(running.address) as pool:
        for version in (1, 2, 3):  # from an earlier run
            pool.put([f"kv {version}"], [np.ones(1)], version=version)
        with Publisher(name, pool=pool) as publisher:
            assert "nothing has been" in str(caught(publisher.wait_for_readers, 1))
            publisher.publish({"a": MATRIX})
            assert has_kv() == [2, 3]
            old = attach(name)
            assert old.acknowledge("fast") and old.acknowledge("slow")
            publisher.publish({"a": MATRIX})
            (new := old.newer()).acknowledge("fast")
            for version in (1, 2):
                pool.put([f"kv {version}"], [np.ones(1)], version=version)

            assert publisher.readers() == {"fast": 2, "slow": 1}
            error = caught(publisher.wait_for_readers, ["fast", "slow", "absent"], timeout_s=0)
            assert isinstance(error, hixl.WaitTimeoutError)
            assert str(error).endswith("'absent' has acknowledged nothing; 'slow' is on version 1")
            assert "1 of 2 readers" in str(caught(publisher.wait_for_readers, 2, timeout_s=0))
            assert "list of names" in str(caught(publisher.wait_for_readers, "fast"))
            publisher.wait_for_readers(2, version=1)
            assert has_kv() == [1, 2, 3]

            (timer := threading.Timer(0.05, new.acknowledge, ["slow"])).start()
            publisher.wait_for_readers(["fast", "slow"])
            timer.join()
            assert has_kv() == [2, 3]
    assert not new.acknowledge("fast")
    with Publisher(name) as restarted:
        restarted.publish({"a": MATRIX}, version=1)
        assert new.acknowledge("fast")  # a higher number, but older weights
        assert "is on version 2" in str(caught(restarted.wait_for_readers, ["fast"], timeout_s=0))


HOST = """
    import zlib
    hixl.weights.holders._prefix = lambda: f"hixl-weights/host{{os.getpid()}}/"
    def attach(**options):
        return hixl.weights.attach({name!r}, source={source!r}, **options)
"""


def test_the_trainer_sends_each_change_once_and_only_what_is_needed(
    name, start_process, monkeypatch
):
    sent, damage, encode = [], [], chunks.encode

    def count_and_damage(chunk, base):
        sent.append(len((encoded := encode(chunk, base)).data))
        return encoded._replace(checksum=damage.pop()) if damage else encoded

    def update():
        words[random.choice(words.size, words.size // 50, replace=False)] += 1
        publisher.publish({"a": words})

    def share_sent_for(expression, readers):
        sent.clear()
        for reader in readers:
            reader.submit(f"zlib.crc32((weights := {expression})['a'])")
        assert [x.result() for x in readers] == [zlib.crc32(words)] * len(readers)
        return sum(sent) / words.nbytes

    monkeypatch.setattr(server.chunks, "encode", count_and_damage)
    random = np.random.default_rng(0)
    words = random.integers(0, 1 << 16, 4 * MiB, "u2")
    *hosts, late = (start_process() for _ in range(3))
    with Publisher(name, listen="127.0.0.1:0") as publisher:
        for host in (*hosts, late):
            host.run(HOST.format(name=name, source=publisher.address))
        update()
        assert share_sent_for("attach()", hosts) == 1
        update()
        assert 0.039 < share_sent_for("weights.wait_for_newer()", hosts) <= 0.04
        assert share_sent_for("attach()", [late]) == 0

        served = publisher._writer._versions._server.versions
        eventually(lambda: not any(each.is_pulled(math.inf) for each in served.values()))
        update(), update()  # the publisher no longer has the readers' base
        assert share_sent_for("weights.wait_for_newer()", hosts) == 1
        for host in hosts:
            host.kill(), host.wait()
        assert share_sent_for("weights.wait_for_newer()", [late]) == 1
        update(), damage.append(1)
        assert 0.25 < share_sent_for("weights.wait_for_newer()", [late]) < 0.3  # one reply again

        late.run(f"del weights; half = np.zeros({words.size // 2}, 'u2')")
        model = f"{{'a': hixl.weights.Slice(half, [{words.size}], [half.size])}}"
        for expression, most in [("attach(lazy=True)", 0.5), ("weights.wait_for_newer()", 0.021)]:
            update(), sent.clear()
            late.run(f"weights = {expression}; weights.load_into({model})")
            assert late("zlib.crc32(half)") == zlib.crc32(words[words.size // 2 :])
            assert 0 < sum(sent) / words.nbytes <= most
    assert late("weights['a']") == "PeerLostError" and late("'torch' in sys.modules") is False
