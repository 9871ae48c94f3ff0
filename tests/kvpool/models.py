"""A slow reference for the toy model, and variants of that model with injected faults."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

from hixl import UsageError
from kvpool import Claim, Pool
from kvpool.serving import Router, Worker, toy
from tests.support import eventually

ENDLESS, FATAL, FAULTY = 253, 254, 255  # at the start of a prompt, they hang, kill or fail `Slow`


@cache
def generate(prompt, count, seed=0):
    """Decode greedily, in one process and with no KV cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(all_logits(tokens, seed)[-1].argmax()))
    return tokens[len(prompt) :]


def all_logprobs(tokens):
    logits = all_logits(list(tokens)).astype(float)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def all_logits(tokens, seed=0):
    model = toy_model(seed)
    state, positions = model.embedding[tokens], np.arange(len(tokens))
    for layer in model.layers:
        inputs, heads = toy.normalise(state), []
        queries, keys = (toy.rotate(inputs @ each, positions) for each in (layer.query, layer.key))
        values = (inputs @ layer.value).reshape(keys.shape)
        for head in range(toy.NUM_HEADS):
            scores = queries[:, head] @ keys[:, head // 2].T / toy.HEAD_SIZE**0.5
            weights = np.tril(
                np.exp(scores - np.tril(scores).max(axis=1, keepdims=True), dtype=float)
            )
            heads.append(
                (weights / weights.sum(axis=1, keepdims=True)).astype("f4") @ values[:, head // 2]
            )
        state = state + np.concatenate(heads, axis=1) @ layer.mix
        state = state + np.maximum(toy.normalise(state) @ layer.up, 0) @ layer.down
    return toy.normalise(state) @ model.unembedding


toy_model = cache(toy.Toy)


def prompt(seed, length=50):
    return tuple(np.random.default_rng(seed).integers(0, 250, length).tolist())


@contextmanager
def in_threads(models, pool_bytes=1 << 22, hand_over="pull", **options):
    """A router with a worker for each role in `models`. Threads start faster than processes."""
    with ExitStack() as stack:
        pool = stack.enter_context(Pool(pool_bytes)).address if pool_bytes else None
        threads = stack.enter_context(ThreadPoolExecutor(len(models)))
        router = stack.enter_context(Router(hand_over=hand_over))
        options = {"pool": pool, "cache_bytes": 1 << 22, **options}
        workers = [Worker(model, role, name=role, **options) for role, model in models.items()]
        running = [threads.submit(worker.run, router.descriptor) for worker in workers]
        eventually(lambda: len(router.workers()) == len(models))
        yield router
    for worker in running:
        worker.result()


class Slow(toy.Toy):
    """Slow enough for a test to act while a request runs. Some prompts make it raise or die."""

    def forward(self, cache, steps, on_layer):
        firsts = {step.tokens[0] for step in steps if len(step.tokens) > 1 and not step.start}
        if FATAL in firsts:
            die()
        if FAULTY in firsts:
            raise OSError("the cause")
        if ENDLESS in firsts and is_first_time():
            time.sleep(1000)
        time.sleep(0.25 if os.path.exists(os.environ.get("SLOWER_IF", "")) else 0.01)
        return super().forward(cache, steps, on_layer)


def fragile():
    """It cannot be loaded while the file BROKEN_IF exists."""
    if os.path.exists(os.environ["BROKEN_IF"]):
        raise UsageError("the model is broken")
    return Slow()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def is_first_time():
    """Among all the processes of a test."""
    try:
        os.mkdir(os.environ["SABOTAGE_MARK"])
    except FileExistsError:
        return False
    return True


def sabotaged():
    """Load a model, and inject the fault that SABOTAGE names into the middle of a hand-over."""
    act, move = os.environ["SABOTAGE"], Claim._move

    def move_in_halves(claim, pushes, blocks, layers, start):
        for layer in range(claim._state._cache.spec.num_layers) if layers is None else layers:
            if act == "corrupt" and pushes:
                claim._state._cache.planes(layer)[1][blocks] *= -1
            move(claim, pushes, blocks, [layer], start)
            claim.wait()
            if act == "corrupt" and not pushes:
                claim._state._cache.planes(layer)[1][blocks] *= -1
            if act != "corrupt" and layer == 1:
                kill(claim)

    def holder_pid(claim):
        ticket = claim._state._holders[0].ticket
        return int(claim._state._engine.connect(ticket.regions[0]).name.split("/")[1])

    def kill(claim):
        if not is_first_time():
            return
        victim = os.getpid() if act == "kill mover" else holder_pid(claim)
        os.kill(victim, signal.SIGKILL)
        time.sleep(0.2)

    Claim._move = move_in_halves
    if (name := os.environ["SABOTAGE_MODEL"]) == "toy":
        return Slow()
    from kvpool.serving import load_model

    return load_model(name)
