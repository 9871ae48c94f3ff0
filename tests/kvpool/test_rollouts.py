"""Pauses, weight updates during an answer, and consolidating the tail of a batch."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import hixl
from hixl.weights import Publisher
from kvpool import Pool, connect
from kvpool.serving import Cluster, toy
from kvpool.serving.router import dispatcher_of
from tests.kvpool.models import Slow, generate, in_threads, prompt, toy_model
from tests.kvpool.test_scheduling import BLOCK_BYTES, synchronize
from tests.support import caught, eventually


class Gated(toy.Toy):
    """It waits before it decodes the token at `position`, until `opened` is set."""

    def __init__(self, position):
        super().__init__()
        self.position, self.reached, self.opened = position, threading.Event(), threading.Event()

    def forward(self, cache, steps, on_layer):
        if any(step.start == self.position for step in steps):
            self.reached.set()
            assert self.opened.wait(20)
        return super().forward(cache, steps, on_layer)


@contextmanager
def paused_at_gate(router, model):
    """Pause just after the step at the model's gate."""
    assert model.reached.wait(20)
    dispatcher_of(router).pause()  # it does not wait for the step
    synchronize(router)
    model.opened.set()
    router.pause()
    yield
    router.resume()


def logprobs_after_each(tokens, seeds):
    """One token at a time, in one process. Token `i` and its KV use the weights of `seeds[i]`."""
    rows, kv = [], [([], []) for _ in range(toy.NUM_LAYERS)]
    for position, (token, seed) in enumerate(zip(tokens, seeds, strict=True)):
        model, at = toy_model(seed), np.array([position])
        state = model.embedding[[token]]
        for layer, (keys, values) in zip(model.layers, kv, strict=True):
            inputs = toy.normalise(state)
            keys.append(toy.rotate(inputs @ layer.key, at)[0].repeat(2, axis=0))
            values.append((inputs @ layer.value).reshape(2, -1).repeat(2, axis=0))
            scores = np.einsum("hd,thd->ht", toy.rotate(inputs @ layer.query, at)[0], keys)
            weights = np.exp(log_softmax(scores / toy.HEAD_SIZE**0.5))
            state = state + np.einsum("ht,thd->hd", weights, values).reshape(1, -1) @ layer.mix
            state = state + np.maximum(toy.normalise(state) @ layer.up, 0) @ layer.down
        rows.append(log_softmax(toy.normalise(state) @ model.unembedding)[0])
    return np.array(rows)


def log_softmax(rows):
    return rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)


def follows(request, *, stale):
    """For each token, whether it and its log probability are the reference's.

    Version `n` has the weights of seed `n`. With `stale`, KV stays as it was first computed.
    """
    tokens, start = [*request.prompt, *request.result()][:-1], len(request.prompt) - 1
    seeds = [version or 0 for version in request.weight_versions]
    if stale:
        rows = logprobs_after_each(tokens, seeds[:1] * start + seeds)[start:]
    else:
        whole = {seed: logprobs_after_each(tokens, [seed] * len(tokens)) for seed in set(seeds)}
        rows = [whole[seed][start + index] for index, seed in enumerate(seeds)]
    return [
        bool(np.allclose([row.max(), found.logprob], row[token], rtol=0, atol=5e-3))
        for row, token, found in zip(rows, request.tokens, request.logprobs, strict=True)
    ]


def update(publisher, version, readers):
    publisher.publish(toy_model(version).weights(), version=version)
    publisher.wait_for_readers(readers, timeout_s=20)


@pytest.fixture
def name(tmp_path):
    return str(tmp_path)[-50:]


def test_a_paused_answer_keeps_or_recomputes_its_kv_and_records_each_tokens_version(name):
    models = {"both": Gated(20), "decode": Gated(36)}
    with Publisher(name) as publisher, in_threads(models, weights=name) as router:
        router.pause()  # so that they start in one step. Their prompts are too short for a lookup
        kept, moved, recomputed = (
            router.submit(prompt(0, 16), 30, worker="both", logprobs=0, keep_stale_kv=keeps)
            for keeps in (True, True, False)
        )
        router.resume()
        with paused_at_gate(router, models["both"]):
            update(publisher, 1, list(models))
            assert router.move(moved, "decode")
            late = router.submit(prompt(0, 20), 5, worker="both", logprobs=0, keep_stale_kv=True)
            assert [len(each.tokens) for each in (kept, moved, recomputed, late)] == [6, 6, 6, 0]
        for request in (kept, recomputed, late):
            request.result()
        with paused_at_gate(router, models["decode"]):
            update(publisher, 2, list(models))
            assert router.move(moved, "both")
        moved.result()

        assert kept.weight_versions == recomputed.weight_versions == [None] * 6 + [1] * 24
        assert moved.weight_versions == [None] * 6 + [1] * 16 + [2] * 8
        assert all(follows(kept, stale=True)) and all(follows(moved, stale=True))
        assert all(follows(recomputed, stale=False)) and kept.tokens[6:] != recomputed.tokens[6:]
        assert late.weight_versions == [1] * 5 and all(follows(late, stale=False))
        assert [each.num_recomputations for each in (kept, moved, recomputed)] == [0, 0, 1]

        again = router.submit([*moved.prompt, *moved.tokens], 3, worker="both", logprobs=0)
        assert all(follows(again, stale=False)) and again.cached_tokens == 0


