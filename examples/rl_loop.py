"""Reinforcement learning with GRPO: an FSDP2 trainer, and rollout workers that follow its weights.

hixl run -n 2 examples/rl_loop.py

A tiny Llama learns to count down: the best answer to the prompt 5 is 4 3 2 1 0. It starts with
random weights, and sees only one reward for each answer. It needs transformers, and no download.

Rank 0 drives the rollouts. A step does not wait for its last long answers. They move to one worker,
pause with their KV during the update, and end beside the next batch.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import chain, pairwise

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, logging

from hixl.weights import Publisher
from kvpool.serving import Cluster

NUM_NUMBERS, MAX_ANSWER = 12, 24  # the tokens are the numbers, and 0 ends an answer
NUM_PROMPTS, GROUP_SIZE, TAIL, NUM_WORKERS = 8, 8, 4, 2
LEARNING_RATE, CLIP = 3e-3, 0.2

seconds = Counter()


@contextmanager
def timed(phase):
    start = time.perf_counter()
    yield
    seconds[phase] += time.perf_counter() - start


def reward(request):
    """The share of tokens that are one less than the one before. An early end lowers it too."""
    numbers = request.prompt + request.tokens
    num_right = sum(after == before - 1 for before, after in pairwise(numbers))
    return num_right / max(len(request.tokens), request.prompt[0])


class Rollouts:
    """A group is the answers to one prompt. It is trained on when all of them have ended."""

    def __init__(self, router):
        self.router, self.running, self.random = router, [], random.Random(0)
        self.totals = Counter()

    def next_groups(self):
        """Start a batch, and pause when only its tail is left. Returns the complete groups."""
        self.router.resume()
        for _ in range(NUM_PROMPTS):
            prompt = [self.random.randrange(1, NUM_NUMBERS)]
            self.running.append([self.submit(prompt) for _ in range(GROUP_SIZE)])
        self.router.consolidate(chain(*self.running), tail=TAIL)
        self.router.pause()
        complete = [group for group in self.running if all(it.finish_reason for it in group)]
        self.running = [group for group in self.running if group not in complete]
        for request in chain(*complete):
            self.totals["answers"] += 1
            self.totals["tokens"] += len(request.result())
            self.totals["moved"] += request.num_moves > 0
            self.totals["mixed"] += len(set(request.weight_versions)) > 1
            self.totals["recomputed"] += request.num_recomputations > 0
        return complete

    def submit(self, prompt):
        seed = self.random.getrandbits(63)
        return self.router.submit(
            prompt, MAX_ANSWER, temperature=1, seed=seed, logprobs=0, keep_stale_kv=True
        )


def as_batch(groups):
    """Returns [answer, position, 3]: each token, its log probability and its advantage."""
    rows = []
    for group in groups:
        rewards = torch.tensor([reward(request) for request in group])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for request, advantage in zip(group, advantages.tolist(), strict=True):
            answer = zip(request.tokens, request.logprobs, strict=True)
            row = [(token, 0, 0) for token in request.prompt]
            row += [(token, each.logprob, advantage) for token, each in answer]
            rows.append(torch.tensor(row))
    return pad_sequence(rows, batch_first=True)  # padding has no advantage, and so no gradient


def own_share(batch):
    """Rank 0 passes the batch, and the other ranks None. Each gets some of its answers."""
    shape = torch.tensor((0, 0, 0) if batch is None else batch.shape)
    dist.broadcast(shape, 0)
    batch = torch.empty(shape.tolist()) if batch is None else batch
    dist.broadcast(batch, 0)
    return batch[dist.get_rank() :: dist.get_world_size()]


def train(model, optimizer, batch):
    """One step on the clipped objective. The ratio corrects for tokens of older weights."""
    tokens, (_, old_logprobs, advantages) = batch[..., 0].long(), batch[:, 1:].unbind(-1)
    logits = model(tokens[:, :-1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    ratios = (logprobs - old_logprobs).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    (-gains.sum() / len(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=NUM_NUMBERS, num_hidden_layers=2, eos_token_id=0, **sizes)
    return LlamaForCausalLM(config)


@contextmanager
def start_workers(model, weights):
    with tempfile.TemporaryDirectory() as folder:
        logging.disable_progress_bar()
        model.save_pretrained(folder)
        options = {"pool_bytes": 0, "cache_bytes": 16 << 20, "rebalance": True}
        with Cluster(folder, both=NUM_WORKERS, weights=weights, **options) as cluster:
            yield Rollouts(cluster.router)


def report(totals):
    print(
        "\n{answers} answers with {tokens} tokens: {moved} moved with their KV, {mixed} span an "
        "update, and {recomputed} had their KV computed again.\n".format_map(totals)
    )
    for phase, total in seconds.items():
        print(f"{phase:<30}{total:6.2f} s {total / seconds.total():5.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--name", default="rl-loop", help="under which the weights are published")
    options = parser.parse_args()

    dist.init_process_group("hixl")
    with ExitStack() as stack:
        with timed("starting the workers"):
            model, rollouts = new_model(), None
            publisher = stack.enter_context(Publisher(options.name, group=dist.group.WORLD))
            if dist.get_rank() == 0:
                rollouts = stack.enter_context(start_workers(model, options.name))
        for module in [*model.model.layers, model]:
            fully_shard(module)
        optimizer, rewards = torch.optim.Adam(model.parameters(), LEARNING_RATE), []

        for step in range(1, options.steps + 1):
            with timed("rollouts"):
                groups = rollouts.next_groups() if rollouts else []
            with timed("rewards and batches"):
                rewards += map(reward, chain(*groups))
                batch = own_share(as_batch(groups) if rollouts else None)
            with timed("training"):
                train(model, optimizer, batch)
            with timed("publishing"):
                publisher.publish(model)
            with timed("waiting for acknowledgements"):
                publisher.wait_for_readers(NUM_WORKERS)
            if rollouts and step % 10 == 0:
                print(f"step {step:3}: reward {statistics.mean(rewards):.2f}", flush=True)
                rewards.clear()

        if rollouts:
            report(rollouts.totals)
            for request in chain(*rollouts.running):
                request.cancel()
        dist.barrier()  # until no rank needs the publisher
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
