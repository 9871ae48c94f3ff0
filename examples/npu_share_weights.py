"""A trainer gives its weights to an inference process by IPC. The memory is counted once.

This is an ordinary torch_npu program.

hixl run --npu examples/npu_share_weights.py
"""

import torch
import torch.multiprocessing as mp
import torch_npu
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor

WIDTH, DEPTH = 2048, 8
DEVICE_ARGUMENT = 6  # of the function that rebuilds a tensor


def build_model():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))


def answer(model):
    with torch.no_grad():
        return model(torch.ones(WIDTH, device="npu")).sum().item()


def serve(trainer):
    """Runs on the trainer's weights, and answers each request."""
    torch_npu.npu.set_device(0)
    weights = {}
    for name, (rebuild, arguments) in trainer.recv().items():
        arguments = list(arguments)
        arguments[DEVICE_ARGUMENT] = torch.npu.current_device()
        weights[name] = rebuild(*arguments)
    with torch.device("meta"):
        model = build_model()
    model.load_state_dict(weights, assign=True)
    while trainer.recv() == "answer":
        trainer.send((answer(model), torch.npu.memory_allocated()))


def main():
    context = mp.get_context("spawn")
    server, trainer = context.Pipe()
    process = context.Process(target=serve, args=(trainer,), daemon=True)
    process.start()
    trainer.close()

    torch.manual_seed(0)
    model = build_model().npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    server.send({name: reduce_tensor(each) for name, each in model.state_dict().items()})

    for step in range(3):
        torch.npu.synchronize()
        server.send("answer")
        served, servers_bytes = server.recv()
        print(f"step {step}: the trainer gets {answer(model):.4f}, and the server {served:.4f}")
        model(torch.ones(WIDTH, device="npu")).sum().backward()
        optimizer.step()  # in place, so the server has the new weights too
        optimizer.zero_grad()

    trainers_bytes = torch.npu.memory_allocated()
    print(f"allocated: {trainers_bytes >> 20} MiB by the trainer, {servers_bytes} B by the server")
    server.send("stop")
    process.join()


if __name__ == "__main__":
    main()
