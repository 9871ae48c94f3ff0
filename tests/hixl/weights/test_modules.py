"""Running a PyTorch module on shared weights."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model

import hixl
from hixl.weights import attach

TOKENS = torch.tensor([1, 5, 2])


def model(seed, dtype=torch.float32, width=8, tied=True):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(10, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 10)
    if tied:
        layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(dtype).eval()


def file_behind(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < stop:
            return line
    return ""


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_runs_on_each_version_in_place(name, publisher, tmp_path, dtype, device):
    with torch.device(device):
        served = model(0)
    for seed in (1, 2, 3):
        trained = model(seed, dtype)
        save_model(trained, tmp_path / "x.safetensors")  # which keeps one name of a tied pair
        publisher.publish([trained, trained.state_dict(), tmp_path][seed - 1])
        weights = attach(name)
        assert weights.load_into(served) is served
        assert torch.equal(served(TOKENS), trained(TOKENS)) and served[2].weight is served[0].weight
        assert "hixl-weights" in file_behind(served[2].bias.data_ptr())


def test_a_write_through_a_tensor_stays_in_its_module(name, publisher):
    publisher.publish(trained := model(1))
    careless = (weights := attach(name)).load_into(model(0))
    careless[2].bias.data.zero_()
    assert not careless[2].bias.any()
    assert weights["2.bias"].all() and weights.tensors()["2.bias"].all()
    assert torch.equal(weights.load_into(careless)(TOKENS), trained(TOKENS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"2.bias": torch.ones(11)}, r"'2.bias' has shape \[11\], but the module's is \[10\]"),
        ({"2.bias": torch.ones(10, dtype=torch.int8)}, "'2.bias' is torch.int8"),
        ({"2.bias": None}, "'2.bias' is in the module, but not in the weights"),
        ({"extra": torch.ones(1)}, "'extra' is in the weights, but not in the module"),
        ({"2.weight": torch.ones(10, 8)}, "'0.weight' and '2.weight' are tied"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name_and_change_nothing(
    name, publisher, change, cause
):
    state, served = {**model(1).state_dict(), **change}, model(0)
    publisher.publish({key: tensor for key, tensor in state.items() if tensor is not None})
    with pytest.raises(hixl.UsageError, match=cause):
        attach(name).load_into(served)
    assert torch.equal(served(TOKENS), model(0)(TOKENS))


def test_a_part_of_a_module_can_be_loaded(name, publisher):
    publisher.publish({"2.bias": torch.ones(10), "extra": torch.ones(1)})
    assert attach(name).load_into(model(0), strict=False)[2].bias.tolist() == [1] * 10