@pytest.mark.slow
def test_a_publisher_removes_old_kv_from_the_pool_and_learns_why_a_version_does_not_fit(name):
    with (
        Pool(1 << 22) as pool,
        connect(pool.address) as client,
        Publisher(name, pool=client) as publisher,
        in_threads({"both": toy.Toy()}, 0, pool=pool.address, weights=name) as router,
    ):
        update(publisher, 1, ["both"])
        router.submit(prompt(0, 20), 1).result()
        eventually(lambda: client.stats()["num_values"] == 1)
        update(publisher, 2, ["both"])
        assert client.stats()["num_values"] == 0

        publisher.publish({"embedding": np.zeros(3)})
        error = caught(publisher.wait_for_readers, ["both"])
        assert isinstance(error, hixl.MismatchError) and "needs 'embedding'" in str(error)


def test_stale_kv_is_not_cached_at_a_preemption_even_if_the_first_weights_return(name):
    models = {"both": Gated(20), "decode": Gated(30)}
    with (
        Publisher(name) as publisher,
        in_threads(models, weights=name, cache_bytes=6 * BLOCK_BYTES) as router,
    ):
        update(publisher, 1, list(models))
        router.pause()
        requests = older, newer = [
            router.submit(prompt(seed, 10), count, worker="both", logprobs=0, keep_stale_kv=True)
            for seed, count in enumerate((40, 50))
        ]
        router.resume()
        with paused_at_gate(router, model := models["both"]):
            update(publisher, 2, list(models))
            model.position = 30
            model.reached.clear(), model.opened.clear()
        with paused_at_gate(router, model):
            publisher.publish(toy_model(1).weights())
            publisher.wait_for_readers(list(models), timeout_s=20)
        for request in requests:
            request.result()
            request.weight_versions[:] = [1 if n == 3 else n for n in request.weight_versions]
    # Each has 3 blocks when it needs a fourth, for its 40th token.
    assert all(follows(older, stale=True)) and newer.num_recomputations == 1
    assert all(follows(newer, stale=True)[:39]) and all(follows(newer, stale=False)[39:])


@pytest.mark.slow
def test_stale_kv_is_computed_again_where_the_model_depends_on_the_length(name):
    class Switching(Gated):
        def for_length(self, num_tokens):
            return self if num_tokens <= 20 else toy_model(5)

    with (
        Publisher(name) as publisher,
        in_threads({"both": (model := Switching(12))}, weights=name) as router,
    ):
        request = router.submit(prompt(0, 10), 15, keep_stale_kv=True)
        with paused_at_gate(router, model):
            update(publisher, 1, ["both"])
        assert request.result()[11:] == generate((*request.prompt, *request.tokens[:11]), 4, 5)
        assert request.num_recomputations == 1


@pytest.mark.slow
def test_amid_random_updates_moves_and_stale_kv_others_get_their_versions_tokens(name, monkeypatch):
    monkeypatch.setattr("kvpool.serving.steps._DEADLOCK_S", 0.3)
    random, roles, requests = np.random.default_rng(0), ["prefill", "decode", "both"], []
    models, options = {role: Slow() for role in roles}, {"cache_bytes": 12 * BLOCK_BYTES}
    with Publisher(name) as publisher, in_threads(models, weights=name, **options) as router:
        for turn in range(40):
            tokens = prompt(random.integers(2))[: random.choice([1, 17, 49])]
            router.hand_over = random.choice(["pull", "push"])
            requests.append(router.submit(tokens, 20, logprobs=0, keep_stale_kv=turn % 2 == 1))
            time.sleep(random.uniform(0, 0.05))
            if (action := random.integers(8)) == 0:
                router.pause()
            elif action == 1:
                router.consolidate(requests)
            elif action == 2:
                publisher.publish(toy_model(publisher.version + 1).weights())
            else:
                router.move(requests[-1 - random.integers(turn + 1) % 4], random.choice(roles))
                router.resume()
        router.resume()
        assert all(len(each.result()) == 20 for each in requests)
        eventually(lambda: not any(each.used_blocks for each in router.workers()))
    assert all(all(follows(each, stale=False)) for each in requests[::2])
    kept = [each for each in requests[1::2] if not each.num_recomputations]
    assert all(all(follows(each, stale=True)) for each in kept)


