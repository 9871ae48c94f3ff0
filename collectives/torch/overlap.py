"""An FX pass that starts collectives early and waits for them late."""

import heapq
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

# The most that the collectives of one region may return. It limits the memory that the pass adds.
MAX_REGION_BYTES = 256 << 20

Node = Any


def overlap_collectives(module: Any) -> None:
    """Reorder a graph in place, so that its collectives run during independent computation.

    Each functional collective moves to just after the nodes that compute its input. Each wait for
    one moves after all nodes that can run without it. Collectives keep their order, and so do
    random operators. No node moves past one that has a side effect, such as an in-place operator.

    Args:
        module: A `torch.fx.GraphModule` of ATen operators, as `make_fx` or AOTAutograd traces it.
    """
    for region in list(_regions(module.graph)):
        if any(map(_is_wait, region)):
            following = region[-1].next
            for node in _reordered(region):
                following.prepend(node)
    module.recompile()


def overlap_backend(module: Any, example_inputs: Any) -> Any:
    """A backend for `torch.compile` that applies `overlap_collectives`, and generates no code.

    It works on any device, and on both the forward and the backward pass.

    Args:
        module: The graph that `torch.compile` has traced.
        example_inputs: Inputs of that graph.

    Returns:
        A function that runs the reordered graph.
    """
    from torch._dynamo.backends.common import aot_autograd  # these two are slow to import
    from torch._functorch.aot_autograd import make_boxed_func

    def reorder(traced: Any, _: Any) -> Any:
        overlap_collectives(traced)
        return make_boxed_func(traced.forward)

    return aot_autograd(fw_compiler=reorder, keep_inference_input_mutations=True)(
        module, example_inputs
    )


def _regions(graph: Any) -> Iterator[list[Node]]:
    """Runs of nodes within which any order gives the same results, if it follows the data."""
    region: list[Node] = []
    nbytes = 0
    for node in graph.nodes:
        added = _nbytes(node) if _is_collective(node) else 0
        if (is_fixed := _is_fixed(node)) or (nbytes and nbytes + added > MAX_REGION_BYTES):
            yield region
            region, nbytes = [], 0
        if not is_fixed:
            region.append(node)
            nbytes += added


def _reordered(region: list[Node]) -> Iterator[Node]:
    position = {node: index for index, node in enumerate(region)}
    followers = {node: {user for user in node.users if user in position} for node in region}
    for is_in_chain in (_may_communicate, _is_random):
        for earlier, later in pairwise(filter(is_in_chain, region)):
            followers[earlier].add(later)

    # A node is as urgent as the first collective that needs it.
    urgency: dict[Node, int] = {}
    num_missing = dict.fromkeys(region, 0)
    for node in reversed(region):
        own = position[node] if _is_collective(node) else len(region)
        urgency[node] = min([own, *(urgency[each] for each in followers[node])])
        for each in followers[node]:
            num_missing[each] += 1

    def priority(node: Node) -> tuple[bool, int, int]:
        return _is_wait(node), urgency[node], position[node]

    ready = sorted(priority(node) for node in region if not num_missing[node])
    while ready:
        yield (node := region[heapq.heappop(ready)[-1]])
        for each in followers[node]:
            num_missing[each] -= 1
            if not num_missing[each]:
                heapq.heappush(ready, priority(each))


def _is_operator(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)  # noqa: SLF001  (has no public name)


def _is_wait(node: Node) -> bool:
    return _is_operator(node) and node.target.name() == "_c10d_functional::wait_tensor"


def _is_collective(node: Node) -> bool:
    is_functional = _is_operator(node) and node.target.namespace == "_c10d_functional"
    return is_functional and not _is_wait(node)


def _may_communicate(node: Node) -> bool:
    """Only PyTorch's own operators are known not to."""
    if _is_operator(node):
        return node.target.namespace not in ("aten", "prims") and not _is_wait(node)
    return getattr(node.target, "__module__", None) not in ("_operator", "math", "torch")


def _is_random(node: Node) -> bool:
    return _is_operator(node) and torch.Tag.nondeterministic_seeded in node.target.tags


def _is_fixed(node: Node) -> bool:
    if node.op == "get_attr" or _is_wait(node):
        return False
    if node.op != "call_function" or (_is_operator(node) and node.target.namespace == "c10d"):
        return True
    return bool(node.is_impure(impure_random=False))


def _nbytes(node: Node) -> int:
    """The size of the node's result. A symbolic length counts as it was in the example."""
    value = node.meta.get("val")
    tensors = value if isinstance(value, list | tuple) else [value]
    counts = [(each.numel(), each.itemsize) for each in tensors if torch.is_tensor(each)]
    return sum((n if isinstance(n, int) else n.node.hint or 0) * size for n, size in counts)
