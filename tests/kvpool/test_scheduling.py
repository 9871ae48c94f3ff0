"""What a worker's steps compute. The tests count steps, and measure no time."""

import queue
import threading
import time
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import hixl
from hixl.weights import Publisher
from kvpool import Claim, Client, Courier
from kvpool.serving import Worker
from kvpool.serving.messages import Sampling
from kvpool.serving.router import dispatcher_of
from kvpool.serving.sampling import choose
from kvpool.serving.toy import Toy
from tests.kvpool.models import (
    FAULTY,
    Slow,
    all_logits,
    all_logprobs,
    generate,
    in_threads,
    prompt,
)
from tests.support import caught, eventually

BLOCK_BYTES = Toy().spec.block_bytes


class Stepped(Toy):
    """It waits in each call, until `next`. A call is given as the start and length of each step."""

    def __init__(self, *, is_reentrant=False):
        super().__init__()
        self.is_reentrant = is_reentrant
        self._calls, self._allowed, self._is_free = queue.Queue(), threading.Semaphore(0), False

    def forward(self, cache, steps, on_layer):
        if not self._is_free:
            self._calls.put([(step.start, len(step.tokens)) for step in steps])
            assert self._allowed.acquire(timeout=20)
        return super().forward(cache, steps, on_layer)

    def current(self):
        return self._calls.get(timeout=20)

    def next(self, router):
        """Let the worker receive all that has been sent, and finish the current call."""
        synchronize(router)
        self._allowed.release()
        return self.current()

    def free(self):
        self._is_free = True
        self._allowed.release()


class OneAtATime(Slow):
    accepts_any_steps = False

    def forward(self, cache, steps, on_layer):
        assert len(steps) == 1 or {len(step.tokens) for step in steps} == {1}
        assert len({step.blocks[-1] for step in steps}) == len(steps)
        return super().forward(cache, steps, on_layer)


def synchronize(router):
    for worker, _ in dispatcher_of(router).workers():
        caught(worker.connection.call, Unknown(), 20)


class Unknown(hixl.rpc.Request[None]):
    """A worker refuses this after it has received all earlier messages."""


def assert_right(requests, count, seed=0):
    expected = [generate(tuple(each.prompt), count, seed) for each in requests]
    assert [each.result() for each in requests] == expected


def test_short_prompts_pass_a_long_one_which_goes_on_and_can_be_cancelled():
    with in_threads({"both": (model := Stepped())}, 0, chunk_tokens=32) as router:
        long = router.submit(prompt(0, 1000), 3)
        assert model.current() == [(0, 32)]
        short = [router.submit(prompt(seed, length), 3) for seed, length in enumerate((20, 9, 5))]
        assert model.next(router) == [(0, 5), (0, 9), (32, 8)]
        assert model.next(router) == [(9, 1), (5, 1), (0, 20), (40, 8)]
        assert model.next(router) == [(20, 1), (10, 1), (6, 1), (48, 32)]
        long.cancel()
        assert model.next(router) == [(21, 1)]
        model.free()
        assert_right(short, 3)


def test_short_prompts_interrupt_a_step_of_prompts_for_at_most_its_own_length():
    with in_threads({"both": (model := Stepped(is_reentrant=True))}, 0, chunk_tokens=32) as router:
        requests = [router.submit(prompt(0, 100), 2)]
        assert model.current() == [(0, 32)]
        requests += [router.submit(prompt(n, n), 2) for n in (17, 16, 12, 5)]
        assert model.next(router) == [(0, 16), (0, 12)]  # within the first call
        assert model.next(router) == [(16, 1), (12, 1), (0, 5), (0, 17), (32, 8)]
        requests.append(router.submit(prompt(1, 2), 2))  # it must not hold up those answers
        assert model.next(router) == [(17, 1), (5, 1), (0, 2), (40, 8)]
        model.free()
        assert_right(requests, 2)


@pytest.mark.parametrize("hand_over", ["pull", "push"])
def test_a_stalled_transfer_holds_up_neither_first_tokens_nor_steps(monkeypatch, hand_over):
    is_open = threading.Event()

    def stalled(method):
        return lambda *arguments, **options: is_open.wait(20) and method(*arguments, **options)

    with in_threads({"prefill": Toy(), "decode": Slow()}, hand_over=hand_over) as router:
        is_open.set()
        monkeypatch.setattr(Claim, "_move", stalled(Claim._move))
        monkeypatch.setattr(Client, "put_blocks", stalled(Client.put_blocks))
        running = router.submit(prompt(0, 9), 2000)
        eventually(lambda: len(running.tokens) > 1)
        is_open.clear()
        late = [router.submit(prompt(seed), 5) for seed in (1, 2)]
        eventually(lambda: all(each.tokens for each in late))
        count = len(running.tokens)
        eventually(lambda: len(running.tokens) > count + 10)
        assert [len(each.tokens) for each in late] == [1, 1]
        is_open.set()
        assert_right(late, 5)
        assert [(each.num_recomputations, each.moved_bytes) for each in late] == [(0, 102_400)] * 2


