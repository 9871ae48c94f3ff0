"""What the connector refuses and when it shares KV, with a mock of vLLM.

`make vllm` tests the rest.
"""

import importlib
import sys
import threading
from contextlib import closing
from types import SimpleNamespace as Settings
from unittest.mock import MagicMock

import numpy as np
import pytest

import hixl
import kvpool
from tests.kvpool.kv import SPEC, dense_kv, load, store
from tests.support import OtherProcess, eventually

REQUEST = Settings(lora_request=None)


@pytest.fixture
def package(vllm):
    for name in "FullAttention", "SlidingWindow", "ChunkedLocalAttention", "Mamba":
        setattr(vllm.kv_cache_interface, f"{name}Spec", Settings)
    vllm.MambaSpec = type("MambaSpec", (), {})
    vllm.base.KVConnectorMetadata = vllm.base.KVConnectorWorkerMetadata = object
    vllm.base.KVConnectorBase_V1, vllm.base.SupportsHMA = Settings, object
    return importlib.import_module("kvpool.vllm")


def instance(package, num_workers=1, **chosen):
    options = package.options.Options(**{"pool": None, **chosen})
    return package.keys.InstanceKeys(
        num_workers, options, package.background.BackgroundPool(options)
    )


def answers(*weights, checkpoint=""):
    info = sys.modules["kvpool.vllm.plan"].WorkerInfo
    return {n: info(each, checkpoint, [[b"head"]], b"") for n, each in enumerate(weights)}


def admit(keys, *weights, request=REQUEST, **more):
    """Let a request enter an empty cache, as vLLM's scheduler does. Return its root, if any."""
    assert keys.must_wait(is_cache_empty=True) and keys.take_query() and not keys.take_query()
    assert keys.roots_for(request) == []  # vLLM admits some requests without waiting
    keys.on_identities(keys.num_resets, answers(*weights, **more))
    assert not keys.must_wait(is_cache_empty=True)
    keys.on_allocation()
    return keys.roots_for(request)[:1]


def test_the_keys_follow_the_weights_of_every_worker(package):
    keys = instance(package, 2)
    first = admit(keys, "a", "b")
    assert first and admit(keys, "a", "c") not in ([], first) and admit(keys, "a", "b") == first
    assert admit(keys, "a", "") == [] == admit(keys, "a")


def test_a_checkpoint_has_one_name_at_every_size_and_after_an_update_to_it(package):
    with kvpool.Pool(1 << 20) as pool:
        one, two, updated = (instance(package, n, pool=pool.address) for n in (1, 2, 1))
        name = admit(one, "whole", checkpoint="x")
        assert name == admit(two, "left", "right", checkpoint="x") == admit(updated, "whole")
        assert name != admit(updated, "other") == admit(one, "other", checkpoint="y")


def test_a_checkpoint_that_has_changed_since_the_start_has_no_hash(package, tmp_path):
    def hashed(started_ns):
        model = Settings(model=tmp_path, model_weights=None)
        load = Settings(load_format="auto")
        config = Settings(model_config=model, load_config=load, instance_id=f"{started_ns}_dp0")
        return package.checkpoint.hash_checkpoint(config)

    (file := tmp_path / "model.safetensors").write_text("old")
    old = hashed(file.stat().st_ctime_ns + 1)
    file.write_text("new")
    assert old and hashed(file.stat().st_ctime_ns + 1) not in ("", old)
    assert hashed(file.stat().st_ctime_ns) == ""


def test_a_stopped_pool_is_passed_over_until_it_replies(package):
    with OtherProcess() as other:
        address = other("(pool := kvpool.Pool(1 << 20)).address")
        pool = package.background.BackgroundPool(package.options.Options(address, timeout_s=1))

        def look_up():
            return pool.start("lookup", lambda client: client.contains(["key"]))

        other.pause()
        try:
            assert look_up().wait() is None and look_up().done()
        finally:
            other.resume()
        eventually(lambda: look_up().wait() == [False])
        pool.close()


@pytest.fixture
def clients(package, monkeypatch):
    """A background pool, and the mocks of its two clients."""
    mocks = [MagicMock(), MagicMock()]
    monkeypatch.setattr(package.background, "connect", MagicMock(side_effect=mocks))
    with closing(package.background.BackgroundPool(package.options.Options())) as pool:
        yield pool, *mocks


def test_the_pool_is_asked_again_although_nothing_uses_it(clients):
    pool, client, _ = clients
    client.contains.side_effect = hixl.WaitTimeoutError("stopped")
    client.stats.side_effect = [hixl.WaitTimeoutError("stopped"), hixl.PeerLostError("gone"), {}]
    assert pool.start("lookup", lambda client: client.contains([])).wait() is None
    eventually(lambda: client.stats.call_count == 3)
    eventually(pool.is_usable)


def test_saves_run_in_order_and_no_load_waits_for_them(clients):
    (pool, loader, saver), may_end, saved = clients, threading.Event(), []
    pool.start_save(lambda client: may_end.wait(30) and saved.append((1, client)))
    second = pool.start_save(lambda client: saved.append((2, client)))
    assert pool.start("load", lambda client: client).wait() is loader and not saved
    may_end.set(), second.wait()
    assert saved == [(1, saver), (2, saver)]


