"""A real vLLM loads a block only if it would compute the same one.

The models are tiny and random, so wrong KV changes their tokens. Each engine is a process.
"""

import json
import random
import secrets
import time
from contextlib import suppress
from pathlib import Path

from support import (
    PROMPT,
    TINY,
    connector,
    generate,
    in_process,
    require,
    run_chosen,
    save_model,
    tokens,
)

import kvpool

SLIDING = {"model_type": "mistral", "sliding_window": 64}
LONG_ROPE = {
    "model_type": "phi3",
    "pad_token_id": 0,
    "max_position_embeddings": 2048,
    "original_max_position_embeddings": 512,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32},
}


def save_adapter(folder):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    layer = "base_model.model.model.layers.0.self_attn.v_proj"
    tensors = {"lora_A": torch.randn(8, 128), "lora_B": torch.randn(128, 8)}
    named = {f"{layer}.{name}.weight": tensor for name, tensor in tensors.items()}
    save_file(named, Path(folder, "adapter_model.safetensors"))
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))


def start(folder, extra, **options):
    from vllm import LLM

    options = {**TINY, "max_model_len": 512, **options}
    return LLM(folder, kv_transfer_config=connector(**extra), **options)


def outcome(llm, salt=None, **options):
    """Return "hit" or "miss". It is "wrong" if the tokens differ from those computed anew."""
    result, fresh = (generate(llm, salt=each, **options) for each in (salt, secrets.token_hex()))
    if tokens(result) != tokens(fresh):
        return "wrong"
    return "hit" if result.num_cached_tokens else "miss"


def run_once(folder, extra, model, **options):
    save_model(folder, **model)
    return outcome(start(folder, extra, **options))


def run_adapter(folder, extra):
    from vllm.lora.request import LoRARequest

    (adapter := Path(folder, "adapter")).mkdir(exist_ok=True)
    save_model(folder), save_adapter(adapter)
    llm = start(folder, extra, dtype="bfloat16", enable_lora=True, enable_prefix_caching=False)
    return [outcome(llm, lora_request=LoRARequest("a", 1, str(adapter))) for _ in range(2)]


def run_updates(folder, extra):
    """Update the weights in each order. The pool already has the KV of steps 0 and 1."""
    save_model(folder)
    llm = start(folder, extra)
    core = llm.llm_engine.engine_core.engine_core

    def update(step):
        save_model(folder, step)
        llm.collective_rpc("reload_weights")

    require(outcome(llm) == "hit", "a restart on the same weights loads their KV")
    for step, wanted in (2, "miss"), (1, "hit"):
        core.pause_scheduler(), update(step), core.resume_scheduler()
        require(outcome(llm) == wanted, f"pause, update to step {step}, resume: a {wanted}")
    update(3), llm.reset_prefix_cache(reset_connector=True)
    require(outcome(llm) == "miss", "update, then reset: a miss")
    update(4), llm.reset_prefix_cache()
    require(outcome(llm) == "miss", "update, then a reset of vLLM's own cache only: a miss")

    outcome(llm, "loaded"), llm.reset_prefix_cache(), outcome(llm)  # only the pool has "loaded"
    update(5)
    results = [outcome(llm, salt) for salt in ("loaded", "saved")]
    update(4), llm.reset_prefix_cache()
    results += [outcome(llm, salt) for salt in ("saved", "loaded")]
    is_right = results == ["miss", "miss", "miss", "hit"]
    require(is_right, f"an update without a reset loads and saves nothing: {results}")


def run_replaced_while_starting(folder, extra):
    """The files become those of step 1 just after vLLM has loaded step 6."""
    from kvpool.vllm import HixlConnector

    def replace_and_register(self, caches, register=HixlConnector.register_kv_caches):
        save_model(folder, 1), register(self, caches)

    HixlConnector.register_kv_caches = replace_and_register
    return run_once(folder, extra, {"step": 6})


def weights(folder):
    with kvpool.Pool(1 << 28) as pool:
        extra = {"pool": pool.address}

        def expect(wanted, what, model, **options):
            got = in_process(run_once, folder, extra, model, **options)
            require(got == wanted, f"{what}: a {got}")

        expect("miss", "the first instance", {})
        expect("miss", "a checkpoint replaced under the same path", {"step": 1})
        got = in_process(run_replaced_while_starting, folder, extra)
        require(got == "miss", f"a checkpoint replaced while vLLM starts: a {got}")
        expect("miss", "load_format=dummy", {}, load_format="dummy")
        expect("hit", "another max_model_len", {}, max_model_len=1024)
        in_process(run_updates, folder, extra)
        expect("hit", "a start on weights that another instance got by an update", {"step": 3})
        expect("miss", "LongRoPE with its short factors", LONG_ROPE)
        expect("miss", "LongRoPE with its long factors", LONG_ROPE, max_model_len=1024)
        expect("hit", "LongRoPE with its long factors again", LONG_ROPE, max_model_len=2048)
        for version, wanted in ("", ["miss", "miss"]), ("1", ["miss", "hit"]):
            got = in_process(run_adapter, folder, {**extra, "weight_version": version})
            require(got == wanted, f"an adapter under the weight version {version!r}: {got}")


