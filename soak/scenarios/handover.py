"""A holder that leases the blocks of a small cache, and two movers whose layout is different."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from kvpool import HEAD_MAJOR, CacheSpec, Courier, PagedCache
from soak.payloads import floats
from soak.worker import DEADLINE_S

_MOVERS = "mover 0", "mover 1"
_NUM_TOKENS = 200
_HOLDERS_SPEC = CacheSpec(num_layers=3, num_heads=4, head_size=64)
_MOVERS_SPEC = replace(_HOLDERS_SPEC, block_size=32, axes=HEAD_MAJOR)
_LEASE_S = 2 * DEADLINE_S  # a claim at the last moment renews the lease


def roles(hold, move, transport):
    mover = partial(_main, move, _MOVERS_SPEC, 1, transport)
    holder = partial(_main, hold, _HOLDERS_SPEC, len(_MOVERS) + 2, transport)
    return {"holder": holder, **dict.fromkeys(_MOVERS, mover)}


def lender(worker, courier):
    """The blocks of an ended lease are soon reused, so a late pull would read wrong bytes."""
    leases = []
    for mover in worker.random.permutation(_MOVERS):
        with _sequence(courier.cache) as blocks:
            _store(courier.cache, blocks, serial := _new_serial(worker))
            leases.append(courier.lend(blocks, _NUM_TOKENS))
        worker.store.post(mover, [serial, leases[-1].ticket])
    for lease in leases:
        with worker.calling("lend", _LEASE_S):
            lease.wait()


def puller(worker, courier):
    serial, ticket = worker.new_value(worker.role)
    with _sequence(courier.cache) as blocks:
        with worker.calling("pull"), courier.claim(ticket) as claim:
            claim.pull(blocks)
        worker.verify("pull", _load(courier.cache, blocks), _kv(serial))


def receiver(worker, courier):
    """An unrelated sequence fills the blocks of earlier leases, so a late push would damage it."""
    cache, pushes = courier.cache, []
    with ExitStack() as stack:
        unrelated = stack.enter_context(_sequence(cache))
        _store(cache, unrelated, "unrelated")
        stack.callback(
            lambda: worker.verify("unrelated", _load(cache, unrelated), _kv("unrelated"))
        )
        for mover in worker.random.permutation(_MOVERS):
            blocks, serial = stack.enter_context(_sequence(cache)), _new_serial(worker)
            pushes.append((lease := courier.expect(blocks, _NUM_TOKENS), blocks, serial))
            stack.callback(lease.abort)
            worker.store.post(mover, [serial, lease.ticket])
        for lease, blocks, serial in pushes:
            with worker.calling("expect", _LEASE_S):
                lease.wait()
            worker.verify("push", _load(cache, blocks), _kv(serial))


def pusher(worker, courier):
    serial, ticket = worker.new_value(worker.role)
    with _sequence(courier.cache) as blocks:
        _store(courier.cache, blocks, serial)
        # Finishing notifies the holder, which is a second wait.
        with worker.calling("push", 2 * DEADLINE_S), courier.claim(ticket) as claim:
            for layer in range(_MOVERS_SPEC.num_layers):
                claim.push(blocks, [layer])


def _main(run_round, spec, num_sequences, transport, worker):
    cache = PagedCache(spec, num_sequences * spec.blocks_for(_NUM_TOKENS))
    with Courier(cache, lease_s=DEADLINE_S, transport=transport) as courier:
        worker.repeat(lambda: run_round(worker, courier), lambda: _idle_usage(courier))


def _idle_usage(courier):
    """Close the connections to the holder, which the next claim opens again.

    On a busy machine, one may have ended in silence before the baseline, and then look like a leak.
    """
    for connection in list(courier._endpoint._outgoing.values()):  # noqa: SLF001
        connection.close()
    return {"blocks": courier.cache.num_blocks - courier.cache.num_free}


@contextmanager
def _sequence(cache):
    blocks = cache.allocate(cache.spec.blocks_for(_NUM_TOKENS))
    try:
        yield blocks
    finally:
        cache.release(blocks)


def _new_serial(worker):
    return int(worker.random.integers(1 << 62))


def _kv(name):
    spec = _HOLDERS_SPEC
    return floats((spec.num_layers, 2, _NUM_TOKENS, spec.num_heads, spec.head_size), name)


def _store(cache, blocks, name):
    for layer, parts in enumerate(_kv(name)):
        cache.write(layer, blocks, 0, *parts)


def _load(cache, blocks):
    return np.array([cache.read(n, blocks, _NUM_TOKENS) for n in range(cache.spec.num_layers)])
