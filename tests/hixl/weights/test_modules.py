"""Running a PyTorch module on shared weights."""

import gc
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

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


@pytest.mark.parametrize("mapping", [None, {}])
@pytest.mark.parametrize("is_for_inference", [False, True])
def test_inference_mode_of_a_load_does_not_matter(name, publisher, mapping, is_for_inference):
    publisher.publish(trained := model(1))
    with torch.inference_mode(is_for_inference):
        served = model(0)
    with torch.inference_mode(not is_for_inference):
        attach(name).load_into(served, mapping=mapping)
    assert {tensor.is_inference() for tensor in served.parameters()} == {is_for_inference}
    with torch.inference_mode(is_for_inference):
        assert torch.equal(served(TOKENS), trained(TOKENS))


def test_loading_a_version_unmaps_the_one_before_without_a_collection(name, publisher):
    served, counts = model(0), []
    gc.disable()
    try:
        for seed in range(5):
            publisher.publish(model(seed))
            attach(name).load_into(served)
            counts.append(Path("/proc/self/maps").read_text().count("hixl-weights"))
    finally:
        gc.enable()
    assert counts[-1] <= counts[2]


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
        ({"2.bias": torch.ones(11)}, r"size mismatch for 2.bias: .*\[11\].*\[10\]"),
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


def test_a_part_of_a_module_can_be_loaded_and_the_rest_is_named(name, publisher, caplog):
    state = {**model(1).state_dict(), "2.bias": torch.ones(10), "1.extra": torch.ones(1)}
    publisher.publish({key: state[key] for key in state.keys() - {"1.bias", "2.weight"}})
    assert attach(name).load_into(model(0), strict=False)[2].bias.tolist() == [1] * 10
    assert "only the module has, such as 1.bias" in caplog.text and "1.extra" in caplog.text
    assert attach(name).load_matching(checkpointed(model(0))) == (["1.bias"], ["1.extra"])
    with pytest.raises(hixl.UsageError, match="no name in common"):
        attach(name).load_matching(torch.nn.Linear(1, 1))


def checkpointed(module):
    return checkpoint_wrapper(torch.nn.Sequential(*map(checkpoint_wrapper, module)))


def compiled(module):
    return torch.compile(torch.nn.Sequential(*(torch.compile(x, backend="eager") for x in module)))


@pytest.mark.parametrize(
    "wrap",
    [checkpointed, torch.nn.DataParallel, pytest.param(compiled, marks=pytest.mark.slow)],
)
def test_a_wrapper_on_either_side_changes_no_name(name, publisher, wrap):
    trained = model(1)
    physical = dict(wrap(trained).named_parameters()) | dict(wrap(trained).named_buffers())
    for published in (trained, wrap(trained), wrap(trained).state_dict(), physical):
        publisher.publish(published)
        for wrap_reader in (wrap, lambda module: module):
            assert attach(name).load_matching(wrap_reader(served := model(0))) == ([], [])
            assert torch.equal(served(TOKENS), trained(TOKENS))
            assert "hixl-weights" in file_behind(served[2].bias.data_ptr())


class Hooked(torch.nn.Linear):
    """Saves its weight transposed under another name, and has state that no tensor of it saves."""

    def __init__(self):
        super().__init__(3, 3)
        self.scale = torch.rand(())
        self.register_buffer("total", self.bias.detach().sum(), persistent=False)
        self.register_state_dict_post_hook(
            lambda _, state, at, *__: state.update({at + "kernel": state.pop(at + "weight").T})
        )
        self.register_load_state_dict_pre_hook(
            lambda _, state, at, *__: state.update({at + "weight": state.pop(at + "kernel").T})
        )
        self.register_load_state_dict_post_hook(Hooked.add_up)

    def add_up(self, _):
        self.total.copy_(self.bias.detach().sum())

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state

    def forward(self, inputs):
        return super().forward(inputs) * self.scale + self.total


LAYERS = {
    "hooks": Hooked,
    "weight norm": lambda: parametrizations.weight_norm(torch.nn.Linear(3, 3)),
    "spectral norm": lambda: parametrizations.spectral_norm(torch.nn.Linear(3, 3)),
    "old spectral norm": lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(3, 3)),
}


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_module_loads_as_with_load_state_dict(name, publisher, monkeypatch, layer, swaps):
    trained, served, expected = (checkpointed([layer()]).eval() for _ in range(3))
    expected.load_state_dict(trained.state_dict())
    publisher.publish({key: x.contiguous() for key, x in trained.state_dict().items()})
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swaps)
    attach(name).load_into(served)
    assert torch.equal(served(torch.ones(3)), expected(torch.ones(3)))
    assert "hixl-weights" in file_behind(served[0].bias.data_ptr())


def test_a_refused_load_leaves_a_module_on_meta_until_its_unsaved_buffer_is_given(name, publisher):
    with torch.device("meta"):
        (served := model(0)).register_buffer("table", torch.zeros(2), persistent=False)
    publisher.publish(state := model(1).state_dict())
    with pytest.raises(hixl.UsageError, match="'table' is in no state dict"):
        attach(name).load_into(served)
    assert all(tensor.is_meta for tensor in served.state_dict().values())
    publisher.publish({**state, "table": torch.ones(2)})
    assert attach(name).load_into(served).table.tolist() == [1, 1]


def test_a_recurrent_layer_on_meta_runs_on_the_weights(name, publisher):
    """It keeps weak references to its parameters, and a list of them."""
    publisher.publish(trained := torch.nn.LSTM(3, 3))
    served = attach(name).load_into(torch.nn.LSTM(3, 3, device="meta"))
    assert torch.equal(served(torch.ones(2, 3))[0], trained(torch.ones(2, 3))[0])
