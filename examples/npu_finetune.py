"""Fine-tunes a Hugging Face model with DDP, on NPUs and then on CPUs, and compares the losses.

This is an ordinary torch_npu program. It needs transformers.

hixl run --npu -n 2 examples/npu_finetune.py
HIXL_NPU=1 torchrun --nproc-per-node 2 examples/npu_finetune.py
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch_npu
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

SENTENCES = [
    "A rank is one process of a job, and has one device.",
    "An all-reduce leaves the sum of all ranks on every rank.",
    "A slow rank makes all the other ranks wait for it.",
    "The gradients are averaged while the backward pass still runs.",
]


def fine_tune(options, device, group):
    """Returns the mean loss of all ranks in each step."""
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    model = DistributedDataParallel(model.train(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-3)
    sentence = SENTENCES[dist.get_rank() % len(SENTENCES)]
    tokens = AutoTokenizer.from_pretrained(options.model)(sentence, return_tensors="pt").to(device)

    torch.manual_seed(dist.get_rank())  # for dropout
    losses = []
    for _ in range(options.steps):
        loss = model(**tokens, labels=tokens.input_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach(), group=group)
        losses.append(total.item() / dist.get_world_size())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    on_npu = fine_tune(options, "npu", dist.group.WORLD)
    on_cpu = fine_tune(options, "cpu", dist.new_group(backend="gloo"))

    if dist.get_rank() == 0:
        for step, (npu_loss, cpu_loss) in enumerate(zip(on_npu, on_cpu, strict=True)):
            print(f"step {step}: loss {npu_loss:.5f} on NPUs, {cpu_loss:.5f} on CPUs")
        print(f"peak NPU memory: {torch.npu.max_memory_allocated() >> 20} MiB")
    dist.destroy_process_group()
    torch.testing.assert_close(on_npu, on_cpu, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
