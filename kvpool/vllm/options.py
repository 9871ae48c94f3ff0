"""The connector's options, and the models that it accepts."""

import logging
from typing import Annotated, Any

import msgspec
from vllm.v1 import kv_cache_interface as specs

from hixl.errors import UsageError

_Seconds = Annotated[float, msgspec.Meta(gt=0)]

_log = logging.getLogger("hixl")


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's `kv_connector_extra_config`. docs/vllm-kv.md describes each option."""

    pool: str | None = "default"
    tenant: str = ""
    timeout_s: _Seconds = 10.0
    weight_version: Any = ""
    weight_version_file: Any = None  # a string or a path
    listen: str = "127.0.0.1"
    lease_s: _Seconds = 30.0


def read_options(config: Any) -> Options:
    if config.kv_load_failure_policy != "recompute":
        _log.warning(
            "hixl: a failed load or hand-over will fail its request; "
            'set "kv_load_failure_policy": "recompute"'
        )
    try:
        return msgspec.convert(config.kv_connector_extra_config, Options, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"hixl's connector got a wrong option: {error}") from None


def has_only_full_attention(caches: Any) -> bool:
    first, *others = caches.kv_cache_groups
    return isinstance(first.kv_cache_spec, specs.FullAttentionSpec) and not others


def check_supported(config: Any, caches: Any) -> None:
    known = (
        specs.FullAttentionSpec,
        specs.SlidingWindowSpec,
        specs.ChunkedLocalAttentionSpec,
        specs.MambaSpec,
    )
    group_specs = [group.kv_cache_spec for group in caches.kv_cache_groups]
    for spec in group_specs:
        if not isinstance(spec, known) or hasattr(spec, "rswa_window"):
            raise UsageError(f"hixl's connector needs a model without a {type(spec).__name__}")
    # vLLM switches its own prefix cache off for these, but would still take a connector's hits.
    is_causal = group_specs and not any(getattr(each, "non_causal", False) for each in group_specs)
    if not is_causal or not config.model_config.is_prefix_caching_supported:
        raise UsageError("hixl's connector needs a model that supports prefix caching")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise UsageError("hixl's connector does not support context parallelism")
    if config.speculative_config is not None:
        raise UsageError("hixl's connector does not support speculative decoding")
