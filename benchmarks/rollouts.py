"""Times RL rollouts with heavy-tailed lengths: static assignment against moving the requests.

All time is real computation by two workers. Only the answers' lengths are given in advance.
"""

import statistics
import tempfile
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks.tables import table
from benchmarks.turns import in_turns
from kvpool.serving import Cluster
from kvpool.serving.request import wait_for_tail

NUM_WORKERS, NUM_BATCHES, NUM_PROMPTS, GROUP_SIZE, PROMPT_TOKENS = 2, 8, 16, 4, 16
MEDIAN_TOKENS, MAX_TOKENS = 32, 512
SIGMA_OF_PROMPTS, SIGMA_IN_GROUP = 0.8, 0.6  # of the logarithm of a length. Together they are 1
VOCAB_SIZE = 4096


class Way(NamedTuple):
    moves: bool
    tail: int  # the next batch starts when only this many answers are running


WAYS = {
    (STATIC := Way(moves=False, tail=0)): "Static",
    (OURS := Way(moves=True, tail=32)): "Consolidated",
    Way(moves=False, tail=32): "Static",
}


class Run(NamedTuple):
    seconds: float
    batch_s: float  # the mean time from a batch's start to its last token
    most_batches: int  # that have run at once
    num_moves: int


class Costs(NamedTuple):
    """A step takes `step_s`, and `token_s` more for each answer in it."""

    step_s: float
    token_s: float
    prompt_s: float


def workload():
    """The prompts as [batch, prompt, token], and the lengths as [batch, prompt, sample]."""
    random, shape = np.random.default_rng(0), (NUM_BATCHES, NUM_PROMPTS)
    medians = MEDIAN_TOKENS * random.lognormal(0, SIGMA_OF_PROMPTS, (*shape, 1))
    lengths = np.ceil(medians * random.lognormal(0, SIGMA_IN_GROUP, (*shape, GROUP_SIZE)))
    prompts = random.integers(VOCAB_SIZE, size=(*shape, PROMPT_TOKENS))
    return prompts, np.minimum(lengths, MAX_TOKENS).astype(int)


