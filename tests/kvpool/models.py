"""A slow reference for the toy model, and variants of that model with injected faults."""

import os
import signal
import time
from functools import cache

import numpy as np

from kvpool import Claim
from kvpool.serving import toy

FATAL, FAULTY = 254, 255  # a prompt that begins with one of these kills or fails `Slow`


@cache
def generate(prompt, count):
    """Decode greedily, in one process and with no KV cache."""
    model, tokens = toy.Toy(), list(prompt)
    for _ in range(count):
        state, positions = model.embedding[tokens], np.arange(len(tokens))
        for layer in model.layers:
            inputs, heads = toy.normalise(state), []
            queries, keys = (
                toy.rotate(inputs @ each, positions) for each in (layer.query, layer.key)
            )
            values = (inputs @ layer.value).reshape(keys.shape)
            for head in range(toy.NUM_HEADS):
                scores = queries[:, head] @ keys[:, head // 2].T / toy.HEAD_SIZE**0.5
                weights = np.tril(
                    np.exp(scores - np.tril(scores).max(axis=1, keepdims=True), dtype=float)
                )
                heads.append(
                    (weights / weights.sum(axis=1, keepdims=True)).astype("f4")
                    @ values[:, head // 2]
                )
            state = state + np.concatenate(heads, axis=1) @ layer.mix
            state = state + np.maximum(toy.normalise(state) @ layer.up, 0) @ layer.down
        tokens.append(int((toy.normalise(state[-1]) @ model.unembedding).argmax()))
    return tokens[len(prompt) :]


class Slow(toy.Toy):
    """Slow enough for a test to act while a request runs. Some prompts make it raise or die."""

    def forward(self, cache, steps, on_layer):
        if len(steps[0].tokens) > 1 and steps[0].tokens[0] == FATAL:
            die()
        if len(steps[0].tokens) > 1 and steps[0].tokens[0] == FAULTY:
            raise OSError("the cause")
        time.sleep(0.01)
        return super().forward(cache, steps, on_layer)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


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
        try:
            os.mkdir(os.environ["SABOTAGE_MARK"])
        except FileExistsError:
            return
        victim = os.getpid() if act == "kill mover" else holder_pid(claim)
        os.kill(victim, signal.SIGKILL)
        time.sleep(0.2)

    Claim._move = move_in_halves
    if (name := os.environ["SABOTAGE_MODEL"]) == "toy":
        return Slow()
    from kvpool.serving import load_model

    return load_model(name)
