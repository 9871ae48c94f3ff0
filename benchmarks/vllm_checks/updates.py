"""After a trainer's `publish`, vLLM gives the tokens of a fresh start on the new weights."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
from parallel import MOE
from sharing import measured, prompt
from support import (
    PROMPT,
    ROOT,
    TINY,
    Process,
    Server,
    connector,
    eventually,
    generate,
    in_process,
    require,
    run_chosen,
    save_model,
    tokens,
    two_hosts,
)

import hixl
import kvpool
from hixl.weights import Publisher

BIASED_AND_TIED = {"model_type": "qwen2", "tie_word_embeddings": True}
K_PROJ = "model.layers.1.self_attn.k_proj.weight"
NUM_TRAINERS = 3  # so that their shards are uneven

model = publisher = None  # each trainer rank has its own


def following(**more):
    """The manual's options of `vllm serve`, with further options of the follower."""
    typed = re.search(r"```sh\n(.*?)```", (ROOT / "docs/vllm-weights.md").read_text(), re.S)[1]
    words = shlex.split(typed.replace("\\\n", ""))[3:]
    options = {k[2:].replace("-", "_"): v for k, v in zip(words[::2], words[1::2], strict=True)}
    follower = json.loads(options["additional_config"])["hixl"] | more
    return {**TINY, **options, "additional_config": {"hixl": follower}}


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def train(trained):
    """Take a step that changes every parameter."""
    import torch

    optimizer, batch = torch.optim.Adam(trained.parameters(), lr=0.03), torch.tensor([PROMPT[::-1]])
    trained(batch, labels=batch).loss.backward()
    optimizer.step(), optimizer.zero_grad()
    return trained


def fresh_tokens(folder, prompts=(PROMPT,), **options):
    from vllm import LLM

    llm = LLM(folder, **TINY | options)
    return [tokens(generate(llm, each)) for each in prompts]


def start_trainer(rank, folder, pool):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    global model, publisher
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=NUM_TRAINERS)
    model = load(f"{folder}/0")
    for module in *model.model.layers, model:
        fully_shard(module)
    publisher = Publisher("policy", group=dist.group.WORLD, pool=kvpool.connect(pool))


def train_and_publish(rank, folder, num_readers):
    """Also save the weights, for a fresh start."""
    publisher.publish(train(model))
    publisher.wait_for_readers(num_readers)
    whole = {name: each.full_tensor() for name, each in model.named_parameters()}
    if rank == 0:
        (saved := load(f"{folder}/0")).load_state_dict(whole, strict=False)
        saved.save_pretrained(f"{folder}/{publisher.version}")


def publish_damaged(rank, damage):
    """Return the error that the trainer gets."""
    import torch

    state = model.state_dict()
    if damage == "missing":
        del state[K_PROJ]
    else:
        state[K_PROJ if damage == "misshapen" else "model.unknown"] = torch.zeros(128, 7)
    publisher.publish(state)
    try:
        publisher.wait_for_readers(1)
    except hixl.MismatchError as error:
        return str(error)
    return ""


def readers():
    return list(publisher.readers().values())


def follower(folder):
    in_process(save_model, f"{folder}/0", **BIASED_AND_TIED)
    with ExitStack() as stack:
        pool = stack.enter_context(kvpool.Pool(1 << 28))
        options = following() | {"kv_transfer_config": connector(pool=pool.address)}
        env = {"VLLM_SERVER_DEV_MODE": "1"}  # only for /weight_info
        two = stack.enter_context(Server(f"{folder}/0", env, **options))
        ranks = [stack.enter_context(Process()) for _ in range(NUM_TRAINERS)]

        def on_all_ranks(function, *args):
            started = [rank.submit(function, n, *args) for n, rank in enumerate(ranks)]
            return [each.result() for each in started]

        def num_saved():
            two.complete(PROMPT, 1)  # waits for the saves
            return pool.stats()["num_values"]

        on_all_ranks(start_trainer, folder, pool.address)
        before, num_first = two.complete()[0], num_saved()
        require(measured(two, "device") == (before, 256), "control: vLLM's cache has the old KV")
        on_all_ranks(train_and_publish, folder, 1)
        first = measured(two, "host")
        (wanted,) = in_process(fresh_tokens, f"{folder}/1")
        require(first == (wanted, 0) and wanted != before, "FSDP2 to TP 2: a fresh start's tokens")
        require(num_saved() == 2 * num_first, "the pool has the old KV too, and it was not used")

        reasons = {"missing": "qkv_proj", "misshapen": K_PROJ, "unknown": "model.unknown"}
        for damage, named in reasons.items():
            errors = on_all_ranks(publish_damaged, damage)
            is_right = all(named in each for each in errors) and two.complete()[0] == wanted
            require(is_right, f"a tensor that is {damage} changes nothing: {errors[0]!r:.300}")

        with ThreadPoolExecutor() as threads:
            running = [threads.submit(two.complete, prompt(n), 700) for n in range(1, 4)]
            eventually(lambda: two.metric("num_requests_running") == len(running))
            on_all_ranks(train_and_publish, folder, 1)
            were_kept = two.metric("num_preemptions_total") == len(running)
            lengths = {len(each.result()[0]) for each in running}
        require(were_kept and lengths == {700}, "running requests go on after an update")
        version = json.load(two.open("/weight_info"))["weight_version"]
        require(version == "5", f"vLLM reports the version: {version}")
        num_left = kvpool.connect(pool.address).invalidate(1)
        require(num_left == 0, "the trainer's wait has removed the older version's KV")

        one = stack.enter_context(Server(f"{folder}/0", **options | {"tensor_parallel_size": 1}))
        (latest,) = in_process(fresh_tokens, f"{folder}/5")
        require(two.complete()[0] == latest != wanted, "a second update gives its tokens too")
        num_saved()
        got = measured(one, "host")
        is_right = got == (latest, 299) and ranks[0](readers) == [5, 5]
        require(is_right, "a server that starts late has that version, and shares KV with TP 2")
        require(kvpool.connect(pool.address).invalidate(5) > 0, "control: KV has its version")


