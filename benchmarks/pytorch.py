"""Training and decoding on hixl's PyTorch backend and on Gloo, in turn in the same processes."""

import copy

import launcher
from benchmarks.tables import table
from benchmarks.torch_calls import ENVIRONMENT, time_in_turns

MODEL = "openai-community/gpt2"
NUM_TRAINED_BLOCKS, NUM_TRAINED_TOKENS, NUM_DECODED_TOKENS = 4, 64, 24
NUM_MICROBATCHES = 8


def ddp(net, group):
    from torch.nn.parallel import DistributedDataParallel

    net = DistributedDataParallel(net, process_group=group, gradient_as_bucket_view=True)
    return net, backward_of(net)


def fsdp(net, group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    for part in (*net, net):
        fully_shard(part, mesh=mesh)
    return net, backward_of(net)


def backward_of(net):
    def run(states):
        (loss := net(states).square().mean()).backward()
        return loss.item()

    return run


def pipeline(net, group):
    import torch
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    index, count = group.rank(), group.size()
    part = net[index * len(net) // count : (index + 1) * len(net) // count]
    stage = PipelineStage(part, index, count, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, NUM_MICROBATCHES, torch.nn.functional.mse_loss)

    def run(states):
        inputs, losses = [states] * stage.is_first, []
        schedule.step(*inputs, target=torch.zeros_like(states), losses=losses)
        return sum(loss.item() for loss in losses)

    return part, run


def training(model, parallelize, groups, repeats):
    import torch
    import torch.distributed as dist

    losses = {name: [] for name in groups}
    shape = NUM_MICROBATCHES, NUM_TRAINED_TOKENS // NUM_MICROBATCHES, model.config.n_embd

    def stepper(name):
        blocks = torch.nn.Sequential(*copy.deepcopy(model.transformer.h[:NUM_TRAINED_BLOCKS]))
        net, backward = parallelize(blocks, groups[name])
        optimizer, generator = torch.optim.SGD(net.parameters(), 1e-5), torch.Generator()
        generator.manual_seed(dist.get_rank())

        def step():
            optimizer.zero_grad(set_to_none=False)
            losses[name].append(backward(torch.randn(shape, generator=generator)))
            optimizer.step()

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
    groups = {"hixl": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # so that there is no dropout
    results = {"A token of tensor-parallel decoding": decoding(model, groups, repeats)}
    for name, parallelize in {"DDP": ddp, "FSDP2": fsdp, "a 1F1B pipeline": pipeline}.items():
        results[f"A step of {name}"] = training(model, parallelize, groups, repeats)
    dist.destroy_process_group()
    return results


def measure(repeats):
    """Seconds by number of ranks, case and backend. Pinning would slow Gloo's threads."""
    return {
        n: launcher.spawn(rank, n, args=[repeats], env=ENVIRONMENT, pin=False)[0] for n in (2, 4)
    }


def report(results, targets):
    def cells(case, ranks):
        ours, theirs = (results[ranks][case][name] for name in ("hixl", "Gloo"))
        ratio = targets.at_least(f"{case}, {ranks} ranks", theirs / ours, 1)
        return [f"{ours * 1e3:,.1f} / {theirs * 1e3:,.1f} ms", ratio]

    heading = ["", *(x for n in results for x in (f"{n} ranks: hixl / Gloo", "Times as fast"))]
    rows = [[case, *(x for ranks in results for x in cells(case, ranks))] for case in results[2]]
    return table(heading, rows)
