"""The `torch.compile` backend: applies passes to each FX graph, and prepares its capture."""

from functools import partial
from typing import Any, NamedTuple

from collectives.npu.coverage import not_covered
from collectives.npu.graphs.in_place import update_inputs_in_place
from collectives.npu.graphs.options import Options, parse_options
from collectives.npu.graphs.runner import GraphRunner
from collectives.npu.graphs.scopes import add_scopes_for_streams
from collectives.torch.overlap import overlap_collectives


def npugraph_ex(module: Any, example_inputs: Any, mode: Any = None, options: Any = None) -> Any:
    if mode is not None:
        raise not_covered(f"The backend npugraph_ex with mode={mode!r}")
    parsed = parse_options(options)
    return compile_program(module, example_inputs, Compiler(parsed, parsed))


def compile_fx(module: Any, example_inputs: Any = None, options: Any = None) -> Any:
    """Compile one graph of ATen operators, for a program that builds its own backend."""
    parsed = parse_options(options)
    return Compiler(parsed, parsed).compile(module, example_inputs)


def compile_program(
    module: Any, example_inputs: Any, compiler: "Compiler", decompositions: Any = None
) -> Any:
    """Compile what Dynamo has traced. As on a card, only inference is captured."""
    from torch._dynamo.backends.common import aot_autograd  # slow to import

    backend = aot_autograd(
        inference_compiler=compiler.compile,
        fw_compiler=partial(compiler.compile, may_capture=False),
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )
    return backend(module, example_inputs)


class Compiler(NamedTuple):
    options: Options
    config: object  # for the program's passes
    allows_synchronization: bool = False  # a graph that cannot be captured then runs eagerly

    def compile(self, module: Any, example_inputs: Any, may_capture: bool = True) -> Any:
        from torch._functorch.aot_autograd import make_boxed_func  # slow to import

        options = self.options
        add_scopes_for_streams(module.graph)
        if options.post_grad_custom_pre_pass is not None:
            options.post_grad_custom_pre_pass(module, example_inputs, self.config)
            module.graph.lint()
        overlap_collectives(module)
        if options.input_inplace_pass:
            update_inputs_in_place(module.graph)
        if options.post_grad_custom_post_pass is not None:
            options.post_grad_custom_post_pass(module, example_inputs, self.config)
        module.graph.lint()
        module.recompile()
        if may_capture and not options.force_eager:
            return GraphRunner(module, options, self.allows_synchronization)
        return make_boxed_func(module.forward)
