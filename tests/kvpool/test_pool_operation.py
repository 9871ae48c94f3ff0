"""What an operator sees of a pool: metrics, KV events and the end by SIGTERM."""

import json
import signal
import subprocess
from contextlib import ExitStack

import msgspec
import numpy as np
import pytest
import zmq

from hixl.base.units import KiB, MiB
from kvpool import BlockInfo, Pool, connect
from kvpool.keys import as_keys
from tests.hixl.test_trace import scrape
from tests.kvpool.test_pool import get, put
from tests.kvpool.test_tenants import folder  # noqa: F401
from tests.support import HIXL, caught, eventually, hixl


def test_metrics_count_keys_and_time_by_tenant_and_tier(tmp_path):
    name = 'a "tenant" \\ with {marks}'
    with Pool(2 * KiB, disk=tmp_path / "d", disk_bytes=MiB, metrics=0) as pool:
        client = connect(pool.address, tenant=name)
        put(client, ["a"]), put(client, ["b", "c"])
        assert client.lookup(["a", "b", "c", "x", "a"]) == 3 and client.contains(["y"]) == [False]
        assert get(client, ["b", "z"]) + get(client, ["a"]) == [True, False, True]
        connect(pool.address).lookup(["a"])
        samples = scrape(pool.metrics_url)

    def read(metric, tenant=name):
        chosen = [it for it in samples if it.name == metric and it.labels["tenant"] == tenant]
        return {
            (it.labels.get("operation"), it.labels.get("tier")): it.value
            for it in chosen
            if it.value
        }

    assert read("hixl_pool_keys_total", "") == {("lookup", "none"): 1}
    assert read("hixl_pool_keys_total") == {
        ("lookup", "memory"): 2,
        ("lookup", "disk"): 1,
        ("lookup", "none"): 3,
        ("get", "memory"): 1,
        ("get", "disk"): 1,
        ("get", "none"): 1,
    }
    requests = read("hixl_pool_request_seconds_count")
    assert requests == {
        ("put", "disk"): 2,
        ("lookup", "disk"): 1,
        ("lookup", "memory"): 1,
        ("get", "memory"): 1,
        ("get", "disk"): 1,
    }
    assert read("hixl_pool_request_seconds_sum").keys() == requests.keys()
    assert read("hixl_pool_tenant_evictions_total") == {(None, None): 2}


class Stored(msgspec.Struct, tag="BlockStored", forbid_unknown_fields=True):
    """The fields that vLLM 0.32 requires."""

    block_hashes: list[bytes | int]
    parent_block_hash: bytes | int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None


class Removed(msgspec.Struct, tag="BlockRemoved", forbid_unknown_fields=True):
    block_hashes: list[bytes | int]
    medium: str | None


class Router:
    """Follows a pool as a cache-aware router does: by subscription, and by replay after a gap."""

    def __init__(self, pool, stack):
        context = stack.enter_context(zmq.Context())
        self.live, self.replay = (
            stack.enter_context(context.socket(x)) for x in (zmq.SUB, zmq.DEALER)
        )
        for socket, url in zip((self.live, self.replay), pool.events_urls, strict=True):
            socket.linger, socket.rcvtimeo = 0, 20_000
            socket.connect(url)
        self.live.subscribe(b"")
        self.blocks, self.next, self.num_live = {}, 0, 0

    def catch_up(self):
        self.replay.send_multipart([b"", self.next.to_bytes(8)])
        while (message := self.replay.recv_multipart()[1:])[1] != b"\xff" * 8:
            self.apply(*message)
        return self.blocks

    def listen(self):
        while self.live.poll(0):
            self.num_live += 1
            self.apply(*self.live.recv_multipart())
        return self.blocks

    def apply(self, topic, serial, payload):
        if int.from_bytes(serial) == self.next:
            self.next += 1
            batch = tuple[float, list[Stored | Removed], int]
            for event in msgspec.msgpack.decode(payload, type=batch)[1]:
                place = topic.decode(), event.medium, *event.block_hashes
                if isinstance(event, Removed):
                    del self.blocks[place]
                else:
                    assert place not in self.blocks
                    self.blocks[place] = event


