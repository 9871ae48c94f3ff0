"""The pass that updates a graph's inputs in place, such as a KV cache.

PyTorch traces `cache[i] = row` as a changed copy of the whole cache, which the graph copies back at
its end. Without this pass, each step would take time in proportion to the size of the cache.
"""

import operator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
}
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def update_inputs_in_place(graph: Any) -> None:
    for copy_back in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, update = copy_back.args[:2]
        if (
            target.op == "placeholder"
            and not copy_back.users
            and _is_safe(graph, update, copy_back)
        ):
            graph.erase_node(copy_back)
            if update.target in _IN_PLACE:
                update.target = _IN_PLACE[update.target]
                continue
            _, values, *where = update.args
            with graph.inserting_before(update):
                view = graph.call_function(_VIEW_OF[update.target], (target, *where), update.kwargs)
                graph.call_function(aten.copy_.default, (view, values))
            update.replace_all_uses_with(target)
            graph.erase_node(update)


def base_of(node: Any) -> Any:
    """The node that has allocated the memory of `node`'s result."""
    while _returns_first_argument(node):
        node = node.args[0]
    return node


def _returns_first_argument(node: Any) -> bool:
    if node.target is operator.getitem:
        return _returns_first_argument(node.args[0])
    if not isinstance(node.target, torch._ops.OpOverload) or not node.args:
        return False
    returns = node.target._schema.returns
    return node.target is aten._unsafe_view.default or bool(returns and returns[0].alias_info)


def _is_safe(graph: Any, update: Any, copy_back: Any) -> bool:
    """Nothing may need the input's old values after the update, or return its new ones."""
    target = copy_back.args[0]
    if (update.target not in _IN_PLACE and update.target not in _VIEW_OF) or update.args[
        0
    ] != target:
        return False
    nodes = list(graph.nodes)
    others = tree_leaves((update.args[1:], update.kwargs))
    needed = [each for each in others if isinstance(each, torch.fx.Node)]
    for later in nodes[nodes.index(update) + 1 :]:
        needed += later.all_input_nodes if later is not copy_back else []
    for node in nodes:  # a collective reads its input until it is waited for
        if getattr(node.target, "namespace", None) == "_c10d_functional":
            needed += node.all_input_nodes
    returned = nodes[-1].all_input_nodes
    return target not in map(base_of, needed) and update not in map(base_of, returned)
