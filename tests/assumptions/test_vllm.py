"""What the connector refuses and when it shares KV, with a mock of vLLM.

`make vllm` tests the rest.
"""

import importlib
import sys
from types import SimpleNamespace as Settings
from unittest.mock import MagicMock

import pytest

import hixl

VLLM_MODULES = (
    *("", ".distributed", ".distributed.kv_transfer.kv_connector.v1", ".v1.kv_cache_interface"),
    *(".model_executor.layers.linear", ".model_executor.model_loader.reload.layerwise"),
)
REQUEST = Settings(block_hashes=[b"block"], lora_request=None)


@pytest.fixture
def package(monkeypatch):
    vllm = MagicMock(FullAttentionSpec=Settings)
    vllm.base.KVConnectorBase_V1 = vllm.base.KVConnectorMetadata = object
    vllm.base.KVConnectorWorkerMetadata = object
    for name in VLLM_MODULES:
        monkeypatch.setitem(sys.modules, f"vllm{name}", vllm)
    yield importlib.import_module("kvpool.vllm")
    for name in [name for name in sys.modules if name.startswith("kvpool.vllm")]:
        del sys.modules[name]


def admit(keys, *identities, request=REQUEST):
    """Let a request enter an empty cache, as vLLM's scheduler does, and return its keys."""
    assert keys.must_wait(is_cache_empty=True) and keys.take_query() and not keys.take_query()
    keys.on_identities(keys.num_resets, dict(enumerate(identities)))
    assert not keys.must_wait(is_cache_empty=True)
    keys.on_allocation()
    return keys.of_request(request, 0, 1)


def test_the_keys_follow_the_weights_of_every_worker(package):
    keys = package.keys.InstanceKeys(2, "", None)
    first = admit(keys, "a", "b")
    assert first and admit(keys, "a", "c") not in ([], first) and admit(keys, "a", "b") == first
    assert admit(keys, "a", "") == [] == admit(keys, "a")


def test_nothing_is_shared_from_an_update_until_the_cache_is_empty(package, caplog):
    keys = package.keys.InstanceKeys(1, "", None)
    old = admit(keys, "old")
    keys.on_identities(0, {0: ""})
    assert not keys.must_wait(is_cache_empty=False) and keys.of_request(REQUEST, 0, 1) == []
    assert "no KV is shared" in caplog.text
    keys.reset()
    keys.on_identities(0, {0: "old"})  # an answer that was on its way
    assert not keys.must_wait(is_cache_empty=False) and keys.of_request(REQUEST, 0, 1) == []
    assert admit(keys, "new") not in ([], old)


def test_the_version_file_is_read_after_the_update_that_follows_a_reset(package, tmp_path):
    (file := tmp_path / "version").write_text("1\n")
    keys = package.keys.InstanceKeys(1, "", str(file))
    first = admit(keys, "a")
    keys.reset(), file.unlink()
    assert admit(keys, "a") == []
    file.write_text("2\n")
    assert admit(keys, "a") not in ([], first) and keys.version == "2"


def test_an_adapter_is_shared_only_under_a_version_that_no_reset_has_outdated(package):
    request = Settings(block_hashes=[b"block"], lora_request="adapter")
    assert not admit(package.keys.InstanceKeys(1, "", None), "a", request=request)
    keys = package.keys.InstanceKeys(1, "1", None)
    assert admit(keys, "a", request=request)
    keys.reset()
    assert not admit(keys, "a", request=request)


@pytest.mark.parametrize(
    "change",
    [{"non_causal": True}, {"rswa_window": 128}, {"is_prefix_caching_supported": False}],
    ids=str,
)
def test_a_model_that_does_not_support_prefix_caching_is_refused(package, change):
    check = package.connector._check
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