def trained_state(folder, **settings):
    """Save a model before and after a step, and return the parameters after it."""
    save_model(f"{folder}/0", **settings)
    (trained := train(load(f"{folder}/0"))).save_pretrained(f"{folder}/1")
    return {name: each.detach().numpy() for name, each in trained.named_parameters()}


def update_by_calls(folder, **options):
    """Return the tokens before and after the manual's calls."""
    from vllm import LLM

    llm = LLM(folder, **TINY | options, weight_transfer_config={"backend": "hixl"})
    before = tokens(generate(llm))
    for wrong in {"version": 1}, {"name": "policy", "version": 0}:
        with suppress(Exception):
            llm.init_weight_transfer_engine({"init_info": wrong})
            return None
    llm.init_weight_transfer_engine({"init_info": {"name": "policy", "version": 1}})
    llm.start_weight_update()
    llm.update_weights({"update_info": {}})
    llm.finish_weight_update("1")
    llm.reset_prefix_cache(reset_connector=True)
    return before, tokens(generate(llm))


def check_calls(what, folder, settings, dtype="float32", **options):
    env = {} if options.get("enforce_eager", True) else {"TORCH_COMPILE_DISABLE": "0"}
    with Publisher("policy") as own, Process(HIXL_VLLM="1", **env) as process:
        own.publish(in_process(trained_state, folder, **settings))
        before, after = process(update_by_calls, f"{folder}/0", dtype=dtype, **options)
    (wanted,) = in_process(fresh_tokens, f"{folder}/1", dtype=dtype)
    require(after == wanted != before, f"vLLM's own calls update {what}")


def tied(folder):
    check_calls("tied embeddings, cast to bfloat16", folder, BIASED_AND_TIED, "bfloat16")


def compiled(folder):
    settings = MOE | {"tie_word_embeddings": True}
    check_calls("a model under torch.compile", folder, settings, enforce_eager=False)


def pipeline(folder):
    check_calls("pipeline stages", folder, {}, pipeline_parallel_size=2)


def experts(folder):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    check_calls("experts on two ranks", folder, MOE, **options)


def hosts(folder):
    """The second worker is on another host than the trainer, the server and the first worker."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    state = in_process(trained_state, folder, **sizes, num_key_value_heads=8, vocab_size=8192)
    with two_hosts() as (near, far), Publisher("policy", listen=f"{near.ip}:0") as own:
        options = following(source=own.address) | {"nnodes": 2, "master_addr": near.ip}
        with (
            Server(f"{folder}/0", host=near, **options) as server,
            Server(f"{folder}/0", host=far, **options, node_rank=1, headless=True),
        ):
            before = server.complete()[0]
            since = psutil.net_io_counters(pernic=True)[near.interface].bytes_sent
            own.publish(state), own.wait_for_readers(1)
            sent = psutil.net_io_counters(pernic=True)[near.interface].bytes_sent - since
            after = server.complete()[0]
    (wanted,) = in_process(fresh_tokens, f"{folder}/1")
    require(after == wanted != before, "workers on two hosts give a fresh start's tokens")
    share = sent / sum(each.nbytes for each in state.values())
    require(0.5 < share < 0.7, f"the second host pulls {share:.0%} of the model's bytes")


if __name__ == "__main__":
    run_chosen(follower, tied, compiled, pipeline, experts, hosts)
