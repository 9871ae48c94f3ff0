"""The same PyTorch calls on hixl's backend and on Gloo, in turn in the same processes."""

import copy
import statistics
import time

import launcher
from benchmarks.turns import in_turns
from hixl.base.units import KiB, MiB

MODEL = "openai-community/gpt2"
SIZES = (8, 512, 4 * KiB, 16 * KiB, 64 * KiB, MiB, 16 * MiB)
NUM_TRAINED_TOKENS, NUM_DECODED_TOKENS = 64, 24
_SAMPLE_S = 0.1


def time_in_turns(actions, repeats):
    """Median seconds for one call of each, on the slowest rank."""
    import torch
    import torch.distributed as dist

    def sample(name, times):
        dist.barrier()
        since = time.perf_counter()
        for _ in range(times):
            actions[name]()
        dist.all_reduce(seconds := torch.tensor(time.perf_counter() - since), dist.ReduceOp.MAX)
        return seconds.item() / times

    for name in actions:
        sample(name, 2)
    counts = {name: max(1, int(_SAMPLE_S / sample(name, 2))) for name in actions}
    samples = {name: [] for name in actions}
    for name in in_turns(list(actions), repeats):
        samples[name].append(sample(name, counts[name]))
    return {name: statistics.median(each) for name, each in samples.items()}


def all_reduces(groups, repeats):
    import torch
    import torch.distributed as dist

    results, size = {}, dist.get_world_size()
    for nbytes in SIZES:
        x = torch.zeros(nbytes // 4)
        calls = {name: (lambda x=x, g=g: dist.all_reduce(x, group=g)) for name, g in groups.items()}
        results[nbytes] = time_in_turns(calls, repeats)
        for call in calls.values():
            x.fill_(dist.get_rank())
            call()
            if not (x == size * (size - 1) // 2).all():
                raise SystemExit("a sum is wrong")
    return results


def training(model, groups, repeats):
    import torch
    import torch.distributed as dist

    losses = {name: [] for name in groups}

    def stepper(name):
        net = torch.nn.parallel.DistributedDataParallel(
            copy.deepcopy(model), process_group=groups[name], gradient_as_bucket_view=True
        )
        optimizer, generator = torch.optim.SGD(net.parameters(), 1e-4), torch.Generator()
        generator.manual_seed(dist.get_rank())

        def step():
            tokens = torch.randint(1000, (1, NUM_TRAINED_TOKENS), generator=generator)
            optimizer.zero_grad(set_to_none=False)
            (loss := net(tokens, labels=tokens).loss).backward()
            optimizer.step()
            losses[name].append(loss.item())

        return step

    seconds = time_in_turns({name: stepper(name) for name in groups}, repeats)
    torch.testing.assert_close(*losses.values(), rtol=1e-4, atol=0)
    return seconds


def sharded_decoder(model):
    """GPT-2 split as Megatron splits it: two all_reduces a layer, and the vocabulary by rank."""
    import torch
    import torch.distributed as dist
    from torch.nn import functional

    rank, size, body = dist.get_rank(), dist.get_world_size(), model.transformer

    def share(weights, axis, parts=1):
        pieces = [each.chunk(size, axis)[rank] for each in weights.chunk(parts, axis)]
        return torch.cat(pieces, axis).contiguous()

    def halves(first, second, parts):
        columns = share(first.weight, 1, parts), share(first.bias, 0, parts)
        return columns, (share(second.weight, 0), second.bias / size)

    layers = [
        (b, halves(b.attn.c_attn, b.attn.c_proj, 3), halves(b.mlp.c_fc, b.mlp.c_proj, 1))
        for b in body.h
    ]
    words, first_word = share(body.wte.weight, 0), rank * -(-len(body.wte.weight) // size)

    def decode(group, token):
        def linear(x, weights):
            return torch.addmm(weights[1], x, weights[0])

        def summed(x):
            dist.all_reduce(x, group=group)
            return x

        tokens, caches = [token], [[] for _ in layers]
        for position in range(NUM_DECODED_TOKENS):
            x = (body.wte.weight[tokens[-1]] + body.wpe.weight[position])[None]
            for (block, attention, mlp), cache in zip(layers, caches, strict=True):
                query, *pair = linear(block.ln_1(x), attention[0]).view(3, -1, 1, 64)
                cache.append(torch.stack(pair))
                seen = functional.scaled_dot_product_attention(query, *torch.cat(cache, 2))
                x = x + summed(linear(seen.reshape(1, -1), attention[1]))
                hidden = functional.gelu(linear(block.ln_2(x), mlp[0]), approximate="tanh")
                x = x + summed(linear(hidden, mlp[1]))
            score, word = (words @ body.ln_f(x)[0]).max(0)
            best = torch.empty(2 * size)
            dist.all_gather_single(best, torch.stack([score, first_word + word.float()]), group)
            tokens.append(int(best[1 + 2 * best[::2].argmax()]))
        return tokens

    return decode


def decoding(model, groups, repeats):
    import torch

    with torch.inference_mode():
        decode, start = sharded_decoder(model), 464
        options = {"max_new_tokens": NUM_DECODED_TOKENS, "do_sample": False, "pad_token_id": 0}
        wanted = model.generate(torch.tensor([[start]]), **options)[0].tolist()
        if any(decode(group, start) != wanted for group in groups.values()):
            raise SystemExit("the sharded model's tokens differ from the whole model's")
        seconds = time_in_turns(
            {name: (lambda g=g: decode(g, start)) for name, g in groups.items()}, repeats
        )
    return {name: each / NUM_DECODED_TOKENS for name, each in seconds.items()}


def rank(repeats):
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    dist.init_process_group("hixl")
    groups = {"hixl": None, "Gloo": dist.new_group(backend="gloo")}
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # so that there is no dropout
    results = all_reduces(groups, 3 * repeats)
    results["decoding"] = decoding(model, groups, repeats)
    results["training"] = training(model, groups, repeats)
    dist.destroy_process_group()
    return results


def measure(repeats):
    """Seconds by number of ranks, case and backend. Pinning would slow Gloo's threads."""
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return {n: launcher.spawn(rank, n, args=[repeats], env=env, pin=False)[0] for n in (2, 4)}
