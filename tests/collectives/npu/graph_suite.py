"""Graphs on one rank. Eager mode is the reference."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch_npu
import torchair
from torch import nn

import hixl
from collectives.npu import NotCoveredError
from collectives.npu.graphs.state import CaptureError
from tests.collectives.checklist import Checklist
from tests.collectives.npu.operator_suite import assert_refused, random

CHECKS = Checklist()
aten = torch.ops.aten


def captured(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = function()
    return graph, result


def compiled(function, **options):
    return torch.compile(function, backend="npugraph_ex", fullgraph=True, options=options)


def targets(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


@CHECKS.add
def a_capture_runs_nothing_and_a_replay_uses_the_captured_addresses(_):
    inputs, counter = {"x": torch.ones(3).npu()}, torch.zeros(1).npu()

    def step():
        assert torch.npu.is_current_stream_capturing()
        counter.add_(1)
        result = inputs["x"] * 2 + counter
        result[0] = 7
        return result

    graph, y = captured(step)
    assert counter.item() == 0 and y.isnan().all() and not torch.npu.is_current_stream_capturing()
    graph.replay()
    assert y.tolist() == [7, 3, 3]
    inputs["x"].copy_(torch.arange(3.0))
    with torch.autocast("npu"):
        graph.replay()
    assert y.tolist() == [7, 4, 6]
    inputs["x"] = torch.zeros(3).npu()
    assert_refused(CaptureError, "shape [3] that aten.mul.Tensor uses has been freed", graph.replay)
    graph.reset()
    assert_refused(CaptureError, "needs a capture", graph.replay)
    assert_refused(CaptureError, "default stream", graph.capture_begin)


@CHECKS.add
def a_freed_input_is_found_for_a_step_that_runs_in_python(_):
    inputs = [torch.ones(3).npu()]
    graph, y = captured(lambda: torch.bernoulli(inputs[0]))
    graph.replay()
    assert y.tolist() == [1] * 3
    inputs.clear()
    assert_refused(CaptureError, "aten.bernoulli.default uses has been freed", graph.replay)


@CHECKS.add
def a_replay_copies_pinned_scalars_and_keeps_the_value_of_other_scalars(_):
    x, factor = torch.ones(4).npu(), torch.tensor(2.0)
    rate, loss = (torch.zeros(()).pin_memory() for _ in range(2))

    def step():
        loss.copy_(x.sum() * rate.to("npu", non_blocking=True) * factor, non_blocking=True)
        x[0].copy_(rate, non_blocking=True)

    graph, _ = captured(step)
    rate.fill_(7), factor.fill_(100), graph.replay()
    assert (loss.item(), x[0].item()) == (4 * 7 * 2, 7)


@CHECKS.add
def a_resized_tensor_keeps_its_values_and_leaves_other_tensors_alone(_):
    x, large = torch.ones(128).npu(), torch.ones(1000).npu()

    def step():
        grown, used, out, freed, late = x + 1, x + 2, x + 3, torch.bernoulli(x), x + 4
        total = used.resize_(1000)[:128] + freed
        freed.untyped_storage().resize_(0)
        del freed
        return grown.resize_(1000), total, torch.add(large, 4, out=out.resize_(0)), x + 5, late

    graph, results = captured(step)
    results[-1].untyped_storage().resize_(0)
    others = [torch.zeros(128).npu() for _ in range(20)]
    graph.replay()
    assert [each[:128].unique().tolist() for each in results[:-1]] == [[2], [4], [5], [6]]
    assert not torch.cat(others).any()


@CHECKS.add
def an_optimizer_must_count_its_steps_on_the_device(_):
    def train(use_graph, **options):
        weight = nn.Parameter(torch.ones(3).npu())
        optimizer, weight.grad = torch.optim.Adam([weight], 0.1, **options), torch.ones(3).npu()
        optimizer.step()
        step = captured(optimizer.step)[0].replay if use_graph else optimizer.step
        for gradient in range(-1, 4):
            weight.grad.fill_(gradient), step()
        return weight

    assert_refused(CaptureError, "Adam without capturable=True", train, True)
    for option in "capturable", "fused":
        torch.testing.assert_close(train(True, **{option: True}), train(False))


@CHECKS.add
def host_synchronization_ends_a_capture(_):
    x, host, other = random(4), torch.ones(4), captured(lambda: None)[0]
    for words, mistake in [
        ("item()", lambda: x.sum().item()),
        ("item()", lambda: bool(x[0] > 0)),
        ("and the host", x.cpu),
        ("and the host", x.tolist),
        ("and the host", host.npu),
        ("from the host", lambda: torch.tensor([1.0], device="npu")),
        ("from the host", lambda: x[[0, 1]]),
        ("Printing", lambda: str(x)),
        ("aten.equal", lambda: torch.equal(x, x)),
        ("shape depends on the data", x.nonzero),
        ("shape depends on the data", lambda: x[x > 0]),
        ("synchronize()", torch.npu.synchronize),
        ("synchronize()", lambda: torch.npu.current_stream().synchronize()),
        ("second capture", lambda: captured(x.neg)),
        ("replay()", other.replay),
    ]:
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_refused(CaptureError, words, captured, mistake)
        assert torch.npu.current_stream() == torch.npu.default_stream()
    hidden = lambda: assert_refused(CaptureError, "item()", x[0].item)  # noqa: E731
    assert_refused(CaptureError, "an earlier error", captured, hidden)
    assert "npu" in str(x)


@CHECKS.add
def models_replay_as_they_run(_):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, norm_first=True)
    convolution = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GELU())
    table, gamma = nn.Embedding(9, 16).npu(), random(16)

    def mixed(x):
        values, ids = torch_npu.npu_rms_norm(x, gamma)[0].topk(3)
        rows = table(ids % 9).half().sum(2) + torch.arange(16, device="npu")
        return torch.cat([rows.float(), values.softmax(-1)], -1).sort(1)[0]

    def losses(x):
        bags = nn.functional.embedding_bag(x.argmax(-1) % 9, table.weight)
        return nn.functional.smooth_l1_loss(x[:, 0], bags) + nn.functional.one_hot(x.argmax(), 160)

    for model, x in [
        (losses, random(2, 5, 16)),
        (layer.npu().eval(), random(2, 5, 16)),
        (convolution.npu().eval(), random(2, 3, 8, 8)),
        (mixed, random(2, 5, 16)),
    ]:
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                graph, y = captured(lambda: model(x))  # noqa: B023
            for _ in range(2):
                x.normal_()
                graph.replay()
                torch.testing.assert_close(y, model(x).detach())


@CHECKS.add
def elementwise_operators_replay_bit_for_bit(_):
    unary = torch.exp, torch.neg, torch.rsqrt, torch.sigmoid, torch.sqrt, torch.tanh, aten.silu
    binary = torch.add, torch.sub, torch.mul, torch.div, torch.pow
    for dtype in torch.float32, torch.float64, torch.bfloat16, torch.float16:
        x, row, single = random(40, 6, dtype=dtype).t(), random(40, dtype=dtype), random(1)
        others = x, row, row[:1], single, single[0], torch.tensor(0.7), 0.1, 3

        def results(x=x, others=others):
            pairs = [function(x, other) for function in binary for other in others]
            return [*pairs, *(function(x) for function in unary), x.sub(others[1], alpha=0.3)]

        graph, outputs = captured(results)
        for _ in range(2):
            x.normal_(), row.normal_(), single.normal_(), graph.replay()
            torch.testing.assert_close(outputs, results(), rtol=0, atol=0, equal_nan=True)


@CHECKS.add
def a_training_step_replays_with_new_random_numbers(_):
    losses = []
    for use_graph in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.LayerNorm(8), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.npu().parameters(), 0.1)
        labels = torch.tensor([0, 2, 1, 1]).npu()

        def step(model=model, optimizer=optimizer, labels=labels):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(torch.randn(4, 4, device="npu")), labels)
            loss.backward()
            optimizer.step()
            return loss

        if use_graph:
            graph, loss = captured(step)
        losses.append([(graph.replay() or loss if use_graph else step()).item() for _ in range(4)])
    torch.testing.assert_close(*losses)
    assert len(set(losses[1])) == 4


@CHECKS.add
def a_graph_reuses_the_memory_of_dropped_tensors(_):
    x = torch.zeros(1 << 18).npu()

    def chain(y=x):
        for _ in range(50):
            y = y + 1
        return y

    before = torch.npu.memory_allocated()
    graph, y = captured(chain)
    graph.replay()
    assert (y == 50).all() and torch.npu.memory_allocated() - before == 2 << 20
    del graph, y
    assert torch.npu.memory_allocated() == before


@CHECKS.add
def operators_of_the_program_are_captured(_):
    source = "void add(int64_t i, int64_t n, const float* x, float* total) { total[i] += x[i]; }"
    add = hixl.Kernel(source, "add").register_operator(
        "suite::add(Tensor x, Tensor(a!) total) -> ()", num_blocks=lambda x, _: x.numel()
    )
    library = torch.library.Library("suite", "FRAGMENT")
    library.impl(library.define("no_shapes(Tensor x) -> Tensor"), lambda x: x.repeat(2), "CPU")
    x, total = torch.ones(3).npu(), torch.zeros(3).npu()
    graph, y = captured(lambda: add(x * 2, total) or torch.ops.suite.no_shapes(total))
    graph.replay(), graph.replay()
    assert y.tolist() == [4] * 6

    step = compiled(lambda x: add(x + 1, total) or total * 10)
    assert [step(x + n)[0].item() for n in range(3)] == [60, 90, 130]


@CHECKS.add
def compile_copies_inputs_and_overwrites_outputs(_):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).npu()
    inputs = [random(rows, 4) for rows in (2, 2, 3, 5, 3)]
    with torch.no_grad():
        fast, safe = compiled(model), compiled(model, clone_output=True)
        for x in inputs:
            torch.testing.assert_close(fast(x), model(x))
        first, second = fast(inputs[0]), fast(inputs[1])
        assert first.data_ptr() == second.data_ptr()
        first, second = safe(inputs[0]), safe(inputs[1])
        torch.testing.assert_close(first, model(inputs[0]))
        model[0].weight.data = random(4, 4)
        torch.testing.assert_close(fast(inputs[1]), model(inputs[1]))
        graph, y = captured(lambda: fast(inputs[1]))
        inputs[1].neg_(), graph.replay()
        torch.testing.assert_close(y, model(inputs[1]))
    fast(inputs[0]).sum().backward()
    assert model[0].weight.grad is not None

    view = compiled(lambda x: (x[1:], x.sum()))
    for x in random(9)[2:6], random(9)[3:7]:
        torch.testing.assert_close(view(x), (x[1:], x.sum()))
    assert_refused(Exception, "option 'mistake'", compiled(torch.sin, mistake=1), inputs[0])


@CHECKS.add
def threads_get_their_own_results_from_one_compiled_function(_):
    inside, second_is_done = threading.Event(), threading.Event()

    @torch.library.custom_op("suite::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        if x[0] == 1:
            inside.set()
            second_is_done.wait(0.2)  # the second call cannot run meanwhile, so this times out
        return x.clone()

    pause.register_fake(torch.empty_like)
    fast = compiled(lambda x: pause(x) * 2, clone_output=True)
    zero, one, two = (torch.full([3], value).npu() for value in (0.0, 1.0, 2.0))
    fast(zero)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(fast, one)
        assert inside.wait(30)
        second = fast(two)
        second_is_done.set()
        assert (first.result().tolist(), second.tolist()) == ([2] * 3, [4] * 3)


@CHECKS.add
def a_cache_is_updated_in_place(_):
    seen = []

    def decode(keys, values, history, row, position):
        keys[position] = row
        values[1:2] = row * 2
        previous = history[0]
        history[position] = row
        return keys.sum(0) + values.sum(0) + previous

    def shift(cache, row):
        changed = cache.index_copy(0, torch.zeros(1, dtype=torch.int64, device="npu"), row)
        old = cache.sum()
        cache.copy_(changed)
        return old

    fast = compiled(decode, post_grad_custom_post_pass=lambda gm, *_: seen.extend(targets(gm)))
    for _ in range(2):  # new addresses need a new capture
        caches, expected = ([torch.ones(4, 3).npu() for _ in range(3)] for _ in range(2))
        for position in torch.arange(4).npu()[:, None]:
            row = random(1, 3)
            torch.testing.assert_close(
                fast(*caches, row, position), decode(*expected, row, position)
            )
            torch.testing.assert_close(caches, expected)
    assert aten.index_put_.default in seen and aten.slice_scatter.default not in seen
    cache = torch.ones(2, 3).npu()
    assert compiled(shift)(cache, torch.zeros(1, 3).npu()) == 6 and cache.sum() == 3


@CHECKS.add
def torchair_runs_passes_and_data_dependent_graphs(_):
    order, config = [], torchair.CompilerConfig()

    def to_cosine(module, example_inputs, given):
        order.append(("before", given is config, example_inputs[0].shape))
        for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default

    config.post_grad_custom_pre_pass = to_cosine
    config.post_grad_custom_post_pass = lambda module, *_: order.append(targets(module))
    config.experimental_config.frozen_parameter = True
    backend, x = torchair.get_npu_backend(compiler_config=config), random(5)
    function = torch.compile(lambda x: x.sin(), backend=backend)
    results = [function(x), function(x + 1)]
    torch.testing.assert_close(results, [x.cos(), (x + 1).cos()])
    assert order == [("before", True, (5,)), [aten.cos.default]]

    def positive(x):
        return x[x > 0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        engine = torch.compile(positive, backend=torchair.get_npu_backend())
        torch.testing.assert_close([engine(x), engine(-x)], [positive(x), positive(-x)])
        assert_refused(CaptureError, "depends on the data", compiled(positive), x)
    assert_refused(ValueError, "mode is", setattr, config, "mode", "fast")
    assert_refused(NotCoveredError, "debug.graph_dump", getattr, config.debug, "graph_dump")


@CHECKS.add
def nodes_on_other_streams_run_at_the_same_time(_):
    barrier, log = threading.Barrier(2, timeout=30), []

    # Only in this namespace are operators known not to communicate, and so may run at once.
    @torch.library.custom_op("npu::suite_meet", mutates_args=())
    def meet(x: torch.Tensor) -> torch.Tensor:
        barrier.wait()  # passes only if both streams are here at once
        return x + 1

    @torch.library.custom_op("npu::suite_note", mutates_args=())
    def note(x: torch.Tensor, name: str, delay_s: float) -> torch.Tensor:
        threading.Event().wait(delay_s)
        log.append(name)
        return x.clone()

    meet.register_fake(torch.empty_like)
    note.register_fake(lambda x, *_: torch.empty_like(x))
    event = torchair.ops.npu_create_tagged_event("suite")

    def model(x, indexes):
        doubled = x * 2
        with torchair.scope.npu_stream_switch("side"):
            side = note(meet(doubled), "first", 0.05)[indexes]
            marker = torchair.ops.record()
        main = meet(x)
        torchair.ops.wait([marker])
        main = note(main, "second", 0.05)
        torchair.ops.npu_tagged_event_record(event)
        with torchair.scope.npu_stream_switch("third"):
            torchair.ops.npu_tagged_event_wait(event)
            last = note(x, "third", 0.0)
        return main + side + last

    fast, indexes = compiled(model), torch.arange(3).npu()
    for x in random(3), random(3):
        torch.testing.assert_close(fast(x, indexes), x * 4 + 2)
    assert log == ["first", "second", "third"] * 2
    assert_refused(IndexError, "out of bounds", fast, x, indexes + 5)
    torch.testing.assert_close(fast(x, indexes), x * 4 + 2)

    def with_torch_streams(x):
        stream, ready, doubled = torch.npu.Stream(), torch.npu.Event(), x * 2
        ready.record()
        with torch.npu.stream(stream):
            ready.wait(stream)
            side = meet(doubled)
            doubled.record_stream(stream)
        main = meet(x)
        torch.npu.current_stream().wait_stream(stream)
        return main + side

    for mode in torch.enable_grad, torch.inference_mode:
        with mode():
            for x in random(3), random(3):
                torch.testing.assert_close(compiled(with_torch_streams)(x), x * 3 + 2)


@CHECKS.add
def random_operators_and_those_of_the_program_keep_their_order_on_all_streams(_):
    log = []

    @torch.library.custom_op("npu::suite_delay", mutates_args=())
    def delay(x: torch.Tensor) -> torch.Tensor:
        threading.Event().wait(0.05)
        return x.clone()

    @torch.library.custom_op("suite::communicate", mutates_args=())
    def communicate(x: torch.Tensor, name: str) -> torch.Tensor:
        log.append(name)
        return x.clone()

    delay.register_fake(torch.empty_like)
    communicate.register_fake(lambda x, _: torch.empty_like(x))

    def model(x):
        with torchair.scope.npu_stream_switch("side"):
            first = torch.rand_like(delay(x))
        second = torch.rand(3, device="npu")
        with torchair.scope.npu_stream_switch("side"):
            first = communicate(delay(first), "first")
        return first, communicate(second, "second")

    results = []
    with torch.npu.device(1):
        for function in model, compiled(model):
            torch.npu.manual_seed(5)
            results.append(function(torch.ones(3).npu()))
    torch.testing.assert_close(*results)
    assert log == ["first", "second"] * 2


def run():
    return CHECKS.run()