def test_a_router_can_follow_the_pools_blocks_through_its_events(tmp_path):
    options = {"disk": tmp_path / "d", "disk_bytes": 40 * KiB, "events": 0, "events_replay": 0}
    with ExitStack() as stack, Pool(3 * KiB, **options) as pool:
        router, client = Router(pool, stack), connect(pool.address, tenant="t")
        info = BlockInfo(range(7), 2, hashes=[11, 12, 2**64 - 1], parent_hash=10, lora_name="x")
        put(client, list("abc"), info=info)
        eventually(lambda: len(router.catch_up()) == 6)
        assert [it for it in router.blocks.values() if it.medium == "CPU"] == [
            Stored([11], 10, [0, 1], 2, None, "CPU", "x"),
            Stored([12], 11, [2, 3], 2, None, "CPU", "x"),
            Stored([2**64 - 1], 12, [4, 5], 2, None, "CPU", "x"),
        ]
        put(client, list("def"))
        eventually(lambda: ("t", "CPU", 11) not in router.catch_up())
        assert get(client, ["a"]) == [True]  # a block from the disk keeps its description
        eventually(lambda: ("t", "CPU", 11) in router.catch_up())
        assert router.blocks["t", "CPU", 11].token_ids == [0, 1]
        for cause, bad in (("1 tokens", BlockInfo([1], 2)), ("64 bits", BlockInfo([1], 1, ["x"]))):
            assert cause in str(caught(put, client, ["g"], info=bad))

        client.invalidate("")
        plain, rng = connect(pool.address), np.random.default_rng(0)
        for _ in range(100):
            keys = as_keys(map(str, rng.integers(20, size=2)))
            [put, get, put, lambda it, keys: it.remove(keys)][rng.integers(4)](plain, keys)
        tiers = {"CPU": pool._parts[0].store, "STORAGE": pool._parts[0].disk}
        held = {("", medium, key) for medium, it in tiers.items() for key in it.index.entries}
        eventually(lambda: router.catch_up().keys() == held)
        pool.close()
        eventually(lambda: router.listen().keys() == {it for it in held if it[1] == "STORAGE"})


@pytest.mark.parametrize("end", ["lease", pytest.param("signal", marks=pytest.mark.slow)])
def test_sigterm_lets_a_lease_and_its_get_finish(folder, end):  # noqa: F811
    main, own = str(folder / "pool.sock"), str(folder / "chat.sock")
    tenant = f"chat,quota=64K,share=32K,address={own}"
    command = [HIXL, "pool", "serve", "--address", main, "--capacity", "1M", "--tenant", tenant]
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(server.kill)
        assert b"pool at" in server.stdout.readline()
        scheduler, worker = connect(own), connect(own)
        put(worker, ["a"])
        if end == "signal":
            assert (
                "'chat': used 4 KiB, share 32 KiB, quota 64 KiB"
                in hixl("pool", "stats", main).stdout
            )
            assert json.loads(hixl("pool", "stats", own, "--json").stdout)["put_bytes"] == 1000
        lease = scheduler.lease(["a"], ttl_s=999)
        server.send_signal(signal.SIGTERM)
        eventually(lambda: scheduler.lookup(["a"]) == 0)
        assert put(worker, ["b"]) == [False] and get(worker, ["a"]) == [True]
        lease.close() if end == "lease" else server.send_signal(signal.SIGTERM)
        assert server.wait(20) == 0 and not list(folder.glob("*.sock"))


def test_a_drain_ends_at_its_timeout():
    pool = Pool(MiB)
    put(client := connect(pool.address), ["a"])
    with client.borrow(["a"]):
        assert pool.drain(0.05) is False and "closed" in str(caught(pool.stats))
