"""A real vLLM loads a block only if it would compute the same one. `make vllm` runs this.

The models are tiny and random, so wrong KV changes their tokens. Each engine is a process.
"""

import json
import os
import runpy
import secrets
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import kvpool

SHARED = runpy.run_path(str(Path(__file__).with_name("vllm_check.py")))
require = SHARED["require"]
PROMPT = [7 * n % 500 for n in range(300)]
SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
LONG_ROPE = {
    "model_type": "phi3",
    "pad_token_id": 0,
    "max_position_embeddings": 2048,
    "original_max_position_embeddings": 512,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32},
}
SLIDING = {
    "model_type": "gemma3_text",
    "head_dim": 64,
    "sliding_window": 64,
    "layer_types": ["sliding_attention", "full_attention"],
}


def save_model(folder, step=0, model_type="llama", **settings):
    """The steps differ in one linear layer only, whose weight vLLM keeps in no tensor."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, **HEADS, **settings, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config)
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = weight.data.roll(step, 0)
    model.save_pretrained(folder)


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
    from vllm.config import KVTransferConfig

    connector = KVTransferConfig(
        kv_connector="HixlConnector",
        kv_connector_module_path="kvpool.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config=extra,
    )
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 32 << 20, "enforce_eager": True}
    options = {**small, "dtype": "float32", "skip_tokenizer_init": True, **options}
    return LLM(folder, kv_transfer_config=connector, **options)


def outcome(llm, salt=None, **options):
    """Return "hit" or "miss". It is "wrong" if the tokens differ from those computed anew."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    prompts = [{"prompt_token_ids": PROMPT, "cache_salt": s} for s in (salt, secrets.token_hex())]
    result, fresh = (llm.generate(p, sampling, use_tqdm=False, **options)[0] for p in prompts)
    if result.outputs[0].token_ids != fresh.outputs[0].token_ids:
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


def in_process(function, *args, **options):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args, **options).result()


def main():
    os.environ.update(SHARED["ENV"])
    with kvpool.Pool(1 << 28) as pool, tempfile.TemporaryDirectory() as folder:
        extra = {"pool": pool.address}

        def expect(wanted, what, model, **options):
            got = in_process(run_once, folder, extra, model, **options)
            require(got == wanted, f"{what}: a {got}")

        expect("miss", "the first instance", {})
        expect("miss", "a checkpoint replaced under the same path", {"step": 1})
        expect("miss", "load_format=dummy", {}, load_format="dummy")
        expect("hit", "another max_model_len", {}, max_model_len=1024)
        in_process(run_updates, folder, extra)
        expect("miss", "LongRoPE with its short factors", LONG_ROPE)
        expect("miss", "LongRoPE with its long factors", LONG_ROPE, max_model_len=1024)
        expect("hit", "LongRoPE with its long factors again", LONG_ROPE, max_model_len=2048)
        expect("miss", "sliding and full layers", SLIDING)
        expect("hit", "sliding and full layers again", SLIDING)
        for version, wanted in ("", ["miss", "miss"]), ("1", ["miss", "hit"]):
            got = in_process(run_adapter, folder, {**extra, "weight_version": version})
            require(got == wanted, f"an adapter under the weight version {version!r}: {got}")


if __name__ == "__main__":
    main()
