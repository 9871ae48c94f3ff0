"""A real model trains through Accelerate and the Trainer, to the same losses as on Gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import HIXL, MODEL, ROOT, fetch_model, isolated

NUM_STEPS = 3


def model_and_rows():
    """The upper layers are left out and the embedding is frozen, to keep the test short."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=4)
    model.get_input_embeddings().requires_grad_(False)
    text = (ROOT / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    return model, [{"input_ids": row, "labels": row} for row in ids[: 12 * 16].view(12, 16)]


def with_trainer(folder):
    from transformers import Trainer, TrainingArguments

    model, rows = model_and_rows()
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(
        folder, use_cpu=True, max_steps=NUM_STEPS, logging_steps=1, learning_rate=1e-3, **sizes
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:3])
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return [*losses, trainer.evaluate()["eval_loss"]]


def with_accelerate():
    import torch
    from accelerate import Accelerator

    accelerator, (model, rows), losses = Accelerator(cpu=True), model_and_rows(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    loader = torch.utils.data.DataLoader(rows, batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step(), optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    return losses


def train(folder, rank):
    import torch.distributed as dist
    from accelerate.state import AcceleratorState

    results = {}
    for backend in "gloo", "hixl":
        store = {"init_method": f"file://{folder}/{backend}.store"}
        dist.init_process_group(backend, rank=rank, world_size=2, **store)
        results[backend] = [with_accelerate(), with_trainer(f"{folder}/{backend}")]
        assert dist.get_backend() == backend
        dist.destroy_process_group()
        AcceleratorState._reset_state(reset_partial_state=True)
    Path(folder, f"{rank}.json").write_text(json.dumps(results))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_losses_are_those_on_gloo(tmp_path, monkeypatch):
    fetch_model()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [*isolated(), HIXL, "run", "-n", "2", "-m", __name__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and first["hixl"] == first["gloo"]
    for losses in first["hixl"]:
        assert len(losses) >= NUM_STEPS and losses[-1] < losses[0]
    assert (tmp_path / f"hixl/checkpoint-{NUM_STEPS}/model.safetensors").exists()


if __name__ == "__main__":
    train(sys.argv[1], int(os.environ["RANK"]))
