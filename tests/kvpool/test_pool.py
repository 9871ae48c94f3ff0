"""One host's pool, in memory."""

import os
import socket
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hixl
import kvpool
from hixl import rpc
from hixl.base.units import KiB, MiB
from kvpool import Pool, connect, prefix_keys
from kvpool.pool import messages
from kvpool.pool.addresses import socket_name
from tests.kvpool.kv import SPEC, dense_kv, load, scattered, store
from tests.support import caught, eventually


@pytest.fixture
def pool():
    with Pool(MiB) as started:
        yield started


@pytest.fixture
def client(pool):
    with connect(pool.address) as connected:
        yield connected


def value(key, nbytes=1000):
    return np.frombuffer((str(key).encode() * nbytes)[:nbytes], "u1")


def put(client, keys, nbytes=1000, **options):
    return client.put(keys, [value(key, nbytes) for key in keys], **options)


def get(client, keys, nbytes=1000):
    """Return which keys were found. Check their values, and that other outputs are unchanged."""
    out = np.zeros((len(keys), nbytes), "u1")
    found = client.get(keys, out)
    for key, row, is_found in zip(keys, out, found, strict=True):
        assert np.array_equal(row, value(key, nbytes)) if is_found else not row.any()
    return found


def test_values_of_any_kind_cross_processes(pool, client, start_process):
    import torch

    matrix = np.arange(12, dtype="int32").reshape(3, 4)
    values = [matrix, matrix.T, [b"ab", torch.tensor([1], dtype=torch.int16), np.zeros(0)], b"", []]
    assert client.put(["a", b"b", "ü" * 999, "", bytes(16)], values) == [True] * 5
    other = start_process()
    other.run(f"""
        pieces = [np.zeros(5, "i4"), device.zeros(7, "i4")]
        out = [np.zeros(12, "i4"), pieces, bytearray(1), bytearray(4)]
        found = kvpool.connect({pool.address!r}).get([b"a", "b", "c", "ü" * 999], out)
    """)
    assert other("found, out[0].tolist()") == ([True, True, False, True], list(range(12)))
    assert other("np.concatenate(out[1]).tolist(), bytes(out[3])") == (
        matrix.T.ravel().tolist(),
        b"ab\1\0",
    )
    assert client.get(["", bytes(16)], [np.zeros(0), []]) == [True, True]
    assert client.put([], []) == client.get([], []) == [] and client.lookup([]) == 0


def test_a_key_keeps_its_first_value_until_it_is_removed(client):
    assert client.put(["a", "a"], [value("a"), value("a")]) == [True, True]
    assert client.put(["a"], [bytes(7)]) == [True] and get(client, ["a"]) == [True]
    assert client.remove(["a", "b"]) == [True, False] and client.stats()["used_bytes"] == 0
    assert put(client, ["a"], 7) == get(client, ["a"], 7) == [True]


def test_bad_calls_are_refused_and_hold_nothing(client):
    put(client, ["a", "b"])
    out = np.zeros((2, 1000), "u1")
    cases = [
        (
            "value 1 has 1000 bytes, but its output has 999",
            client.get,
            ["a", "b"],
            [out[0], out[1, 1:]],
        ),
        ("2 keys, but 1 values", client.put, ["a", "b"], [b""]),
        (r"pass \[key\]", client.put, "a", [b""]),
        ("str or bytes", client.lookup, [1]),
        ("contiguous and writable", client.get, ["a"], [bytes(1000)]),
        ("Python objects", client.put, ["c"], [np.array([None])]),
        ("cannot fit", client.put, ["c", "d"], [b"", bytes(MiB + 1)]),
        ("already running", lambda: Pool(MiB, address=client.address)),
        ("capacity_bytes", Pool, "1G"),
        ("for a single key", client.put, ["key"], np.ones(4)),
        ("policy", lambda: Pool(MiB, policy="best")),
    ]
    for cause, call, *arguments in cases:
        with pytest.raises(hixl.UsageError, match=cause):
            call(*arguments)
    assert not out.any() and client.stats()["pinned_bytes"] == 0
    assert "no pool is running" in str(caught(connect, "absent"))