@pytest.mark.parametrize(
    ("roles", "options"),
    [
        (["both"], {"pool_bytes": 0}),
        (["prefill", "decode"], {"hand_over": "pull"}),
        (["prefill", "decode"], {"hand_over": "push"}),
    ],
    ids=str,
)
def test_answers_that_outgrow_the_cache_are_preempted_and_keep_their_tokens(slower, roles, options):
    models, cache_bytes = {role: OneAtATime() for role in roles}, 6 * BLOCK_BYTES
    with in_threads(models, cache_bytes=cache_bytes, chunk_tokens=20, **options) as router:
        with slower():  # so that none ends before the last has reached the decoder
            requests = [router.submit(prompt(seed, 3 + seed), 40) for seed in range(4)]
            eventually(lambda: sum(len(each.tokens) > 1 for each in requests) >= 3)
        assert_right(requests, 40)
        assert dispatcher_of(router).statistics.preemptions > 0
        assert requests[0].num_recomputations == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_moves_cancels_and_roles_on_small_caches_change_no_token(monkeypatch, seed):
    monkeypatch.setattr("kvpool.serving.steps._DEADLOCK_S", 0.3)
    random, roles, requests = np.random.default_rng(seed), ["prefill", "decode", "both"], []
    models = {role: Toy() for role in roles}
    with in_threads(models, cache_bytes=10 * BLOCK_BYTES, chunk_tokens=24) as router:
        for _ in range(60):
            tokens = prompt(random.integers(3), 100)[: random.choice([1, 17, 48, 100])]
            router.hand_over = random.choice(["pull", "push"])
            requests.append(router.submit(tokens, 30))
            time.sleep(random.uniform(0, 0.02))
            request, worker = requests[-random.integers(len(requests))], random.choice(roles)
            if (action := random.integers(8)) == 0:
                request.cancel()
            elif action == 1:
                router.set_role(worker, str(random.choice(roles)))
            else:
                router.move(request, worker)
        for request in requests:
            count = len(request.result()) if request.finish_reason == "cancelled" else 30
            assert request.result() == generate(tuple(request.prompt), 30)[:count]
        time.sleep(0.6)  # for each worker's next `Status`
        eventually(lambda: not any(each.used_blocks for each in router.workers()))


@pytest.mark.parametrize(("hand_over", "method"), [("pull", "lend"), ("push", "expect")])
def test_a_hand_over_that_cannot_start_is_recomputed(monkeypatch, hand_over, method):
    monkeypatch.setattr(Courier, method, mock.Mock(side_effect=OSError("too many open files")))
    with in_threads({"prefill": Toy(), "decode": Toy()}, hand_over=hand_over) as router:
        assert_right(requests := [router.submit(prompt(seed), 5) for seed in range(3)], 5)
        assert not any(each.moved_bytes for each in requests)


@pytest.mark.slow
def test_two_full_workers_that_wait_for_each_other_break_the_deadlock(monkeypatch):
    are_full = threading.Event()  # until then no prompt starts, so the pushes get the blocks
    monkeypatch.setattr(Client, "lookup", lambda *_: are_full.wait(20) and 0)
    monkeypatch.setattr("kvpool.serving.steps._DEADLOCK_S", 0.3)
    models = {"prefill": Toy(), "decode": Toy()}
    with in_threads(models, hand_over="push", cache_bytes=5 * BLOCK_BYTES) as router:
        first = router.submit(prompt(0), 10)
        router.set_role("prefill", "decode"), router.set_role("decode", "prefill")
        second = router.submit(prompt(1), 10)
        eventually(lambda: all(each.used_blocks for each in router.workers()))
        are_full.set()
        assert_right([first, second], 10)
        assert first.num_recomputations + second.num_recomputations > 0
        eventually(lambda: not any(each.used_blocks for each in router.workers()))


def test_an_error_of_the_model_fails_only_one_request_of_its_batch():
    class Failing(Stepped, Slow):
        pass

    with in_threads({"both": (model := Failing())}, 0) as router:
        requests = [router.submit(prompt(0), 4)]
        model.current()
        faulty, _ = router.submit([FAULTY] * 9, 4), requests.append(router.submit(prompt(1), 4))
        assert model.next(router) == [(50, 1), (0, 9), (0, 50)]
        model.free()
        assert_right(requests, 4)
        assert "the cause" in str(caught(faulty.result))