def run_faults(folder, extra, model):
    """Inject faults into the loads and saves of this process's own worker."""
    from kvpool.pool.strided import StridedBlocks

    save_model(folder, **model)
    llm = start(folder, extra, enable_prefix_caching=False)
    load, save = StridedBlocks.load, StridedBlocks.save

    def corrupt(self, client, keys, blocks):
        are_there = load(self, client, keys, blocks)
        for array in self._arrays:
            array[blocks] = 0
        return are_there

    def evict(self, client, keys, blocks):
        client.remove(keys[-1:])
        return load(self, client, keys, blocks)

    def save_late(*args):
        time.sleep(0.5), save(*args)

    def crash(*_):
        raise InterruptedError("failing in the middle of a step, on purpose")

    StridedBlocks.save = save_late
    generate(llm, max_tokens=2), generate(llm, PROMPT[::-1], max_tokens=1)
    StridedBlocks.save = save
    require(outcome(llm) == "hit", "a slow save is not overwritten by the next request")
    StridedBlocks.load = corrupt
    require(outcome(llm) == "wrong", "control: zeroed blocks give other tokens")
    StridedBlocks.load = evict
    require(outcome(llm) != "wrong", "blocks that vanish before their load are recomputed")

    generate(llm, salt="waits for all saves", max_tokens=1)
    with kvpool.connect(extra["pool"]) as client:
        num_values = client.stats()["num_values"]
        llm.apply_model(lambda model: model.model.layers[1].register_forward_hook(crash) and 0)
        with suppress(InterruptedError):
            generate(llm, salt="fails", max_tokens=1)
        require(client.stats()["num_values"] == num_values, "a step that fails saves nothing")


def faults(folder):
    for model in {}, SLIDING:
        with kvpool.Pool(1 << 28) as pool:
            in_process(run_faults, folder, {"pool": pool.address}, model)


def run_crowded(folder, extra, model):
    """Requests with common prefixes compete for a few blocks, in chunks, and are preempted."""
    from vllm import LLM, SamplingParams

    save_model(folder, **model)
    rng, options = random.Random(0), {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 200}
    stems = [rng.choices(range(500), k=400) for _ in range(4)]
    prompts = [{"prompt_token_ids": rng.choice(stems)[: rng.randrange(2, 400)]} for _ in range(24)]
    llm = start(folder, extra, **options) if extra else LLM(folder, **TINY)
    sampling = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, detokenize=False)
    for _ in range(2 if extra else 1):
        assert llm.reset_prefix_cache()
        results = llm.generate(prompts, sampling, use_tqdm=False)
    num_computed = sum(len(each.prompt_token_ids) - each.num_cached_tokens for each in results)
    return list(map(tokens, results)), num_computed


def crowded(folder):
    for model in {}, SLIDING:
        with kvpool.Pool(1 << 28) as pool:
            wanted, _ = in_process(run_crowded, folder, None, model)
            got, count = in_process(run_crowded, folder, {"pool": pool.address}, model)
        what = f"a full cache gives the same tokens, and computes {count} of the prompts'"
        require(got == wanted and count < 128, what)


def run_events(folder, extra, pool_url):
    """Return the stored blocks that vLLM has announced, and those that the pool has."""
    import msgpack
    import zmq

    def stored(subscriber):
        while subscriber.poll(2000):
            for event in msgpack.unpackb(subscriber.recv_multipart()[-1])[1]:
                yield from event["block_hashes"] if event.get("token_ids") else ()

    save_model(folder)
    own_url, subscribers = f"ipc://{folder}/events", []
    llm = start(
        folder, extra, kv_events_config={"enable_kv_cache_events": True, "endpoint": own_url}
    )
    for url in own_url, pool_url:
        subscribers.append(subscriber := zmq.Context.instance().socket(zmq.SUB))
        subscriber.subscribe(b""), subscriber.connect(url)
    time.sleep(1)  # a subscription takes effect in the background
    generate(llm, max_tokens=1)
    return [list(stored(each)) for each in subscribers]


def events(folder):
    with kvpool.Pool(1 << 28, events=0) as pool:
        own, pooled = in_process(run_events, folder, {"pool": pool.address}, pool.events_urls[0])
    require(own == pooled and len(own) == 2, f"the pool's events name blocks as vLLM's do: {own}")


if __name__ == "__main__":
    run_chosen(weights, faults, crowded, events)
