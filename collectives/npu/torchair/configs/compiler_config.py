"""`CompilerConfig`. docs/npu-graphs.md says which settings act, and which only tune a card."""

from typing import Any

from collectives.npu.coverage import missing_names, not_covered

_MODES = "max-autotune", "reduce-overhead"


class _Section:
    """Settings with their defaults. Using any other name is an error."""

    def __init__(self, path: str, **defaults: Any) -> None:
        vars(self).update(defaults, _path=path)

    def __getattr__(self, name: str) -> Any:
        missing_names(vars(self).get("_path", "CompilerConfig"))(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            raise not_covered(f"{self._path}.{name}")
        if name == "mode" and value not in _MODES:
            raise ValueError(f"mode is {value!r}, but must be {' or '.join(map(repr, _MODES))}")
        vars(self)[name] = value


class CompilerConfig(_Section):
    def __init__(self) -> None:
        aclgraph = _Section(
            "CompilerConfig.debug.aclgraph",
            static_capture_size_limit=64,
            clone_input=True,
            enable_output_clone=False,
            disable_reinplace_input_mutated_ops_pass=False,
            disable_reinplace_inplaceable_ops_pass=False,
            disable_mempool_reuse_in_same_fx=False,
        )
        super().__init__(
            "CompilerConfig",
            mode=_MODES[0],
            post_grad_custom_pre_pass=None,
            post_grad_custom_post_pass=None,
            debug=_Section("CompilerConfig.debug", run_eagerly=False, aclgraph=aclgraph),
            aclgraph_config=_Section("CompilerConfig.aclgraph_config", use_custom_pool=None),
            experimental_config=_Section(
                "CompilerConfig.experimental_config",
                frozen_parameter=False,
                tiling_schedule_optimize=False,
                topology_sorting_strategy="DFS",
                enable_view_optimize=True,
                enable_ref_data=False,
                keep_inference_input_mutations=True,
                cc_parallel_enable=False,
                memory_efficiency=False,
                remove_noop_ops=True,
                pattern_fusion_pass=True,
                jit_compile="auto",
            ),
        )