@contextmanager
def three_decoders(**options):
    """They wait at the 25th token of any sequence, until the function that it yields is called."""
    models = {role: Gated(24) for role in ("prefill", "decode", "both")}
    with in_threads(models, 0, **options) as router:
        router.set_role("prefill", "both")
        yield router, lambda: [model.opened.set() for model in models.values()]


def test_a_tail_moves_together_with_its_kv_and_the_next_batch_goes_to_the_freed_workers():
    with three_decoders() as (router, open_gates):
        places = {"prefill": [2, 30], "decode": [3, 30, 31], "both": [4, 4, 32]}
        router.pause()
        batch = [
            router.submit(prompt(count, 20), count, worker=worker)
            for worker, counts in places.items()
            for count in counts
        ]
        router.resume()
        assert sorted(freed := router.consolidate(batch, tail=4)) == ["both", "prefill"]
        tail = [each for each in batch if each.finish_reason is None]
        assert [each.worker for each in tail] == ["decode"] * 4

        following = [router.submit(prompt(seed, 20), 8) for seed in range(2)]
        dispatcher_of(router).check(rebalances=True)
        assert sorted(each.worker for each in following) == sorted(freed)
        assert [each.worker for each in tail] == ["decode"] * 4
        open_gates()
        counts = [count for each in places.values() for count in each] + [8, 8]
        for request, count in zip(batch + following, counts, strict=True):
            assert request.result() == generate(tuple(request.prompt), count)
        assert [each.num_moves for each in tail] == [1, 0, 0, 1]
        assert [bool(each.moved_bytes) for each in tail] == [True, False, False, True]
        assert not any(each.num_recomputations for each in batch)
        assert len(router.consolidate(batch, tail=0)) == 3


@pytest.mark.slow
def test_tails_share_a_worker_until_half_of_its_cache_is_full():
    with three_decoders(cache_bytes=12 * BLOCK_BYTES) as (router, open_gates):
        open_gates()
        router.pause()
        names = ["both", "decode", "prefill", "prefill"]
        requests = [router.submit(prompt(n, 20), 9, worker=names[n]) for n in range(4)]
        assert sorted(router.consolidate(requests[:1])) == ["decode", "prefill"]
        assert sorted(router.consolidate(requests[1:3])) == ["decode", "prefill"]
        assert router.consolidate(requests[3:]) == ["decode"]
        assert [each.worker for each in requests] == ["both", "both", "both", "prefill"]
        router.dismiss("decode"), router.dismiss("both")
        router.resume()
        assert [each.result() for each in requests] == [
            generate(prompt(n, 20), 9) for n in range(4)
        ]

        for call in (
            lambda: router.consolidate(requests[0].tokens),
            lambda: router.consolidate(None),
            lambda: router.consolidate(requests, tail=-1),
            lambda: router.consolidate(requests, num_workers=0),
            lambda: router.submit([1], 1, keep_stale_kv="no"),
        ):
            assert isinstance(caught(call), hixl.UsageError)
    assert "is closed" in str(caught(router.pause))


@pytest.mark.slow
def test_a_pause_outlasts_the_timeout_and_a_worker_and_holds_for_a_new_one():
    with Cluster("tests.kvpool.models:Slow", both=1) as cluster:
        router, dispatcher = cluster.router, dispatcher_of(cluster.router)
        request = router.submit(prompt(0), 2000)
        next(iter(request))
        os.kill(router.workers()[0].pid, signal.SIGKILL)
        router.pause()
        count, settings = len(request.tokens), dispatcher._settings
        cluster.add_worker("both")
        dispatcher._settings = replace(settings, timeout_s=0.1)
        time.sleep(0.5)
        dispatcher._settings = settings
        assert (len(request.tokens), request.finish_reason) == (count, None)
        router.resume()
        eventually(lambda: len(request.tokens) >= count + 5)
        assert request.tokens[: count + 5] == generate(prompt(0), count + 5)
