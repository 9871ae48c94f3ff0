"""A holder that puts leases on a small cache, and two movers with another layout."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from kvpool import HEAD_MAJOR, CacheSpec, Courier, PagedCache
from soak.actor import DEADLINE_S
from soak.payloads import floats

_MOVERS = "mover 0", "mover 1"
_NUM_TOKENS = 200
_HOLDERS_SPEC = CacheSpec(num_layers=3, num_heads=4, head_size=64)
_MOVERS_SPEC = replace(_HOLDERS_SPEC, block_size=32, axes=HEAD_MAJOR)
_LEASE_S = 2 * DEADLINE_S  # a claim that comes at the last moment renews it


def cast(hold, move, transport):
    mover = partial(_play, move, _MOVERS_SPEC, 1, transport)
    holder = partial(_play, hold, _HOLDERS_SPEC, len(_MOVERS) + 2, transport)
    return {"holder": holder, **dict.fromkeys(_MOVERS, mover)}


def lender(actor, courier):
    """The blocks of an ended lease are soon another's, so a late pull would read wrong bytes."""
    leases = []
    for mover in actor.random.permutation(_MOVERS):
        with _sequence(courier.cache) as blocks:
            _store(courier.cache, blocks, serial := _new_serial(actor))
            leases.append(courier.lend(blocks, _NUM_TOKENS))
        actor.board.post(mover, [serial, leases[-1].ticket])
    for lease in leases:
        with actor.calling("lend", _LEASE_S):
            lease.wait()


def puller(actor, courier):
    serial, ticket = actor.news(actor.role)
    with _sequence(courier.cache) as blocks:
        with actor.calling("pull"), courier.claim(ticket) as claim:
            claim.pull(blocks)
        actor.verify("pull", _load(courier.cache, blocks), _kv(serial))


def receiver(actor, courier):
    """A bystander fills blocks that earlier leases had, so a late push would damage it."""
    cache, pushes = courier.cache, []
    with ExitStack() as stack:
        bystander = stack.enter_context(_sequence(cache))
        _store(cache, bystander, "bystander")
        stack.callback(lambda: actor.verify("bystander", _load(cache, bystander), _kv("bystander")))
        for mover in actor.random.permutation(_MOVERS):
            blocks, serial = stack.enter_context(_sequence(cache)), _new_serial(actor)
            pushes.append((lease := courier.expect(blocks, _NUM_TOKENS), blocks, serial))
            stack.callback(lease.abort)
            actor.board.post(mover, [serial, lease.ticket])
        for lease, blocks, serial in pushes:
            with actor.calling("expect", _LEASE_S):
                lease.wait()
            actor.verify("push", _load(cache, blocks), _kv(serial))


def pusher(actor, courier):
    serial, ticket = actor.news(actor.role)
    with _sequence(courier.cache) as blocks:
        _store(courier.cache, blocks, serial)
        # Finishing waits for the holder once more, to tell it.
        with actor.calling("push", 2 * DEADLINE_S), courier.claim(ticket) as claim:
            for layer in range(_MOVERS_SPEC.num_layers):
                claim.push(blocks, [layer])


def _play(play_round, spec, num_sequences, transport, actor):
    cache = PagedCache(spec, num_sequences * spec.blocks_for(_NUM_TOKENS))
    with Courier(cache, lease_s=DEADLINE_S, transport=transport) as courier:
        actor.repeat(
            lambda: play_round(actor, courier),
            holdings=lambda: {"blocks": cache.num_blocks - cache.num_free},
        )


@contextmanager
def _sequence(cache):
    blocks = cache.allocate(cache.spec.blocks_for(_NUM_TOKENS))
    try:
        yield blocks
    finally:
        cache.release(blocks)


def _new_serial(actor):
    return int(actor.random.integers(1 << 62))


def _kv(name):
    spec = _HOLDERS_SPEC
    return floats((spec.num_layers, 2, _NUM_TOKENS, spec.num_heads, spec.head_size), name)


def _store(cache, blocks, name):
    for layer, parts in enumerate(_kv(name)):
        cache.write(layer, blocks, 0, *parts)


def _load(cache, blocks):
    return np.array([cache.read(n, blocks, _NUM_TOKENS) for n in range(cache.spec.num_layers)])
