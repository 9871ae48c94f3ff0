"""What vLLM 0.32's CPU build lacks for expert and pipeline parallelism, over any backend."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

Method = Callable[..., Any]


@cache
def apply_workarounds() -> None:
    """Call in a worker, before it creates its model."""
    for each in vars(cpu_moe).values():
        if getattr(each, "__module__", "") == cpu_moe.__name__ and "apply" in vars(each):
            _wrap(each, "apply", _run_local_experts)
    _wrap(MoERunner, "_select_forward", _hide_experts_from_compiler)
    _wrap(CPUModelRunner, "sync_and_gather_intermediate_tensors", _take_activations)


def _wrap(cls: type, name: str, wrapper: Method) -> None:
    method = getattr(cls, name)
    setattr(cls, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))


def _run_local_experts(apply: Method, experts: Any, **given: Any) -> None:
    """The CPU kernels ignore which experts a rank has, and read past the end of its weights.

    So they get one row for each pair of a token and a local expert.
    """
    if given["expert_map"] is None:
        apply(experts, **given)
        return
    local_ids = given["expert_map"][given["topk_ids"]]
    tokens, choices = torch.nonzero((local_ids >= 0) & (given["topk_ids"] >= 0), as_tuple=True)
    output = given["output"]
    rows = output.new_empty(len(tokens), output.shape[1])
    if len(tokens):
        pairs = {
            "output": rows,
            "hidden_states": given["hidden_states"][tokens],
            "topk_ids": local_ids[tokens, choices, None].to(given["topk_ids"].dtype),
            "topk_weights": given["topk_weights"][tokens, choices, None],
            "expert_map": None,
        }
        apply(experts, **given | pairs)
    output.copy_(torch.zeros(output.shape).index_add_(0, tokens, rows.float()))


def _hide_experts_from_compiler(select: Method, runner: Any) -> Any:
    """A traced graph would keep its first step's numbers of tokens. vLLM's operators do not."""
    forward, config = select(runner), runner.moe_config
    if config.use_ep or config.dp_size > 1:
        return getattr(torch.ops.vllm, forward.__name__.removeprefix("_"))
    return forward


def _take_activations(copy: Method, runner: Any, num_tokens: int, received: Any, *rest: Any) -> Any:
    """Only the warm-up creates the buffers that they are copied to, and eager mode has none."""
    if runner.intermediate_tensors is None:
        return received[:num_tokens]
    return copy(runner, num_tokens, received, *rest)
