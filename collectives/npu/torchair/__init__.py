"""The stand-in for `torchair`, which compiles a program into graphs for the NPU."""

from typing import Any

import torch as torch  # first, because it loads the device

from collectives.npu.coverage import missing_names
from collectives.npu.graphs.compiled import Compiler, compile_program
from collectives.npu.graphs.options import Options
from collectives.npu.torchair import ops as ops
from collectives.npu.torchair import scope as scope
from collectives.npu.torchair.configs.compiler_config import CompilerConfig as CompilerConfig
from collectives.npu.torchair.core.utils import logger as logger

__getattr__ = missing_names("torchair")


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: Any = None
) -> Any:
    """A backend for `torch.compile`."""
    config = compiler_config or CompilerConfig()

    def backend(module: Any, example_inputs: Any) -> Any:
        return compile_program(module, example_inputs, _compiler(config), custom_decompositions)

    return backend


def get_compiler(compiler_config: CompilerConfig | None = None) -> Any:
    """A compiler of one graph of ATen operators, for a program that builds its own backend."""
    return _compiler(compiler_config or CompilerConfig()).compile


def patch_for_hcom() -> None:
    """Nothing is left to do: PyTorch traces collectives by itself."""


def _compiler(config: CompilerConfig) -> Compiler:
    """In the mode "max-autotune", each call has new outputs, and shapes may depend on data."""
    is_engine, aclgraph = config.mode == "max-autotune", config.debug.aclgraph
    options = Options(
        force_eager=config.debug.run_eagerly,
        capture_limit=aclgraph.static_capture_size_limit,
        clone_input=aclgraph.clone_input,
        clone_output=is_engine or aclgraph.enable_output_clone,
        input_inplace_pass=not aclgraph.disable_reinplace_input_mutated_ops_pass,
        post_grad_custom_pre_pass=config.post_grad_custom_pre_pass,
        post_grad_custom_post_pass=config.post_grad_custom_post_pass,
    )
    return Compiler(options, config, allows_synchronization=is_engine)
