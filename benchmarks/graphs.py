"""Measures graph mode: the replay of a decode step, and the pass that overlaps collectives."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import linear, silu
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.tables import microseconds, table
from benchmarks.weights import time_in_turns
from collectives.torch import overlap_backend
from launcher import spawn

HIDDEN, NUM_HEADS, CONTEXT, NUM_LAYERS = 64, 4, 32, 4
STEPS_PER_SAMPLE = 20
NUM_BUCKETS, WIDTH = 4, 768  # of the step that overlaps


class DecodeLayer(nn.Module):
    """One token through a layer of the kind that Llama has, with a KV cache."""

    def __init__(self):
        super().__init__()
        shapes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 2)}
        for name, (rows, columns) in shapes.items():
            self.register_buffer(name, torch.randn(rows * HIDDEN, columns * HIDDEN) / HIDDEN)
        self.register_buffer("gains", torch.rand(2, HIDDEN))
        for name in "keys", "values":
            self.register_buffer(name, torch.randn(NUM_HEADS, CONTEXT, HIDDEN // NUM_HEADS))

    def normalized(self, x, index):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gains[index]

    def forward(self, x, position):
        q, k, v = linear(self.normalized(x, 0), self.qkv).view(3, NUM_HEADS, 1, -1)
        self.keys.index_copy_(1, position, k)
        self.values.index_copy_(1, position, v)
        attended = torch.bmm((torch.bmm(q, self.keys.mT) * 0.25).softmax(-1), self.values)
        x = x + linear(attended.view(1, -1), self.out)
        gate, value = linear(self.normalized(x, 1), self.up).chunk(2, -1)
        return x + linear(silu(gate) * value, self.down)


class Counter(TorchDispatchMode):
    """Counts the operators that compute something, and so no views."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        return op(*args, **(kwargs or {}))


def time_decode(repeats):
    torch.manual_seed(0)
    layers = nn.ModuleList(DecodeLayer() for _ in range(NUM_LAYERS)).npu()
    x, position = torch.randn(1, HIDDEN).npu(), torch.tensor([5]).npu()

    def decode(x, position):
        for layer in layers:
            x = layer(x, position)
        return x

    with Counter() as counter:
        expected = decode(x, position)
    with torch.inference_mode():
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            output = decode(x, position)
        compiled = torch.compile(decode, backend="npugraph_ex", fullgraph=True)
        ways = {
            "Eager": lambda: decode(x, position),
            "`NPUGraph.replay`": lambda: graph.replay() or output,
            '`torch.compile(backend="npugraph_ex")`': lambda: compiled(x, position),
        }
        for way in ways.values():
            torch.testing.assert_close(way(), expected)
        batches = {
            name: lambda way=way: [way() for _ in range(STEPS_PER_SAMPLE)]
            for name, way in ways.items()
        }
        seconds = time_in_turns(batches, 20 * repeats)
    return counter.count, {name: each / STEPS_PER_SAMPLE for name, each in seconds.items()}


def time_overlap(repeats, has_link):
    """Each bucket of gradients is computed, summed over the ranks, and then applied."""
    dist.init_process_group("hixl")
    torch.manual_seed(dist.get_rank())
    inputs = list(torch.randn(NUM_BUCKETS, 2 * WIDTH, WIDTH))

    def step(inputs, communicates=True):
        updates = []
        for x in inputs:
            gradient = x.T @ x
            if communicates:
                dist.all_reduce(gradient)
            updates.append(gradient * 0.1)
        return updates

    ways = {"computation": lambda: step(inputs, communicates=False)}
    if has_link:
        plain, overlapped = (torch.compile(step, backend=x) for x in ("aot_eager", overlap_backend))
        torch.testing.assert_close(overlapped(inputs), step(inputs))
        torch.testing.assert_close(plain(inputs), step(inputs))
        ways |= {"plain": lambda: plain(inputs), "overlapped": lambda: overlapped(inputs)}
    return time_in_turns(ways, 3 * repeats)


def measure(repeats):
    one_thread = {"OMP_NUM_THREADS": "1"}
    (decode,) = spawn(time_decode, 1, args=[repeats], env={**one_thread, "HIXL_NPU": "quiet"})
    # Cap the link so that the gradients take as long to cross it as to compute.
    alone = spawn(time_overlap, [1, 1], args=[repeats, False], env=one_thread)[0]["computation"]
    rate = round(NUM_BUCKETS * WIDTH**2 * 4 / alone / 1e6)
    cap = {"HIXL_INJECT": f"slow-link=0-1:{rate}MB/s slow-link=1-0:{rate}MB/s"}
    return decode, rate, spawn(time_overlap, [1, 1], args=[repeats, True], env=one_thread | cap)[0]


def report(results, targets):
    (num_operators, decode_s), rate, step_s = results
    eager_s, rows = decode_s["Eager"], []
    for name, seconds in decode_s.items():
        share = (
            "" if name == "Eager" else targets.under(f"{name} / eager", seconds / eager_s, 1 / 3)
        )
        rows.append([name, microseconds(seconds * 1e6), share])
    heading = [f"A decode step of {num_operators} operators", "Microseconds", "Share of eager"]
    gain = targets.at_least("The overlap pass", step_s["plain"] / step_s["overlapped"], 1.3)
    labels = {
        "computation": "Computation alone",
        "plain": "Without the pass",
        "overlapped": "With the pass",
    }
    steps = [
        [label, f"{step_s[way] * 1e3:.1f}", gain if way == "overlapped" else ""]
        for way, label in labels.items()
    ]
    link = [f"A step over a link of {rate} MB/s", "Milliseconds", "Times as fast"]
    return f"{table(heading, rows)}\n\n{table(link, steps)}"
