"""The options of the backend "npugraph_ex"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from collectives.npu.coverage import not_covered

Pass = Callable[[Any, Any, Any], object]  # gets the module, its example inputs and the config

# These choose how the card shares memory, or fuses and compiles kernels. They change no result.
_TUNING = {
    *("use_graph_pool", "reuse_graph_pool_in_same_fx", "frozen_parameter", "capture_error_mode"),
    *("static_kernel_compile", "disable_static_kernel_compile_cache", "pattern_fusion_pass"),
    *("inplace_pass", "remove_noop_ops", "remove_cat_ops", "super_kernel_optimize"),
}


@dataclass(frozen=True)
class Options:
    force_eager: bool = False
    capture_limit: int = 64
    clone_input: bool = True
    clone_output: bool = False
    input_inplace_pass: bool = True
    post_grad_custom_pre_pass: Pass | None = None
    post_grad_custom_post_pass: Pass | None = None


def parse_options(given: Mapping[str, Any] | None) -> Options:
    known, given = {field.name for field in fields(Options)}, given or {}
    for name in given:
        if name not in known and name not in _TUNING:
            raise not_covered(f"The option {name!r} of npugraph_ex")
    return Options(**{name: value for name, value in given.items() if name in known})
