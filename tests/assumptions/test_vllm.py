"""Which models the connector refuses, with a mock of vLLM. `make vllm` tests the rest."""

import runpy
import sys
from types import SimpleNamespace as Settings
from unittest.mock import MagicMock

import pytest

import hixl


@pytest.fixture
def check(monkeypatch):
    vllm = MagicMock(FullAttentionSpec=Settings)
    vllm.base.KVConnectorBase_V1 = vllm.base.KVConnectorMetadata = object
    for name in ("", ".distributed", ".distributed.kv_transfer.kv_connector.v1"):
        monkeypatch.setitem(sys.modules, f"vllm{name}", vllm)
    monkeypatch.setitem(sys.modules, "vllm.v1.kv_cache_interface", vllm)
    return runpy.run_module("kvpool.vllm")["_check"]


@pytest.mark.parametrize(
    "change",
    [{"non_causal": True}, {"rswa_window": 128}, {"is_prefix_caching_supported": False}],
    ids=str,
)
def test_a_model_that_does_not_support_prefix_caching_is_refused(check, change):
    every = Settings(non_causal=False, is_prefix_caching_supported=True)
    vars(every).update(
        dict.fromkeys(("model_config", "parallel_config"), every),
        kv_transfer_config=Settings(kv_load_failure_policy="recompute"),
        speculative_config=None,
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    )
    caches = Settings(kv_cache_groups=[Settings(kv_cache_spec=every)])
    check(every, caches, {})
    vars(every).update(change)
    with pytest.raises(hixl.UsageError, match="needs a model"):
        check(every, caches, {})
