"""vLLM's parallelism over hixl gives the right tokens, and `hixl diagnose` sees its workers."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from support import (
    PROMPT,
    TINY,
    Process,
    Server,
    generate,
    in_process,
    require,
    run_chosen,
    save_model,
    tokens,
)

from hixl import trace

MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
PROMPTS = PROMPT, PROMPT[5:42]


def expected(folder, **settings):
    """Save a model, and return the tokens that transformers generates with it."""
    import torch
    from transformers import AutoModelForCausalLM

    save_model(folder, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder)
    greedy = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    return [model.generate(torch.tensor([p]), **greedy)[0, len(p) :].tolist() for p in PROMPTS]


def workers():
    pids = {each.pid for each in psutil.Process().children(recursive=True)}
    return [each for each in trace.devices() if each.pid in pids]


def require_diagnosis():
    command = ["hixl", "diagnose", "--json", "--job", workers()[0].job]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    named = [(each["kind"], each.get("rank")) for each in found["findings"]]
    require(named == [("slow_rank", 1)], f"a slowed worker is named: {found['verdict']}")


def require_traffic():
    """Two workers have moved the long prompt's activations, at least, through hixl."""
    moved = [each.traffic_bytes for each in workers()]
    if len(moved) != 2 or min(moved) < len(PROMPT) * 128 * 2:
        require(False, f"the workers have moved {moved} bytes through hixl")


def slow_down_rank_1(model):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: time.sleep(0.05))


def run(folder, is_slowed=False, **options):
    from vllm import LLM

    llm = LLM(folder, **TINY | options)
    generated = [tokens(generate(llm, prompt)) for prompt in PROMPTS]
    require_traffic()
    if is_slowed:
        llm.apply_model(slow_down_rank_1)
        generate(llm, max_tokens=60)
        require_diagnosis()
    return generated


def check(what, folder, model, **options):
    wanted = in_process(expected, folder, **model)
    env = {} if options.get("enforce_eager", True) else {"TORCH_COMPILE_DISABLE": "0"}
    with Process(HIXL_VLLM="1", **env) as process:
        got = process(run, folder, **options)
    require(got == wanted, f"{what} gives the tokens of transformers")


def tensor(folder):
    check("tensor parallelism", folder, {}, tensor_parallel_size=2, is_slowed=True)


def compiled(folder):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enforce_eager": False}
    check("torch.compile, with tensor and expert parallelism,", folder, MOE, **options)


def pipeline(folder):
    check("pipeline parallelism", folder, {}, pipeline_parallel_size=2)


def experts(folder):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    check("expert parallelism", folder, MOE, **options)


def data_parallel_experts(folder):
    wanted = in_process(expected, folder, **MOE)
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "api_server_count": 1}
    with Server(folder, {"HIXL_VLLM": "1"}, **TINY, **options) as server:
        got = [each for each, _ in ThreadPoolExecutor().map(server.complete, PROMPTS)]
        require_traffic()
    require(got == wanted, "`vllm serve` with experts across data-parallel ranks does too")


if __name__ == "__main__":
    run_chosen(tensor, compiled, pipeline, experts, data_parallel_experts)