@contextmanager
def start_router():
    """The model has four layers of SmolLM2-135M's shape, with random weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": VOCAB_SIZE}
    config = LlamaConfig(num_hidden_layers=4, num_attention_heads=9, num_key_value_heads=3, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(config).save_pretrained(folder)
        with Cluster(folder, both=NUM_WORKERS, pool_bytes=0) as cluster:
            yield cluster.router


def submit(router, prompts, lengths, workers):
    """All samples of a prompt go to one worker, and the prompts go to the workers in turn."""
    options = {"temperature": 1, "stop_tokens": (), "logprobs": 0}
    return [
        router.submit(prompts[n], length, seed=seed, worker=workers[n % len(workers)], **options)
        for seed, ((n, _), length) in enumerate(np.ndenumerate(lengths))
    ]


def roll_out(router, way, prompts, lengths):
    """Returns the `Run`, and all answers."""
    router.rebalance, batches, start = way.moves, [], time.perf_counter()
    workers = everyone = [worker.name for worker in router.workers()]
    requests, most_batches = [], 0
    for batch in zip(prompts, lengths, strict=True):
        if way.moves:
            workers = router.consolidate(requests, tail=way.tail) or everyone
        else:
            wait_for_tail(requests, way.tail)
        batches.append(submit(router, *batch, workers))
        requests += batches[-1]
        num_running = sum(not all(it.finish_reason for it in each) for each in batches)
        most_batches = max(most_batches, num_running)
    answers = [request.completion().wait() for request in requests]
    seconds = time.perf_counter() - start
    batch_s = statistics.mean(max(it.times_s[-1] for it in batch) for batch in batches)
    return Run(seconds, batch_s, most_batches, sum(it.num_moves for it in requests)), answers


def measure_costs(router, prompts):
    """One worker runs 1 answer and then 16, while the other is idle."""
    router.rebalance, worker, first_s, step_s = False, router.workers()[0].name, {}, {}
    for count in (1, 16):
        requests = submit(router, prompts, np.full((count, 1), MEDIAN_TOKENS), [worker])
        wait_for_tail(requests, 0)
        first_s[count] = max(request.times_s[0] for request in requests)
        step_s[count] = np.median(np.diff(requests[0].times_s))
    token_s = (step_s[16] - step_s[1]) / 15
    return Costs(step_s[1] - token_s, token_s, (first_s[16] - first_s[1]) / 15 - token_s)


def least_times(lengths, costs):
    """By the costs: the time of static assignment, and lower bounds for any other schedule.

    The bounds are for one batch at a time, and for any number. An answer needs a step for each
    token, and at best the workers share all the work evenly.
    """
    work_s = costs.prompt_s + costs.token_s * lengths

    def static_s(worker):
        own = np.s_[:, worker::NUM_WORKERS]
        return costs.step_s * lengths[own].max((1, 2)) + work_s[own].sum((1, 2))

    def bound_s(num_steps, total_work_s):
        shared_s = (costs.step_s * num_steps + total_work_s) / NUM_WORKERS
        return np.maximum((costs.step_s + costs.token_s) * num_steps, shared_s)

    longest = lengths.max((1, 2))
    return (
        np.max([static_s(worker) for worker in range(NUM_WORKERS)], axis=0).sum(),
        bound_s(longest, work_s.sum((1, 2))).sum(),
        bound_s(longest.max(), work_s.sum()),
    )


def measure(repeats):
    (prompts, lengths), runs, costs, expected = workload(), {way: [] for way in WAYS}, [], None
    with start_router() as router:
        roll_out(router, STATIC, prompts[:1], np.minimum(lengths[:1], 8))  # to warm up
        for way in in_turns(list(WAYS), repeats):
            costs.append(measure_costs(router, prompts[0]))
            run, answers = roll_out(router, way, prompts, lengths)
            if answers != (expected := expected or answers):
                raise SystemExit(f"the tokens differ between runs, with {way}")
            runs[way].append(run)
    medians = {way: Run(*np.median(each, axis=0)) for way, each in runs.items()}
    return lengths, Costs(*np.median(costs, axis=0)), medians


def report(lengths, costs, runs, targets):
    static_s, in_turn_s, overlapped_s = least_times(lengths, costs)
    rows = []
    for way, run in runs.items():
        gain, target = runs[STATIC].seconds / run.seconds, 1.4 if way == OURS else None
        rows.append([
            WAYS[way],
            f"At {way.tail} answers left" if way.tail else "After the last answer",
            f"{run.seconds:.1f} s",
            targets.at_least("Consolidated rollouts / static ones", gain, target),
            f"{run.batch_s:.1f} s",
            f"{run.most_batches:.0f}",
            f"{run.num_moves:.0f}",
        ])  # fmt: skip
    median, p90, p99 = np.percentile(lengths, [50, 90, 99])
    heading = ["Assignment", "The next batch starts", "All batches", "Times as fast"]
    heading += ["One batch", "Batches at once", "Moves"]
    return table(heading, rows), (
        f"The {lengths.size} answers have {lengths.sum():,} tokens. Their median is {median:.0f}, "
        f"p90 is {p90:.0f}, p99 is {p99:.0f}, and the longest has {lengths.max()}.\n"
        f"A step takes {1e3 * costs.step_s:.2f} ms and {1e3 * costs.token_s:.2f} ms more for each "
        f"answer, and a prompt takes {1e3 * costs.prompt_s:.1f} ms.\n"
        f"By those costs, static assignment takes {static_s:.1f} s. "
        f"**These lengths allow at most {static_s / overlapped_s:.2f} times its speed**,\n"
        f"or {static_s / in_turn_s:.2f} times if each batch must end before the next starts."
    )
