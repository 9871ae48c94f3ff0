"""Workers in real processes must give the same tokens as one process, also after failures."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import hixl
from hixl.base.units import KiB
from kvpool import connect, prefix_keys
from kvpool.paged.spec import decode_spec
from kvpool.serving import Cluster, Router, Worker
from kvpool.serving.steps import StepLoop
from kvpool.serving.toy import Toy
from tests.kvpool.models import FATAL, FAULTY, generate, prompt
from tests.support import MODEL, caught, eventually, fetch_model, is_gone

SLOW, SABOTAGED = "tests.kvpool.models:Slow", "tests.kvpool.models:sabotaged"


def worker(router, name):
    return next(each for each in router.workers() if each.name == name)


def assert_no_block_is_held(router):
    time.sleep(0.6)  # for each worker's next `Status`
    eventually(lambda: not any(each.used_blocks or each.num_requests for each in router.workers()))


def assert_right(requests, count):
    assert [each.result() for each in requests] == [
        generate(tuple(each.prompt), count) for each in requests
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"prefill": 2, "decode": 2},
        {"prefill": 1, "decode": 2, "hand_over": "push", "chunk_tokens": 24},
        {"prefill": 1, "decode": 1, "pool_bytes": 0, "transport": "zmq"},
        {"prefill": 1, "decode": 1, "cache_bytes": 12 * 32 * KiB, "pool_bytes": 100 * KiB},
        {"both": 2},
    ],
    ids=str,
)
def test_the_tokens_are_those_of_one_process(options, monkeypatch):
    options = dict(options)
    monkeypatch.setenv("HIXL_TRANSPORT", options.pop("transport", "auto"))
    prompts = [
        prompt(0, 64)[:length] + prompt(length, extra)
        for length in (0, 16, 64)
        for extra in (1, 2, 33)
    ]
    with Cluster("toy", **options) as cluster:
        for _ in range(2):
            assert_right(requests := [cluster.router.submit(each, 10) for each in prompts], 10)
            if "pool_bytes" not in options:  # the prompts' 8 blocks are put in the background
                eventually(lambda: connect(cluster.pool_address).stats()["num_values"] == 8)
        assert {(each.finish_reason, each.num_recomputations) for each in requests} == {
            ("length", 0)
        }
        assert (requests[-1].moved_bytes > 0) == ("both" not in options)
        if "pool_bytes" not in options:
            assert requests[-1].cached_tokens == 96
        assert_no_block_is_held(cluster.router)
        pids = [each.pid for each in cluster.router.workers()]
    assert all(map(is_gone, pids))


def test_prefixes_are_shared_through_the_pool_and_preferred_where_they_are():
    with Cluster("toy", prefill=2, decode=1) as cluster:
        router, stats = cluster.router, connect(cluster.pool_address).stats
        first = [router.submit(prompt(seed, 200), 3) for seed in (1, 2)]
        assert_right(first, 3)
        for seed in (2, 1):
            assert_right([again := router.submit(prompt(seed, 200), 3)], 3)
            assert again.cached_tokens == 192
        assert stats()["hits"] == 0  # each went to the worker that had it
        salted = router.submit(prompt(1, 200), 3, salt="tenant")
        assert salted.result() == first[0].tokens and salted.cached_tokens == 0

        router.dismiss("prefill0"), router.dismiss("prefill1")
        eventually(lambda: stats()["num_values"] == 36)  # they are put in the background
        assert_right([again := router.submit(prompt(1, 200), 3)], 3)
        assert again.cached_tokens == 192 and stats()["hits"] == 12


def sabotage(monkeypatch, tmp_path, act, model="toy"):
    for name, value in {"": act, "_MARK": tmp_path / "mark", "_MODEL": model}.items():
        monkeypatch.setenv(f"SABOTAGE{name}", str(value))


@pytest.mark.parametrize("hand_over", ["pull", "push"])
@pytest.mark.parametrize("act", ["corrupt", "kill mover", "kill holder"])
@pytest.mark.slow
def test_a_death_in_mid_transfer_changes_no_token_though_corruption_does(
    monkeypatch, tmp_path, act, hand_over
):
    sabotage(monkeypatch, tmp_path, act)
    with Cluster(SABOTAGED, prefill=1, decode=2, hand_over=hand_over, pool_bytes=0) as cluster:
        requests = [cluster.router.submit(prompt(seed), 10) for seed in range(4)]
        if act == "corrupt":
            assert all(each.result() != generate(tuple(each.prompt), 10) for each in requests)
            return
        assert_right(requests, 10)
        assert len(cluster.router.workers()) == 2 and any(
            each.num_recomputations for each in requests
        )
        assert_no_block_is_held(cluster.router)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_request_outlives_its_decoder_with_the_same_samples(monkeypatch, slower, number):
    monkeypatch.setenv("HIXL_HEARTBEAT_TIMEOUT", "3" if number == signal.SIGSTOP else "60")
    with Cluster(SLOW, prefill=1, decode=2) as cluster:
        router, options = cluster.router, {"temperature": 1, "top_p": 0.9, "seed": 3}
        expected = router.submit(prompt(0), 60, **options).result()
        assert expected != generate(prompt(0), 10) + expected[10:]
        with slower():
            request = router.submit(prompt(0), 60, **options)
            eventually(lambda: len(request.tokens) > 1)
            os.kill(pid := worker(router, request.worker).pid, number)
        assert request.result() == expected and request.num_recomputations == 1
        os.kill(pid, signal.SIGCONT)
        eventually(lambda: is_gone(pid))


@pytest.mark.parametrize("hand_over", ["pull", "push"])
@pytest.mark.slow
def test_cancelling_at_any_moment_frees_every_block(hand_over):
    with Cluster(SLOW, prefill=1, decode=2, hand_over=hand_over, rebalance=True) as cluster:
        survivor = cluster.router.submit(prompt(0), 40)
        for turn in range(30):
            requests = [cluster.router.submit(prompt(turn + extra), 3000) for extra in (0, 50)]
            time.sleep(turn * 0.003)
            for request in requests:
                request.cancel()
                assert request.finish_reason == "cancelled" and request.result() == request.tokens
        assert_right([survivor], 40)
        assert_no_block_is_held(cluster.router)


@pytest.mark.slow
def test_workers_join_switch_role_and_leave_while_requests_move_with_their_kv(slower):
    with Cluster(SLOW, prefill=1, decode=1) as cluster:
        router, added = cluster.router, cluster.add_worker("decode")
        with slower():
            requests = [router.submit(prompt(seed, 20), 80, worker="decode0") for seed in range(4)]
            eventually(lambda: all(len(each.tokens) > 1 for each in requests))
            assert router.move(requests[0], added) and not router.move(requests[0], added)
            eventually(lambda: requests[0].num_moves)
            router.set_role("prefill0", "decode")
            pid = worker(router, "decode0").pid
            router.dismiss("decode0")
            eventually(lambda: all(each.num_moves for each in requests))
        assert_right(requests, 80)
        assert [(each.num_moves, each.num_recomputations) for each in requests] == [(1, 0)] * 4
        assert {each.worker for each in requests} == {"prefill0", added}
        eventually(lambda: is_gone(pid))
        assert_no_block_is_held(router)


@pytest.mark.slow
def test_rebalancing_spreads_requests_over_the_workers(slower):
    with Cluster(SLOW, both=3, rebalance=True) as cluster:
        router = cluster.router
        with slower():
            requests = [router.submit(prompt(seed, 20), 80, worker="both0") for seed in range(6)]
            eventually(lambda: sum(each.num_moves for each in requests) >= 4)
            eventually(lambda: [each.num_requests for each in router.workers()] == [2, 2, 2])
        assert_right(requests, 80)


def test_bad_requests_are_refused_and_a_models_error_fails_only_its_own():
    with Cluster(SLOW, prefill=1, decode=1, max_requests=2) as cluster:
        router = cluster.router
        cases = [([], 1), ([256], 1), ([-1], 1), ("text", 1), ([1], 0), ([1] * 4000, 97)]
        assert all(isinstance(caught(router.submit, *case), hixl.UsageError) for case in cases)
        assert "OSError: the cause" in str(caught(router.submit([FAULTY] * 9, 5).result))

        stop = generate(prompt(0), 10)[4]
        stopping = router.submit(prompt(0), 10, stop_tokens=[stop])

        async def collect():
            return [token async for token in stopping]

        assert asyncio.run(collect())[-1] == stop and stopping.finish_reason == "stop"
        endless, _ = (router.submit([1], 4000) for _ in range(2))
        assert isinstance(caught(router.submit, [1], 1), hixl.QueueFullError)
    assert isinstance(caught(endless.result), hixl.AbortedError)


def test_a_request_can_be_polled_awaited_called_back_and_cancelled_as_a_work():
    async def wait_for(request):
        return await request

    with Cluster(SLOW, both=1) as cluster:
        router, called = cluster.router, []
        request = router.submit(prompt(0), 10)
        request.completion().add_done_callback(lambda _: called.append(request.finish_reason))
        assert asyncio.run(wait_for(request)) == generate(prompt(0), 10) == request.result()
        eventually(lambda: called == ["length"])
        assert request.completion().done() and not request.completion().cancel()

        work = (endless := router.submit([1], 4000)).completion()
        assert isinstance(caught(work.wait, 0.1), hixl.WaitTimeoutError) and not work.done()
        assert work.cancel() and not work.cancel() and endless.finish_reason == "cancelled"
        assert isinstance(caught(work.wait), hixl.AbortedError)
        assert endless.result() == endless.tokens

        assert "the cause" in str(caught(asyncio.run, wait_for(router.submit([FAULTY] * 9, 5))))
        assert_no_block_is_held(router)


def test_a_request_with_no_worker_left_waits_for_one_but_not_forever(monkeypatch):
    with Cluster(SLOW, both=1) as cluster:
        fatal = cluster.router.submit([FATAL] * 9, 1)
        eventually(lambda: not cluster.router.workers())
        fatal.cancel()
        request = cluster.router.submit(prompt(0), 10)
        cluster.add_worker("both")
        assert_right([request], 10)
        cluster.router.dismiss("both1")
        dispatcher = cluster.router._dispatcher
        dispatcher._settings = replace(dispatcher._settings, timeout_s=0.2)
        assert isinstance(caught(cluster.router.submit([1], 1).result), hixl.WaitTimeoutError)


def test_a_worker_with_other_weights_or_a_bad_model_is_refused():
    with Cluster("toy", both=1) as cluster:
        error = caught(Worker(Toy(seed=1), cache_bytes=1 << 24).run, cluster.router.descriptor)
        assert "serves weights 'seed 0', not 'seed 1'" in str(error)
    with pytest.raises(hixl.UsageError, match="cannot load the model 'absent:model'"):
        Cluster("absent:model", both=1)
    with Router() as router:
        assert "no worker has joined" in str(caught(router.submit, [1], 1))


def test_a_worker_whose_router_closes_handles_its_last_messages_first(monkeypatch):
    monkeypatch.setattr(StepLoop, "_abort", lambda *_: time.sleep(0.5))
    with ThreadPoolExecutor() as threads, Router() as router:
        running = threads.submit(Worker(Toy(), cache_bytes=1 << 24).run, router.descriptor)
        eventually(router.workers)
        router.submit([1], 1000)
        router.close()  # it aborts the request, and then dismisses the worker
        assert running.result(20) is None


def test_workers_end_with_their_clusters_process(start_process):
    owner = start_process()
    owner.run("from kvpool.serving import Cluster; cluster = Cluster('toy', prefill=1, decode=1)")
    pids = owner("[worker.pid for worker in cluster.router.workers()]")
    owner.kill()
    eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.timeout(900)
@pytest.mark.xdist_group("real model")
@pytest.mark.slow
def test_a_real_model_gives_the_same_tokens_as_transformers(monkeypatch, tmp_path):
    fetch_model()
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    story = (
        "Ann keeps bees behind the old mill, and sells their honey at the market each week. " * 2
    )
    prompts = AutoTokenizer.from_pretrained(MODEL)(
        [story + "Ann keeps", story + "She sells it at the", "Two and two"]
    ).input_ids
    module = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    expected = [
        module.generate(torch.tensor([p]), max_new_tokens=8, do_sample=False)[0, len(p) :].tolist()
        for p in prompts
    ]

    sabotage(monkeypatch, tmp_path, "kill holder", MODEL)
    (tmp_path / "mark").mkdir()  # not yet
    with Cluster(SABOTAGED, prefill=1, decode=1, cache_bytes=1 << 25) as cluster:
        router = cluster.router
        for router.hand_over in ("pull", "push"):
            requests = [router.submit(each, 8) for each in prompts]
            assert [each.result() for each in requests] == expected
        assert requests[1].cached_tokens >= 32 and not any(
            each.num_recomputations for each in requests
        )

        router.hand_over = "pull"
        (tmp_path / "mark").rmdir()
        request = router.submit(prompts[0], 8)
        assert request.result() == expected[0] and request.num_recomputations

        # The control: other bytes under the keys of a prompt that the workers have yet to see.
        spec, salted = decode_spec(router._model().spec), {"salt": ascii("control")}
        keys = prefix_keys(
            prompts[0][:-1], spec, weight_version=router._model().weight_version, **salted
        )
        noise = np.random.default_rng(0).standard_normal(
            (len(keys), spec.block_bytes // 4), "float32"
        )
        connect(cluster.pool_address).put(keys, noise)
        assert router.submit(prompts[0], 8, salt="control").result() != expected[0]


@pytest.mark.slow
def test_a_stopped_pool_delays_one_request_and_fails_none(start_process):
    server = start_process()
    with Cluster("toy", both=1, pool=server("kvpool.Pool(1 << 24).address")) as cluster:
        server.pause()
        assert_right([cluster.router.submit(prompt(seed), 3) for seed in range(20)], 3)
