"""Checks of the device `npu`. They run in one process that has opted in."""

import copy
import gc
import importlib.metadata
import io
import os
import pickle
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import hixl
from collectives.npu import NotCoveredError
from hixl.base.units import MiB
from hixl.trace import live
from tests.collectives.checklist import Checklist

CAPACITY = 256 * MiB
CHECKS = Checklist()


def run():
    return CHECKS.run()


def assert_same(on_npu, on_cpu, **tolerance):
    assert_close(on_npu, on_cpu, check_device=False, **tolerance)


def operators_in(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return {event.name for event in profile.events()}


@CHECKS.add
def tensors_lie_in_the_hixl_device(comm):
    before = hixl.current_device().usage().used_bytes
    x = torch.ones(8 * MiB, device="npu")
    y = x + x  # which the CPU kernel allocates
    assert hixl.current_device().usage().used_bytes == before + 64 * MiB
    assert torch.npu.max_memory_allocated() == torch.npu.memory_allocated() == 64 * MiB
    (shown,) = (each for each in live.devices() if each.pid == os.getpid())  # as `hixl smi` does
    assert shown.device_used_bytes == before + 64 * MiB
    assert torch.npu.mem_get_info() == (CAPACITY - before - 64 * MiB, CAPACITY)
    gathered = comm.all_gather(y[:3])  # hixl's own calls take NPU tensors too
    assert gathered.is_npu and gathered.flatten().tolist() == [2, 2, 2]
    del x, y
    assert (torch.npu.memory_allocated(), torch.npu.memory_reserved() >= 64 * MiB) == (0, True)
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.max_memory_reserved() == 0
    assert hixl.current_device().usage().used_bytes == before


@CHECKS.add
def going_past_the_capacity_raises_and_the_cache_makes_room(_):
    torch.empty(200 * MiB, dtype=torch.uint8, device="npu")  # now cached, and too small
    held = torch.empty(230 * MiB, dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory.*HIXL_DEVICE_MEMORY"):
        held + 1
    assert torch.npu.memory_stats()["num_ooms"] == 1
    del held
    torch.npu.empty_cache()
    torch.npu.set_per_process_memory_fraction(0.25)
    with pytest.raises(torch.OutOfMemoryError, match="allows 64 MiB"):
        torch.empty(65 * MiB, dtype=torch.uint8, device="npu")
    torch.npu.set_per_process_memory_fraction(1.0)


@CHECKS.add
def blocks_never_overlap_and_all_come_back(_):
    failures = []

    def churn(seed):
        rng, held = random.Random(seed), {}
        for number in range(1500):
            held[number] = torch.full([int(2 ** rng.uniform(0, 19))], number, device="npu")
            if len(held) > 20:
                tensor = held.pop(key := rng.choice([*held]))
                failures.extend([key] * bool(tensor.ne(key).any()))
            if number % 500 == 0:
                torch.npu.empty_cache()

    threads = [threading.Thread(target=churn, args=[seed]) for seed in range(2)]
    for method in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            method(thread)
    torch.npu.empty_cache()
    assert not failures and torch.npu.memory_reserved() == 0
    assert torch.npu.memory_stats()["allocation.all.freed"] > 3000


@CHECKS.add
def mixing_devices_raises(_):
    x, on_cpu = torch.ones(3).npu(), torch.ones(3)
    mistakes = (
        lambda: x + on_cpu,
        lambda: x + x.to("npu:1"),
        lambda: torch.cat([x, on_cpu]),
        lambda: torch.add(x, x, out=on_cpu),
        lambda: torch.tensor(1.0).add_(x.sum()),
        lambda: on_cpu[x.long()],
        lambda: nn.Linear(3, 3)(x),
        lambda: nn.Conv1d(1, 1, 1)(x[None]),
        lambda: nn.Embedding(3, 3).npu()(on_cpu.long()),
    )
    for mistake in mistakes:
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        x.numpy()
    with pytest.raises(RuntimeError, match="'npu' device type for generator"):
        torch.randn(3, device="npu", generator=torch.Generator())
    assert (x * torch.tensor(2.0))[on_cpu.long()].tolist() == [2, 2, 2]  # a card allows these


@CHECKS.add
def views_resizing_and_aliasing_are_as_on_the_cpu(_):
    def play(device):
        base = torch.arange(12.0, device=device)
        view, out = base.view(3, 4)[1], base.new_empty(0)
        alias = out.detach()
        view.mul_(2)
        assert torch.add(base, 1, out=out) is out
        assert alias.untyped_storage().nbytes() == 48
        base.resize_(1000)[12:] = 0
        view.add_(1)  # it has followed the storage to its new place
        values, indices = base.new_empty(0), base.new_empty(0, dtype=torch.int64)
        torch.topk(base, 3, out=(values, indices))
        with pytest.raises(RuntimeError, match="single memory location"):
            base[1:].add_(base[:-1])
        base.untyped_storage().resize_(48)
        return out, view, values, indices, torch.view_as_real(torch.complex(view, view).conj() * 2)

    assert_same(play("npu:2"), play("cpu"))
    assert {each.device for each in play("npu:2")} == {torch.device("npu:2")}


@CHECKS.add
def the_current_device_is_chosen_per_thread(_):
    assert torch.npu.device_count() == 4 and torch.npu.current_device() == 0
    with torch.npu.device("npu:3"):
        assert torch.ones(1).npu().device == torch.ones(1, device="npu").device
        assert torch.npu.FloatTensor([1]).device.index == 3
        assert torch.npu.get_device_properties().uuid.int == 7
    assert torch.ones(1).to(0).device == torch.ones(1).npu().device == torch.device("npu:0")
    for mistake in lambda: torch.npu.set_device(4), lambda: torch.ones(1).to("npu:4"):
        with pytest.raises(RuntimeError, match="invalid device npu:4: this process sees 4"):
            mistake()


@CHECKS.add
def each_device_has_its_own_random_numbers_which_equal_the_cpus(_):
    def draw(device):
        dropped = F.dropout(torch.ones(50, device=device))
        return torch.randn(50, device=device), torch.randperm(9, device=device), dropped

    torch.manual_seed(5)
    state = torch.npu.get_rng_state()
    first, second, expected = draw("npu:0"), draw("npu:1"), draw("cpu")
    assert_same([first, second], [expected, expected])
    assert not draw("npu")[0].equal(first[0])
    torch.npu.set_rng_state(state)
    assert_same(draw("npu"), expected)
    own = torch.Generator("npu").manual_seed(7)
    reference = torch.rand(9, generator=torch.Generator().manual_seed(7))
    assert_same(torch.rand(9, device="npu", generator=own), reference)


class Mixture(nn.Module):
    """The layers for which PyTorch chooses a kernel by the device."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.Dropout(), nn.SiLU())
        self.lstm, self.gru = nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        x = torch.utils.checkpoint.checkpoint(self.front, x, use_reentrant=False)
        padding = torch.zeros(4, 8, dtype=torch.bool, device=x.device)
        return self.encoder(self.gru(self.lstm(x)[0])[0], src_key_padding_mask=padding)


@CHECKS.add
def training_gives_the_cpus_results(_):
    def train(model, x):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(F.mse_loss(model(x), x[..., :8]))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        with torch.inference_mode():
            return losses, model.state_dict(), model.eval()(x)

    model, x = Mixture(), torch.randn(4, 8, 10)
    assert_same(train(copy.deepcopy(model).npu(), x.npu()), train(model, x), atol=1e-4, rtol=1e-4)


@CHECKS.add
def moving_a_module_keeps_its_parameters(_):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for device in "npu", "npu:1", "cpu":
        model.to(device)(torch.ones(2, device=device)).sum().backward()
        assert model[0].weight is model[1].weight is weight
        assert weight.device == weight.grad.device == torch.ones(1, device=device).device


@CHECKS.add
def composite_operators_take_the_cpus_fast_kernels(_):
    def step():
        x = torch.randn(2, 4, 32, 32, device="npu", requires_grad=True)
        y = F.conv2d(F.scaled_dot_product_attention(x, x, x), x[:, :, :5, :5].detach())
        F.layer_norm(y, [28]).sum().backward()

    used = operators_in(step)
    attention = "aten::_scaled_dot_product_flash_attention_for_cpu"
    assert {attention, f"{attention}_backward", "aten::mkldnn_convolution"} <= used
    assert "aten::native_batch_norm" not in used  # which the generic layer_norm would call


@CHECKS.add
def autocast_and_the_scaler_work(_):
    layer, x = nn.Linear(4, 4).npu(), torch.ones(2, 4).npu()
    with torch.npu.amp.autocast():
        assert (layer(x).dtype, layer(x).softmax(0).dtype) == (torch.float16, torch.float32)
        assert torch.dot(layer(x)[0], x[0]).dtype == torch.float32
        assert (x.cpu() @ x.cpu().T).dtype == torch.float32
    with torch.autocast("npu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.float32

    for is_dynamic, scale in (True, 2.0**19), (False, 2.0**20):
        optimizer, before = torch.optim.SGD(layer.parameters(), 1.0), layer.weight.clone()
        scaler = torch.npu.amp.GradScaler(2.0**20, dynamic=is_dynamic)
        for factor in 1, 2.0**-10:  # the first step overflows
            assert layer.weight.equal(before)
            optimizer.zero_grad()
            with torch.npu.amp.autocast():
                loss = layer(x).sum() * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == scale
        assert_close(layer.weight, before - 2.0**-9)


@CHECKS.add
def float16_products_are_rounded_once(_):
    def products(x, weight):
        weight.requires_grad_()
        image = F.conv2d(x.view(2, 4, 8, 8), weight.view(16, 4, 4, 4))
        return x @ weight.T, image, torch.autograd.grad(image.sum(), weight)[0]

    x, weight = torch.randn(8, 64).half(), torch.randn(16, 64).half()
    expected = [each.half() for each in products(x.float(), weight.float())]
    assert_same(list(products(x.npu(), weight.npu())), expected, atol=1e-2, rtol=2e-3)
    with pytest.raises(RuntimeError, match="same dtype"):
        x.npu() @ weight.npu().T.float()


@CHECKS.add
def the_older_names_work(_):
    import torch_npu

    assert importlib.metadata.version("torch_npu") == torch_npu.__version__
    x = torch.ones(2).type(torch.npu.HalfTensor)
    assert isinstance(x, torch.npu.HalfTensor) and not isinstance(x, torch.npu.FloatTensor)
    weight = nn.Parameter(torch.npu.FloatTensor([0, 0]))
    optimizer = torch_npu.optim.NpuFusedSGD([weight], lr=1)
    weight.grad = torch.npu.FloatTensor([3, 4])
    assert optimizer.clip_grad_norm_fused_(1) == 5
    optimizer.step()
    assert_same(weight.data, torch.tensor([-0.6, -0.8]))


@CHECKS.add
def saved_tensors_come_back_on_their_device(_):
    base = torch.arange(6.0).to("npu:1")
    torch.save([base, base[2:]], file := io.BytesIO())
    for where, expected in (None, "npu:1"), ("cpu", "cpu"), ("npu:2", "npu:2"):
        whole, part = torch.load(io.BytesIO(file.getvalue()), map_location=where)
        part.zero_()
        assert (str(whole.device), whole.tolist()) == (expected, [0, 1, 0, 0, 0, 0])
    assert_close(pickle.loads(pickle.dumps(base)), base)
    assert_close(copy.deepcopy(base), base)


@CHECKS.add
def streams_and_events_keep_their_order(_):
    side, default = torch.npu.Stream("npu:1"), torch.npu.default_stream()
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    with pytest.raises(RuntimeError, match="be recorded"):
        start.elapsed_time(end)
    side.wait_stream(default)
    with torch.npu.stream(side):
        assert (torch.npu.current_stream(), torch.npu.current_device()) == (side, 1)
        start.record()
        x = torch.ones(9, device="npu", requires_grad=True)
        y = x.sum()
        end.record()
    assert (torch.npu.current_stream(), torch.npu.current_stream(1).stream_id) == (default, 0)
    default.wait_event(end)
    x.record_stream(side)
    y.backward()
    torch.npu.synchronize()
    assert end.query() and side.query() and start.elapsed_time(end) > 0 and x.grad.sum() == 9


@CHECKS.add
def a_data_loader_pins_and_its_forked_workers_cannot_use_the_device(_):
    x = torch.ones(3).npu()
    loader = torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1, pin_memory=True)
    batches = list(loader)
    assert batches[1].is_pinned() and not torch.ones(1).is_pinned()
    assert batches[1].npu(non_blocking=True).to("cpu", non_blocking=True).tolist() == [2, 3]
    torch.accelerator.empty_host_cache()
    if (child := os.fork()) == 0:
        try:
            x.zero_()
        except RuntimeError as error:
            os._exit(7 if "start method 'spawn'" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7 and x.sum() == 3


@CHECKS.add
def what_is_not_covered_says_so(_):
    import torch_npu

    x = torch.ones(2, 2).npu()
    for call in (
        lambda: torch_npu.npu_no_such_operator(x),
        lambda: torch.npu.set_dump("file"),
        x.to_sparse,
        lambda: torch.cudnn_affine_grid_generator(x, 1, 1, 1, 1),
    ):
        with pytest.raises(NotCoveredError, match="not covered by hixl's simulated NPU"):
            call()
    with pytest.raises(RuntimeError, match=r'"inductor" .* is not covered'):
        torch.compile(torch.sin)(x)
    assert not hasattr(torch_npu, "npu_no_such_operator")
    with pytest.raises(ImportError, match=r"torch_npu\.no_such_module is not covered"):
        from torch_npu import no_such_module  # noqa: F401


@CHECKS.add
def nothing_stays_allocated(_):
    gc.collect()
    assert [torch.npu.memory_allocated(index) for index in range(4)] == [0, 0, 0, 0]


@CHECKS.add
def transfer_to_npu_redirects_cuda(_):  # the last check, since it cannot be undone
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    assert torch.cuda.is_available() and torch.cuda.device_count() == 4
    torch.cuda.set_device("cuda:1")
    model = nn.Sequential(nn.LazyLinear(2)).to(torch.device("cuda"))
    x = torch.randn(2, 2, device="cuda", generator=torch.Generator("cuda"))
    with torch.device("cuda:1"):
        made = [torch.eye(2), x.cpu().cuda(), x.new_ones(1, device="cuda"), torch.cuda.IntTensor(1)]
    for autocast in torch.cuda.amp.autocast(), torch.autocast("cuda"):
        with autocast:
            assert model(x).dtype == torch.float16
    made.append(torch.amp.GradScaler().scale(x))
    torch.save(x.cpu(), file := io.BytesIO())
    made.append(torch.load(io.BytesIO(file.getvalue()), map_location="cuda:1"))
    assert {(str(each.device), each.is_cuda) for each in made} == {("npu:1", True)}
    assert torch.ones(1).device.type == "cpu" and torch.cuda.memory_allocated("cuda:1") > 0
