"""Each public object that can be closed, with calls on it that a signal handler may interrupt.

A case is a generator. It yields the calls and the way to close. It is resumed after both have run,
and then checks that the object has really been closed.
"""

import os
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache, partial

import numpy as np

import collectives
import hixl
import kvpool
from hixl.weights import Publisher, attach, published
from kvpool.mooncake import MooncakeDistributedStore, TransferEngine
from kvpool.serving import Cluster, Router, Worker, load_model
from tests.kvpool import kv
from tests.support import caught, eventually

CASES = {}
DATA = np.arange(1 << 18)  # several batches, so that the engine's copier thread takes part
SMALL = DATA[:8].copy()


def case(function, *variants):
    for variant in variants or [()]:
        name = " ".join([function.__name__.replace("_", " "), *variant])
        CASES[name] = partial(contextmanager(function), *variant)
    return function


def variants(*each):
    return lambda function: case(function, *(tuple(text.split()) for text in each))


def fails(call, *arguments):
    """Whether the call raises one of our errors."""
    try:
        call(*arguments)
    except hixl.HixlError:
        return True
    return False


@cache
def other_engine():
    other = hixl.Engine()
    return other, other.register(hixl.current_device().array(DATA), name="data")


@variants(
    *(f"{what} {path}" for what in ("itself", "peer", "remote") for path in ("auto", "zmq")),
    "region auto",
)
def engine(what, transport):
    (other, theirs), target = other_engine(), np.zeros_like(DATA)
    with hixl.Engine(transport=transport) as own:
        remote, region = own.open(theirs.descriptor), own.register(target)
        closed = {"itself": own, "peer": remote.peer, "remote": remote, "region": region}[what]

        def calls():
            own.read(region, 0, remote, 0, DATA.nbytes, notify="done").wait()
            assert np.array_equal(target, DATA)
            own.register(SMALL).close()
            remote.peer.open("data").close()
            own.notifications()
            fails(own.receive, 0)

        yield calls, closed.close
        assert fails(lambda: own.read(region, 0, remote, 0, 8).wait())
    other.notifications()


@variants("region", "engine")
def written(what):
    """Nothing is written after the close has returned, even if the rest of it comes later."""
    (other, _), target = other_engine(), np.zeros_like(SMALL)
    with hixl.Engine() as own:
        region = own.register(target)
        remote = other.open(region.descriptor)

        def close():
            {"region": region, "engine": own}[what].close()
            assert fails(lambda: other.write(SMALL, 0, remote, 0, SMALL.nbytes).wait())

        yield lambda: own.register(SMALL).close(), close
        assert not target.any()


@case
def transfer():
    (other, theirs), target = other_engine(), np.zeros_like(DATA)
    remote = other.open(theirs.descriptor)
    read = other.read(target, 0, remote, 0, DATA.nbytes, notify="done")

    def calls():
        read.wait()
        assert np.array_equal(target, DATA)

    yield calls, read.cancel
    assert read.done()
    other.notifications()


@case
def buffer():
    device = hixl.Device(0, 1 << 20)
    made = device.array(SMALL)

    def calls():
        device.zeros(8).free()
        assert np.array_equal(made.numpy(), SMALL)
        assert np.array_equal(hixl.open_buffer(made.export()).numpy(), SMALL)

    yield calls, made.free
    assert fails(made.numpy)


@case
def stream():
    target, event, earlier = np.zeros_like(DATA), hixl.Event(), np.zeros_like(DATA)
    with hixl.Stream() as own:
        own.copy(earlier, DATA)
        recorded = [own.record()]

        def calls():
            own.record(event)
            recorded.append(event)
            own.copy(target, DATA)
            own.synchronize()
            assert np.array_equal(target, DATA)

        def close():
            own.close()
            assert np.array_equal(earlier, DATA)

        yield calls, close
        assert fails(own.copy, target, DATA)
        recorded[-1].synchronize(10)


@variants("local", "listening")
def publisher(kind):
    name = f"closing-{os.getpid()}"
    with Publisher(name, listen="127.0.0.1:0" if kind == "listening" else None) as own:
        own.publish({"w": SMALL})
        yield partial(own.publish, {"w": SMALL}), own.close
        assert fails(own.publish, {"w": SMALL})
        Publisher(name).close()


@cache
def running_publisher():
    own = Publisher(f"closing-{os.getpid()}", listen="127.0.0.1:0")
    own.publish({"w": SMALL})
    return own


@case
def weights():
    attached = attach(running_publisher().name, source=running_publisher().address)

    def calls():
        assert np.array_equal(attached["w"], SMALL)
        assert attached.newer() is None

    yield calls, attached.close
    assert fails(len, attached)
    assert running_publisher().name in [each.name for each in published()]


@case
def metrics():
    with hixl.trace.serve_metrics() as server:
        yield lambda: None, server.close
    assert isinstance(caught(urllib.request.urlopen, server.url), OSError)


