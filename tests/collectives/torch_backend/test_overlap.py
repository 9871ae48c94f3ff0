"""The order that the overlap pass gives to a graph. No graph here is run."""

import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives.torch import overlap, overlap_collectives

aten, functional = torch.ops.aten, torch.ops._c10d_functional


def build(program, nbytes=0):
    """Each line is a kind of node, its name, and the names of its inputs."""
    graph = torch.fx.Graph()
    nodes = {"x": graph.placeholder("x")}
    for kind, name, *inputs in map(str.split, program):
        arguments = tuple(nodes[each] for each in inputs)
        if kind == "reduce":
            started = (*arguments[:1], "sum", "0")
            start = graph.create_node(
                "call_function", functional.all_reduce.default, started, name=f"start_{name}"
            )
            start.meta["val"] = torch.empty(nbytes, dtype=torch.uint8, device="meta")
            target, arguments = functional.wait_tensor.default, (start,)
        else:
            targets = {"write": aten.add_.Tensor, "random": aten.rand_like.default}
            target = targets.get(kind, operator.add)
        nodes[name] = graph.create_node("call_function", target, arguments, name=name)
    graph.output(list(nodes.values()))
    return torch.fx.GraphModule({}, graph)


def names(module):
    return [node.name for node in module.graph.nodes][1:-1]


def reordered(program, nbytes=0):
    overlap_collectives(module := build(program, nbytes))
    module.graph.lint()
    return names(module)


def test_collectives_start_early_and_are_awaited_late():
    program = ["add a x x", "add b x x", "reduce c b", "add d c c", "add e a a", "reduce f e"]
    assert reordered(program) == ["b", "start_c", "a", "e", "start_f", "c", "d", "f"]


def test_the_memory_of_early_collectives_is_limited():
    program = ["reduce a x", "add b a a", "reduce c x", "add d b c", "reduce e x", "add f d e"]
    assert reordered(program)[:3] == ["start_a", "start_c", "start_e"]
    limited = reordered(program, overlap.MAX_REGION_BYTES // 2)
    assert limited == ["start_a", "start_c", "a", "b", "c", "d", "start_e", "e", "f"]


KINDS = st.sampled_from(["add", "add", "add", "reduce", "reduce", "random", "write"])


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(KINDS, st.integers(0, 99), st.integers(0, 99)), max_size=14))
def test_collectives_random_numbers_and_writes_keep_their_order(lines):
    program, known = [], ["x"]
    for index, (kind, *inputs) in enumerate(lines):
        program.append(" ".join([kind, f"{kind}{index}", *(known[i % len(known)] for i in inputs)]))
        known.append(f"{kind}{index}")
    before, after = names(build(program)), reordered(program)
    for kind in "start", "random":
        assert [x for x in before if x.startswith(kind)] == [x for x in after if x.startswith(kind)]
    for index, name in enumerate(before):
        if name.startswith("write"):
            assert after[index] == name and set(after[:index]) == set(before[:index])