def test_long_batches_are_split_and_lookup_stops_at_the_first_miss(client):
    keys = [str(number) for number in range(10_000)]
    assert (
        put(client, keys, 8) == get(client, keys, 8) == [True] * 10_000
        and client.lookup(keys) == 10_000
    )
    client.remove(keys[5000:5001])
    assert client.lookup(keys) == 5000 and client.lookup(["other", *keys]) == 0


@pytest.mark.parametrize("policy", ["adaptive", "lru"])
def test_a_prefix_loses_its_end_first(policy):
    with Pool(10 * KiB, policy=policy) as pool, connect(pool.address) as client:
        chain = list("abcdefghijkl")
        assert put(client, chain) == [True] * 10 + [False] * 2
        put(client, ["x", "y", "z"])
        count = client.lookup(chain)
        assert count == 7 and get(client, chain) == [True] * count + [False] * (12 - count)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from("ppgrb"), st.lists(st.integers(1, 30), max_size=6)), max_size=40
    )
)
def test_any_sequence_of_calls_gives_right_bytes_and_exact_accounts(calls):
    def size(key):
        return int(key) * 37

    with Pool(4 * KiB) as pool, connect(pool.address) as client, ExitStack() as borrows:
        borrowed = []
        for call, numbers in calls:
            keys = list(map(str, numbers))
            if call == "p":
                with suppress(kvpool.PoolFullError):
                    stored = client.put(keys, [value(key, size(key)) for key in keys], wait_s=0)
                    assert all(
                        client.lookup([key]) for key, ok in zip(keys, stored, strict=True) if ok
                    )
            elif call == "g":
                assert all(
                    get(client, [key], size(key)) == [bool(client.lookup([key]))] for key in keys
                )
            elif call == "r":
                client.remove(keys)
                assert not any(client.lookup([key]) for key in keys)
            else:
                borrowed += zip(keys, borrows.enter_context(client.borrow(keys)), strict=True)
        assert all(
            view is None or np.array_equal(view, value(key, size(key))) for key, view in borrowed
        )
        borrows.close()
        held = [key for key in map(str, range(31)) if client.lookup([key])]
        assert client.stats()["used_bytes"] == sum(-(-size(key) // 64) * 64 for key in held)


def test_threads_and_processes_that_compete_for_memory_see_only_right_bytes(
    pool, client, start_process
):
    source = """
        from tests.kvpool.test_pool import get, put
        def churn(client, seed):
            rng, hits = np.random.default_rng(seed), 0
            for _ in range(300):
                keys = [str(n) for n in rng.integers(0, 60, 4)]
                put(client, keys[:2], 50_000, wait_s=30)
                hits += sum(get(client, keys, 50_000))
            return hits
    """
    other = start_process()
    other.run(source)
    other.submit(f"churn(kvpool.connect({pool.address!r}), 0)")
    exec(textwrap.dedent(source), scope := {"np": np})
    with ThreadPoolExecutor(3) as threads:
        hits = [*threads.map(scope["churn"], [client] * 3, range(1, 4)), other.result()]
    assert min(hits) > 100 and client.stats()["evictions"] > 100
    eventually(lambda: client.stats()["pinned_bytes"] == 0)


def test_a_writer_killed_before_its_commit_leaves_a_miss_and_no_reservation(
    pool, client, start_process
):
    writer = start_process()
    writer.run("from kvpool.pool import values; values.Arrays.copy = lambda *_: time.sleep(500)")
    writer.submit(f"kvpool.connect({pool.address!r}).put(['a', 'b'], [bytes(400_000)] * 2)")
    eventually(lambda: client.stats()["pinned_bytes"] == 800_000)
    assert get(client, ["a"]) == [False] and put(client, ["b"]) == [True]
    writer.kill()
    assert put(client, ["a"], 900_000, wait_s=20) == get(client, ["a"], 900_000) == [True]


def test_a_fully_pinned_pool_names_the_pinning_process_until_it_exits(pool, client, start_process):
    put(client, ["a"], MiB)
    assert client.lookup(["a"]) == 1 and put(client, ["b"], MiB, wait_s=0) == [True]  # no pin
    holder = start_process()
    holder.run(f"(pin := kvpool.connect({pool.address!r}).borrow(['b'])).__enter__()")
    holder("os.fork() or os._exit(len(os.read(0, 1)))")  # its child must not keep the pin alive
    error = caught(put, client, ["c"], wait_s=0.05)
    assert isinstance(error, kvpool.PoolFullError) and f"process {holder.pid} (python" in str(error)
    assert "holds 1 MiB" in str(error) and list(client.stats()["holders"].values()) == [MiB]
    (timer := threading.Timer(0.1, holder.kill)).start()
    assert put(client, ["c"], wait_s=20) == [True]
    timer.join()


def test_a_borrowed_value_is_read_only_and_outlasts_its_removal_and_its_pool(pool, client):
    put(client, ["a"], 600_000)
    with client.borrow(["a", "b"]) as (view, missing):
        assert missing is None and not view.flags.writeable and client.remove(["a"]) == [True]
        assert isinstance(caught(put, client, ["c"], 600_000, wait_s=0), kvpool.PoolFullError)
        pool.close()
        assert np.array_equal(view, value("a", 600_000))


@contextmanager
def paused(server, client):
    """Only the calls to the paused pool get a short timeout. A busy machine would fail others."""
    with mock.patch.object(client._session.connect(), "_timeout_s", 0.2):
        server.pause()
        yield
        server.resume()


def test_a_lost_pool_costs_misses_until_there_is_another(start_process, caplog):
    server = start_process()
    address = server("(pool := kvpool.Pool(1 << 20)).address")
    put(client := connect(address), ["a"])
    with paused(server, client):
        assert isinstance(caught(get, client, ["a"]), hixl.WaitTimeoutError)
    assert get(client, ["b", "a"]) == [False, True] and client.stats()["pinned_bytes"] == 0
    server.kill()
    server.wait()
    assert get(client, ["a"]) == put(client, ["a"]) == [False] and client.lookup(["a"]) == 0
    assert caplog.text.count("every key misses") == 1
    with Pool(MiB, address=address):
        assert put(client, ["a"]) == get(client, ["a"]) == [True]


@pytest.mark.parametrize("frame", [b"\xc1", b"x" * 200_000], ids=len)
def test_the_pool_disconnects_a_client_after_an_invalid_frame_and_keeps_serving(
    pool, client, frame
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
        raw.connect(socket_name(pool.address))
        raw.send(frame)
        assert raw.recv(100) == b""
    assert put(client, ["a"]) == [True]


def test_an_invalid_request_is_refused(pool):
    raw = rpc.BlockingConnection(socket_name(pool.address), "the pool", 10)
    raw.call(messages.Pin(1, bytes(16)), 10)
    for request in (
        messages.Pin(2, b"odd"),
        messages.Pin(1, bytes(16)),
        messages.Commit(9),
        messages.Reserve(2, bytes(16), b"", bytes(8)),
        messages.Reserve(2, bytes(16), messages.pack([-1]), bytes(8)),
    ):
        assert isinstance(caught(raw.call, request, 10), hixl.UsageError)


def test_a_slow_disk_delays_no_other_client(tmp_path, monkeypatch):
    with Pool(MiB, disk=tmp_path / "disk", disk_bytes=MiB) as pool:
        slow, other, release = connect(pool.address), connect(pool.address), threading.Event()
        put(other, ["a"])
        # A write renames its file under the disk's lock.
        monkeypatch.setattr(os, "replace", lambda *names: release.wait(60) and os.rename(*names))
        (writer := threading.Thread(target=put, args=[slow, ["b"]])).start()
        eventually(lambda: list(tmp_path.glob("disk/*/draft-*")))
        assert get(other, ["a"]) == [True] and other.lookup(["a", "b"]) == 1
        assert writer.is_alive()
        release.set(), writer.join()
        assert get(other, ["b"]) == [True]


def test_allocating_many_pages_delays_no_other_client(monkeypatch):
    with Pool(64 * MiB) as pool, ThreadPoolExecutor() as threads:
        slow, other = connect(pool.address), connect(pool.address, timeout_s=20)
        put(other, ["a"])
        began, release = threading.Event(), threading.Event()
        monkeypatch.setattr(os, "posix_fallocate", lambda *_: began.set() or release.wait(60))
        growing = threads.submit(put, slow, ["big"], 32 * MiB)
        assert began.wait(20) and put(other, ["b"]) == get(other, ["a"]) == [True]
        release.set()
        assert growing.result() == get(other, ["big"], 32 * MiB) == [True]


def test_clients_cost_the_pool_no_threads(pool):
    before = threading.active_count()
    clients = [connect(pool.address) for _ in range(50)]
    assert clients[0].stats()["num_clients"] == 50 and threading.active_count() <= before


def test_keys_are_fixed_and_differ_wherever_the_kv_would(start_process):
    tokens = list(range(40))
    keys = prefix_keys(tokens, SPEC)
    other = start_process(PYTHONHASHSEED="7")
    other.run("from tests.kvpool.kv import SPEC")
    assert other("kvpool.prefix_keys(np.arange(47), SPEC)") == keys and len(keys) == 2
    assert keys[1].hex() == "855ed29e29ba43ea6af2db1354851ee2"
    changes = (
        {"model": "n"},
        {"dtype": "int32"},
        {"axes": kvpool.HEAD_MAJOR},
        {"tp_size": 2},
        {"block_size": 8},
    )
    variants = [
        *(prefix_keys(tokens, replace(SPEC, **change)) for change in changes),
        *(
            prefix_keys(tokens, SPEC, **{name: "x"})
            for name in ("weight_version", "adapter", "salt")
        ),
        prefix_keys([99, *tokens[1:]], SPEC),
    ]
    every = [key for chain in [keys, *variants] for key in chain]
    assert len(set(every)) == len(every)


@pytest.mark.parametrize("axes", [kvpool.TOKEN_MAJOR, kvpool.HEAD_MAJOR])
def test_blocks_are_cached_until_the_weights_change(client, axes):
    spec, tokens = replace(SPEC, axes=axes), range(50)
    (cache, blocks), whole = scattered(spec, 50), dense_kv(spec, 50)
    store(cache, blocks, whole)
    old, new = (prefix_keys(tokens, spec, weight_version=version) for version in (1, 2))
    assert client.put_blocks(old, cache, blocks, version=1) == [True] * 3
    put(client, ["other"], version=2)

    other, places = scattered(replace(spec, axes="BKL" + axes[3:]), 50, seed=5)
    assert (client.lookup(new), client.get_blocks(new, other, places)) == (0, 0)
    assert client.get_blocks(old, other, places) == 3
    assert np.array_equal(load(other, places, 48), whole[:, :, :48])
    assert client.invalidate(1) == 3 and (client.lookup(old), client.lookup(["other"])) == (0, 1)


def test_a_batch_that_fills_the_pool_by_itself_keeps_its_beginning():
    with Pool(4096 * 64) as pool:
        stored = put(connect(pool.address), list(map(str, range(5000))), 8, wait_s=0)
    assert stored == [True] * 4096 + [False] * 904


def test_a_put_gets_the_memory_that_another_thread_of_its_client_unpins(client):
    put(client, ["a"], MiB)
    with ThreadPoolExecutor(1) as threads, client.borrow(["a"]):
        waiting = threads.submit(put, client, ["b"], wait_s=20)
        time.sleep(0.1)
        assert not waiting.done()
    assert waiting.result() == [True]


def test_a_call_that_timed_out_holds_nothing(start_process):
    server = start_process()
    client = connect(server("(pool := kvpool.Pool(1 << 20)).address"))
    with paused(server, client):
        error = caught(put, client, list(map(str, range(4096))), 8)
    assert isinstance(error, hixl.WaitTimeoutError)
    # The pool answers a client in order, so it has read the put before these requests.
    eventually(lambda: client.stats()["pinned_bytes"] == client.stats()["used_bytes"] == 0)