@variants("close", "abort")
def communicator(how):
    with collectives.init().subgroup([0]) as comm, hixl.Stream() as on:
        layer, tokens = collectives.ExpertParallel(comm, 1), np.ones((1, 4), "float32")

        def calls():
            assert comm.all_reduce(SMALL.copy()).tolist() == SMALL.tolist()
            works = [comm.on(on).all_reduce(SMALL.copy()), comm.nonblocking.barrier()]
            works.append(layer.nonblocking.dispatch(tokens, np.zeros((1, 1), int)))
            for work in works:
                work.wait()
            comm.send(SMALL, 0)
            assert comm.recv(np.zeros_like(SMALL), 0).tolist() == SMALL.tolist()

        yield calls, getattr(comm, how)
        assert fails(comm.barrier)
        fails(on.synchronize, 10)
        assert on.done()


@variants("shutdown", "abort")
def torch_group(how):
    import torch
    import torch.distributed as dist

    import collectives.torch  # noqa: F401

    if not dist.is_initialized():
        dist.init_process_group("hixl", store=dist.HashStore(), rank=0, world_size=1)
    group, tensor = dist.new_group([0]), torch.ones(2)

    def calls():
        with suppress(dist.DistError):
            dist.all_reduce(tensor, group=group, async_op=True).wait()
            dist.all_reduce(tensor, group=group)

    yield calls, getattr(group, how)
    assert tensor.tolist() == [1, 1]
    assert caught(dist.barrier, group)
    dist.destroy_process_group(group)


@variants("itself", "client")
def pool(what):
    with kvpool.Pool(1 << 20) as own, kvpool.connect(own.address) as client:

        def calls():
            own.stats()
            client.put(["key"], [SMALL])
            if client.get(["key"], [out := np.zeros_like(SMALL)]) == [True]:
                assert np.array_equal(out, SMALL)

        yield calls, {"itself": own, "client": client}[what].close
        assert fails(client.stats)


@cache
def other_courier():
    held, blocks = kv.scattered(kv.SPEC, 20)
    kv.store(held, blocks, kv.dense_kv(kv.SPEC, 20))
    return kvpool.Courier(held), blocks


@variants("itself", "claim", "lease")
def courier(what):
    (other, theirs), (own_cache, blocks) = other_courier(), kv.scattered(kv.SPEC, 20)
    with kvpool.Courier(own_cache) as own:
        claim, lease = own.claim(other.lend(theirs, 20).ticket), own.lend(blocks, 20)

        def calls():
            own_cache.release(own_cache.allocate(1))
            own.lend(blocks, 20).abort()
            claim.pull(blocks)
            claim.finish()
            pulled.append(True)

        pulled = []
        yield calls, {"itself": own.close, "claim": claim.abort, "lease": lease.abort}[what]
        assert what == "claim" or isinstance(lease.error(), kvpool.LeaseLostError)
        assert not pulled or np.array_equal(
            kv.load(own_cache, blocks, 20), kv.dense_kv(kv.SPEC, 20)
        )


@variants("itself", "request")
def router(what):
    with Router() as own:
        worker = hixl.base.work.Promise().run_in_thread(
            partial(Worker(toy(), cache_bytes=1 << 20).run, own.descriptor), "worker"
        )
        eventually(own.workers)
        first = own.submit([1, 2, 3], 2)

        def calls():
            second = own.submit([1, 2, 3], 2)
            for each in own.workers():
                own.move(second, each.name)
            assert second.result()[: len(first.result())] == first.result()

        yield calls, {"itself": own.close, "request": first.cancel}[what]
        assert first.completion().done()
    worker.wait(10)


@cache
def toy():
    return load_model("toy")


@case
def cluster():
    with Cluster("toy", both=1, pool_bytes=1 << 20, cache_bytes=1 << 20) as own:
        yield lambda: own.router.submit([1, 2, 3], 1).result(), own.close
        assert fails(own.router.submit, [1], 1)


@case
def mooncake_engine():
    own, target = TransferEngine(), np.zeros_like(SMALL)
    own.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    addresses = target.ctypes.data, SMALL.ctypes.data, SMALL.nbytes

    def calls():
        own.register_memory(SMALL.ctypes.data, SMALL.nbytes)
        if own.transfer_sync_read(f"127.0.0.1:{own.get_rpc_port()}", *addresses) == 0:
            assert np.array_equal(target, SMALL)
        own.unregister_memory(SMALL.ctypes.data)

    yield calls, own.close
    assert own.register_memory(target.ctypes.data, target.nbytes) != 0


@case
def mooncake_store():
    own = MooncakeDistributedStore()
    assert own.setup("", master_server_addr=f"closing-{os.getpid()}") == 0

    def calls():
        own.put("key", b"value")
        assert own.get("key") in (b"value", b"")

    yield calls, own.close
    assert own.put("key", b"value") != 0
