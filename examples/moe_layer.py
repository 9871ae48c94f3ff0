"""A mixture-of-experts layer spread over the ranks, checked against the dense one.

hixl run -n 4 examples/moe_layer.py
"""

import sys

import numpy as np

import collectives

NUM_EXPERTS, TOP_K, HIDDEN, INNER = 16, 4, 256, 512


def load_expert(number):
    """A SwiGLU block, as in DeepSeek and Mixtral."""
    rng = np.random.default_rng(number)
    gate, up, down = rng.standard_normal((3, HIDDEN, INNER), np.float32) / HIDDEN**0.5
    return lambda x: (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down.T


def route(tokens):
    router = np.random.default_rng(99).standard_normal((HIDDEN, NUM_EXPERTS), np.float32)
    scores = tokens @ router / HIDDEN**0.5
    scores[:, 0] += 2  # a hot expert
    ids = np.argsort(-scores)[:, :TOP_K]
    weights = np.exp(np.take_along_axis(scores, ids, axis=1))
    return ids, weights / weights.sum(axis=1, keepdims=True)


def parallel_layer(moe, tokens, **options):
    ids, weights = route(tokens)
    routed = moe.dispatch(tokens, ids, **options)
    experts = map(load_expert, moe.local_experts)
    outputs = [expert(rows) for expert, rows in zip(experts, routed.per_expert(), strict=True)]
    return moe.combine(np.vstack([tokens[:0], *outputs]), routed, weights), len(routed.tokens)


def dense_layer(tokens):
    ids, weights = route(tokens)
    outputs = np.stack([load_expert(number)(tokens) for number in range(NUM_EXPERTS)], axis=1)
    return (np.take_along_axis(outputs, ids[..., None], axis=1) * weights[..., None]).sum(axis=1)


comm = collectives.init()
shape = 100 + 20 * comm.rank, HIDDEN
tokens = np.random.default_rng([comm.rank, 1]).standard_normal(shape, np.float32)
expected = dense_layer(tokens)

even = collectives.ExpertParallel(comm, NUM_EXPERTS)
placement = [sorted({0, *experts}) for experts in even.placement]
replicated = collectives.ExpertParallel(comm, NUM_EXPERTS, placement=placement)
for title, moe, options, tolerance in [
    ("experts in even blocks", even, {}, 1e-5),
    ("hot expert on all ranks", replicated, {}, 1e-5),
    ("and tokens sent as FP8", replicated, {"quantize": "fp8"}, 0.1),
]:
    output, num_rows = parallel_layer(moe, tokens, **options)
    error = comm.all_reduce(np.array(abs(output - expected).max() / abs(expected).max()), "max")
    loads = comm.all_gather_values(num_rows)
    if comm.rank == 0:
        print(f"{title:>23}: rows by rank {loads}, off the dense layer by {error:.0e}")
    if not error < tolerance:
        sys.exit("the error is larger than the tolerance")
