"""The weight-transfer backend and its follower, with a mock of vLLM. `make vllm` tests the rest."""

import asyncio
import importlib
import secrets
from types import SimpleNamespace as Settings
from unittest.mock import AsyncMock, MagicMock

import numpy as np
import pytest
import torch

import hixl
from hixl.weights import Publisher, attach
from hixl.weights.manifest import Manifest, Piece
from hixl.weights.slices import Box


class Model(torch.nn.Module):
    """The second of two ranks. It loads rows of `q` and `k`, and columns of `o`, as vLLM would."""

    def __init__(self):
        super().__init__()
        self.qk, self.o, self.scale = (torch.nn.Parameter(torch.zeros(s)) for s in SHARDS)
        self.head = torch.nn.Module()
        self.head.weight, self.head.quant_method = self.o, MagicMock()

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name == "scale":
                self.scale.data.fill_(tensor.item())
            elif name in ("o", "head"):
                (self.o if name == "o" else self.head.weight).data.copy_(tensor[:, 4:].float())
            else:
                self.qk.data.chunk(2)["qk".index(name)].copy_(tensor.narrow(0, 4, 4))


SHARDS = (8, 8), (8, 4), ()


def weights(seed):
    rng, shapes = np.random.default_rng(seed), {"q": (8, 8), "k": (8, 8), "o": (8, 8), "scale": ()}
    return {name: np.asarray(rng.random(shape), "f2") for name, shape in shapes.items()}


def has_loaded(model, given):
    wanted = np.vstack([given["q"][4:], given["k"][4:]]), given["o"][:, 4:], given["scale"]
    return all(map(np.array_equal, (each.detach() for each in model.parameters()), wanted))


@pytest.fixture
def publisher():
    with Publisher(secrets.token_hex()) as publisher:
        yield publisher


@pytest.fixture
def backend(vllm):
    vllm.get_layerwise_info = lambda layer: Settings(
        restore_metadata=[dict(layer.named_parameters(recurse=False))]
    )
    vllm.to_meta_tensor = lambda tensor: torch.nn.Parameter(tensor.to("meta"))
    vllm.restore_layer_refs, vllm.SKIP_TENSORS = lambda tensor, _: tensor, set()
    vllm.get_tensor_load_numel, vllm.is_deferred_attention_layer = torch.numel, lambda _: False
    vllm.UnquantizedFusedMoEMethod = Settings
    vllm.WeightTransferEngine = type("Base", (), {"model": Model(), "model_config": None})
    vllm.get_tp_group = vllm.get_pp_group = vllm.get_pcp_group = MagicMock()
    vllm.get_tp_group().world_size = 1
    return importlib.import_module("hixl.weights.vllm.backend")


def update(engine, publisher, version):
    engine.init_transfer_engine({"name": publisher.name, "version": version})
    engine.start_weight_update(), engine.receive_weights(None), engine.finish_weight_update()


def test_a_worker_loads_the_version_that_it_is_asked_for(backend, publisher):
    engine, loaded = backend.Backend(), []
    backend.LISTENERS[engine.model] = lambda manifest: loaded.append(manifest.version)
    publisher.publish({f"module.{name}": each for name, each in weights(1).items()})
    with attach(publisher.name):
        publisher.publish(weights(2) | {"head": np.ones((8, 8), "f2")})  # tied to "o" in the model
        update(engine, publisher, 1)
    assert has_loaded(engine.model, weights(1))
    update(engine, publisher, 2)
    assert has_loaded(engine.model, weights(2)) and loaded == [1, 2]
    assert engine.model.head.quant_method.process_weights_after_loading.call_count == 2
    with pytest.raises(hixl.UsageError, match="init_weight_transfer_engine first"):
        engine.start_weight_update()


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"k": None}, "lack all or a part of 'qk'"),
        ({"k": np.ones((8, 5), "f2")}, "at 'k', vLLM raises"),
        ({"v": np.ones(1)}, "at 'v', vLLM raises"),
    ],
    ids=["missing", "misshapen", "unknown"],
)
def test_weights_that_do_not_fit_change_nothing(backend, publisher, change, cause):
    engine = backend.Backend()
    update(engine, publisher, publisher.publish(weights(1)))
    publisher.publish({k: v for k, v in (weights(2) | change).items() if v is not None})
    with pytest.raises(hixl.UsageError, match=cause):
        update(engine, publisher, 2)
    assert has_loaded(engine.model, weights(1))


