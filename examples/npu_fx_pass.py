"""A custom FX pass, as it is written for TorchAir. It puts a shared expert on a second stream.

hixl run --npu examples/npu_fx_pass.py
"""

import torch
import torch_npu
import torchair
from torch import nn


class Block(nn.Module):
    def __init__(self, hidden=256):
        super().__init__()
        self.routed = nn.Linear(hidden, 2 * hidden)
        self.shared = nn.Sequential(nn.Linear(hidden, hidden), nn.GELU())

    def forward(self, x):
        return self.shared(x) + torch_npu.npu_swiglu(self.routed(x))


def shared_expert_on_a_second_stream(module, example_inputs, config):
    """Put a scope around the nodes of the submodule `shared`. Its result is awaited by itself."""
    graph = module.graph
    nodes = [node for node in graph.nodes if "shared" in str(node.meta.get("nn_module_stack"))]
    with graph.inserting_before(nodes[0]):
        graph.call_function(torch.ops.air.scope_enter.default, (["_user_stream_label"], ["shared"]))
    with graph.inserting_after(nodes[-1]):
        graph.call_function(torch.ops.air.scope_exit.default)


config = torchair.CompilerConfig()
config.post_grad_custom_pre_pass = shared_expert_on_a_second_stream
config.post_grad_custom_post_pass = lambda module, *_: print(module.graph)

model = Block().npu()
compiled = torch.compile(model, backend=torchair.get_npu_backend(compiler_config=config))
with torch.no_grad():
    for _ in range(3):
        x = torch.randn(8, 256).npu()
        torch.testing.assert_close(compiled(x), model(x))
print("the graph gives the results of eager mode")