def test_of_several_samples_only_the_first_claims_their_offer(package):
    offer = {"id": "one", "num_tokens": 5, "keys": [], "holders": []}
    params = {"do_remote_prefill": True, "hixl": offer}
    first, second, later = (Settings(request_id=n, kv_transfer_params=params) for n in "abc")
    offers, plan = package.offers.IncomingOffers(MagicMock(), None), package.plan.Plan()
    offers.add(first, plan), offers.pull(first, 0, plan)
    offers.add(second, plan), offers.finish(second, plan)
    assert [*plan.claims] == ["a"] and not plan.declined
    offers.finish(first, plan), offers.add(later, plan)
    assert [*plan.claims] == ["a", "c"]


@pytest.mark.parametrize("is_v2", [False, True])
@pytest.mark.parametrize("zeroes, hash_block_size", [(False, 128), (True, 128), (False, 16)])
def test_a_step_waits_for_its_saves_if_the_next_may_overwrite_them_unannounced(
    package, is_v2, zeroes, hash_block_size
):
    manager, config = MagicMock(), MagicMock(use_v2_model_runner=is_v2)
    groups = [Settings(kv_cache_spec=Settings(block_size=128))]
    manager.kv_cache_config = Settings(kv_cache_groups=groups, needs_kv_cache_zeroing=zeroes)
    manager.block_pool.hash_block_size = hash_block_size
    scheduler = package.scheduler.Scheduler(config, package.options.Options(), None, manager)
    plan = scheduler.plan_step(MagicMock(num_scheduled_tokens={}))
    assert plan.waits_for_saves == (is_v2 and (zeroes or hash_block_size == 16))
    assert plan.has_no_requests


def test_an_offer_holds_its_blocks_until_it_is_pulled_declined_or_expired(package):
    caches = [kvpool.PagedCache.adopt(SPEC, np.zeros((3, 2, 4, 16, 4, 8), "f4")) for _ in range(2)]
    store(caches[0], [3, 1], whole := dense_kv(SPEC, 32))
    options, pull = package.options.Options(lease_s=2), [package.plan.Pull([0, 2], 1)]
    prefill, decode = (package.exchange.Exchange({0: each}, options, 0, 1) for each in caches)

    def claim(name):
        decode.claim(name, package.plan.Offer(name, 32, [], [[prefill.descriptor]]))

    with closing(prefill), closing(decode):
        for name in "pulled", "declined", "unclaimed":
            prefill.offer(name, [[3, 1]])
        claim("pulled"), claim("declined")
        eventually(lambda: prefill.take_released() == ["unclaimed"])
        assert decode.pull("pulled", pull).wait() == {0, 2}
        eventually(lambda: prefill.take_released() == ["pulled"])
        decode.decline("declined")
        eventually(lambda: prefill.take_released() == ["declined"])
        claim("unclaimed")
        assert decode.pull("unclaimed", pull).wait() == set()
    whole[:, :, :16] = 0  # the first block was present, and is not pulled
    assert np.array_equal(load(caches[1], [0, 2], 32), whole)


def test_nothing_is_shared_from_an_update_until_the_cache_is_empty(package, caplog):
    keys = instance(package)
    old = admit(keys, "old")
    keys.on_identities(0, answers(""))
    assert not keys.must_wait(is_cache_empty=False) and keys.roots_for(REQUEST) == []
    assert "no KV is shared" in caplog.text
    keys.reset()
    keys.on_identities(0, answers("old"))  # an answer that was on its way
    assert not keys.must_wait(is_cache_empty=False) and keys.roots_for(REQUEST) == []
    assert admit(keys, "new") not in ([], old)


def test_the_version_file_is_read_after_the_update_that_follows_a_reset(package, tmp_path):
    (file := tmp_path / "version").write_text("1\n")
    keys = instance(package, weight_version_file=file)
    first = admit(keys, "a")
    keys.reset(), file.unlink()
    assert admit(keys, "a") == []
    file.write_text("2\n")
    assert admit(keys, "a") not in ([], first) and keys.version == "2"


def test_an_adapter_is_shared_only_under_a_version_that_no_reset_has_outdated(package):
    request = Settings(lora_request="adapter")
    assert not admit(instance(package), "a", request=request)
    keys = instance(package, weight_version="1")
    assert admit(keys, "a", request=request)
    keys.reset()
    assert not admit(keys, "a", request=request)


@pytest.mark.parametrize(
    "change",
    [{"non_causal": True}, {"rswa_window": 128}, {"is_prefix_caching_supported": False}],
    ids=str,
)
def test_a_model_that_does_not_support_prefix_caching_is_refused(package, change):
    check = package.options.check_supported
    every = Settings(non_causal=False, is_prefix_caching_supported=True)
    vars(every).update(
        dict.fromkeys(("model_config", "parallel_config"), every),
        speculative_config=None,
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    )
    caches = Settings(kv_cache_groups=[Settings(kv_cache_spec=every)])
    check(every, caches)
    vars(every).update(change)
    with pytest.raises(hixl.UsageError, match="needs a model"):
        check(every, caches)


@pytest.mark.parametrize(
    "wrong", [{"pol": "default"}, {"lease_s": 0}, {"timeout_s": "long"}], ids=str
)
def test_a_wrong_option_is_named(package, wrong):
    config = Settings(kv_connector_extra_config=wrong, kv_load_failure_policy="recompute")
    with pytest.raises(hixl.UsageError, match=min(wrong)):
        package.options.read_options(config)