def test_only_the_last_worker_raises(backend, vllm):
    vllm.get_tp_group().is_last_rank = False
    (engine := backend.Backend()).init_transfer_engine({"nam": "policy"})
    vllm.get_tp_group().is_last_rank = True
    with pytest.raises(hixl.UsageError, match="unknown field `nam`"):
        engine.init_transfer_engine({"nam": "policy"})


def test_a_worker_reads_only_its_rows_of_a_tensor_in_pieces(backend):
    given, model = weights(1), Model()
    pieces = Piece(Box((0, 0), (5, 8)), 0), Piece(Box((5, 0), (3, 8)), 80)
    shapes, offsets = tuple(each.shape for each in given.values()), (0, 128, 256, 384)
    layout = Manifest("", 0, 0, 386, (*given,), ("float16",) * 4, shapes, offsets, (("q", pieces),))
    data = np.concatenate([each.reshape(-1) for each in given.values()]).view(np.uint8)
    plan = backend.dry_run(model, layout)
    rows = {Box((4, 0), (4, 8))}
    assert plan.reads == {"q": rows, "k": rows, "o": {Box.whole((8, 8))}, "scale": {Box((), ())}}
    model.load_weights(backend._tensors(Settings(manifest=layout, map=lambda _: data), plan))
    assert has_loaded(model, given)


def test_the_box_around_a_view_has_all_of_its_elements(backend):
    box_around = importlib.import_module("hixl.weights.vllm.dry_run")._box_around
    whole, rng = torch.arange(120).reshape(4, 5, 6), np.random.default_rng(0)
    for _ in range(300):
        view = whole.reshape([(4, 5, 6), (120,), (3, 40), (2, 2, 30)][rng.integers(4)])
        ends = (sorted(rng.choice(n + 1, 2, replace=False)) for n in view.shape)
        view = view[*(slice(*each) for each in ends)].transpose(0, -1)
        assert np.isin(view, box_around(view, whole).of(whole.numpy())).all()
    assert box_around(whole[2, 1:3], whole) == Box((2, 1, 0), (1, 2, 6))


def serve(engine, options, while_serving=None, backend="hixl"):
    """Run the follower for the life of a server. Return the events that it has sent."""
    config, send = MagicMock(additional_config={"hixl": options}), AsyncMock()
    config.weight_transfer_config.backend = backend
    config.parallel_config = Settings(nnodes=1, _api_process_rank=0)
    engine.vllm_config = config
    state = Settings(engine_client=engine, vllm_config=config, args=Settings(port=8000))

    async def app(*_):
        await asyncio.to_thread(while_serving)

    follower = importlib.import_module("hixl.weights.vllm").Follower(app)
    asyncio.run(follower({"type": "lifespan", "app": Settings(state=state)}, None, send))
    return [call.args[0] for call in send.mock_calls]


def test_a_server_catches_up_and_then_follows(vllm, publisher, monkeypatch):
    monkeypatch.setattr(importlib.import_module("hixl.weights.vllm.follower"), "_RETRY_S", 0)
    engine = AsyncMock()
    engine.init_weight_transfer_engine.side_effect = [None, Exception("no 'k'"), None]
    engine.is_paused.side_effect = [False, True]
    engine.pause_generation.side_effect = [Exception("blocks are in use"), None, None]

    def take_calls():
        names = [call[0].partition("_")[0] for call in engine.mock_calls]
        engine.reset_mock()
        return " ".join(names)

    def train():
        assert publisher.readers() == {"engine": 1}
        assert take_calls() == "init is pause resume pause start update finish resume"
        publisher.publish(weights(2))
        with pytest.raises(hixl.MismatchError, match="no 'k'"):
            publisher.wait_for_readers(["engine"])
        assert take_calls() == "init"
        publisher.publish(weights(3)), publisher.wait_for_readers(["engine"])
        engine.finish_weight_update.assert_awaited_with("3")
        assert take_calls() == "init is pause start update finish"  # it was paused, and stays so

    publisher.publish(weights(1))
    assert serve(engine, {"name": publisher.name, "reader": "engine"}, train) == []


@pytest.mark.parametrize(
    "options, backend, cause",
    [({}, "hixl", "`name`"), ({"name": "a", "mode": "x"}, "hixl", "mode"), ({}, "nccl", "backend")],
)
def test_a_server_with_wrong_options_does_not_start(vllm, options, backend, cause):
    (event,) = serve(AsyncMock(), options, backend=backend)
    assert event["type"] == "lifespan.startup.failed" and cause in event["message"]