@pytest.mark.parametrize("kind", [Toy, OneAtATime])
def test_logprobs_are_the_models_also_for_a_cached_prompt(kind):
    with in_threads({"prefill": kind(), "decode": kind()}, chunk_tokens=16) as router:
        answer = router.submit(prompt(0), 4).result()
        request = router.submit(prompt(0), 4, logprobs=2, prompt_logprobs=2)
        assert request.result() == answer
    tokens = [*prompt(0), *answer]
    found = zip(request.prompt_logprobs + request.logprobs, tokens[1:], strict=True)
    for (logprobs, token), row in zip(found, all_logprobs(tokens)[:-1], strict=True):
        assert logprobs.logprob == pytest.approx(row[token], abs=1e-3)
        assert list(logprobs.top) == np.argsort(-row)[:2].tolist()


def test_penalties_and_biases_follow_their_definitions_across_a_hand_over():
    tokens, bias = list(prompt(0, 12)), {7: 4.0, 9: 4.5, prompt(0)[0]: 5.0}
    for _ in range(20):
        logits, counts = all_logits(tokens)[-1].astype(float), Counter(tokens[12:])
        for token in range(256):
            logits[token] += bias.get(token, 0)
            if token in tokens:
                logits[token] *= 1 / 1.2 if logits[token] > 0 else 1.2
            logits[token] -= 0.3 * counts[token] + 0.5 * (token in counts)
        tokens.append(int(logits.argmax()))
    penalties = {"frequency_penalty": 0.3, "presence_penalty": 0.5, "repetition_penalty": 1.2}
    with in_threads({"prefill": Toy(), "decode": Toy()}) as router:
        assert router.submit(tokens[:12], 20, logit_bias=bias, **penalties).result() == tokens[12:]


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [(0, 1, [1, 4, 2, 3]), (3, 1, [0, 4, 2, 3]), (3, 0.75, [0, 4, 0, 3]), (9, 0, [0, 1, 0, 0])],
)
def test_samples_have_the_right_distribution(top_k, top_p, expected):
    logits, sampling = np.log([0.1, 0.4, 0.2, 0.3]), Sampling(1, top_p, top_k, 0, 0, 0, 1, ())
    counts = np.bincount([choose(logits, sampling, range(n), 0) for n in range(2000)], minlength=4)
    assert np.allclose(counts / 2000, np.divide(expected, sum(expected)), atol=0.04)
    assert np.array_equal(counts > 0, np.array(expected) > 0)


def test_workers_follow_a_publisher_and_use_no_kv_of_other_weights(tmp_path, caplog):
    def versions():
        return {worker.status.published_version for worker, _ in dispatcher_of(router).workers()}

    name = str(tmp_path)[-50:]
    with in_threads({"prefill": Toy(), "decode": Slow()}, weights=name) as router:
        assert_right([router.submit(prompt(0), 5)], 5)
        with Publisher(name) as publisher:
            running = router.submit(prompt(1, 9), 2000)
            eventually(lambda: len(running.tokens) > 1)
            publisher.publish(Toy(seed=1).weights())
            eventually(lambda: versions() == {1})
            count = len(running.tokens)
            eventually(lambda: len(running.tokens) >= count + 3)
            running.cancel()
            so_far = (*running.prompt, *running.tokens[:count])
            assert running.tokens[count : count + 3] == generate(so_far, 3, seed=1)
            assert_right([router.submit(prompt(0), 5)], 5, seed=1)

            publisher.publish({"embedding": np.zeros(3)})
            eventually(lambda: caplog.text.count("the previous weights stay in use") == 2)
            assert_right([again := router.submit(prompt(0), 5)], 5, seed=1)
            assert again.cached_tokens == 48
            error = caught(Worker(Toy(), weights=name, cache_bytes=1 << 22).run, router.descriptor)
            assert isinstance(error, hixl.UsageError) and "cannot load version 2" in str(error)

        with Publisher(name) as publisher:  # the same number, for other weights
            publisher.publish(Toy(seed=2).weights(), version=1)
            expected = generate(prompt(0), 5, seed=2)
            eventually(lambda: router.submit(prompt(0), 5).result() == expected)


@pytest.mark.parametrize("hand_over", ["pull", "push"])
def test_kv_from_a_worker_with_other_weights_is_computed_again(tmp_path, hand_over):
    class Behind(Toy):
        def load_weights(self, weights):
            raise OSError("not yet")

    name = str(tmp_path)[-50:]
    models = {"prefill": Behind(), "decode": Toy()}
    with in_threads(models, hand_over=hand_over, weights=name) as router, Publisher(name) as source:
        source.publish(Toy(seed=1).weights())
        eventually(
            lambda: any(w.status.published_version for w, _ in dispatcher_of(router).workers())
        )
        first, *rest = (request := router.submit(prompt(0), 6)).result()
    assert [first] == generate(prompt(0), 1) and request.num_recomputations == 1
    assert rest == generate((*prompt(0), first), 5, seed=1)
