"""The protocols hold as the code has them, and fail with a step weakened or dropped."""

import re

import pytest

from tests.native.models import cancel, futex, gates, leases, mailbox, ring, slots
from tests.native.quotes import QUOTED, Steps
from tests.support import ROOT

MODELS = [slots, futex, mailbox, gates, cancel, leases, ring]
SCENES = [(model, scene) for model in MODELS for scene in model.MUTANTS]
MUTANTS = [(model, scene, *mutant) for model, scene in SCENES for mutant in model.MUTANTS[scene]]


def name(value):
    if isinstance(value, dict):
        return "+".join(f"{step}={order and order.name}" for step, order in value.items())
    return value.__name__.rpartition(".")[2]


@pytest.mark.parametrize(("model", "scene"), SCENES, ids=name)
def test_no_run_races_hangs_or_gives_wrong_bytes(model, scene):
    print(sum(result.num_states for result in scene(Steps(*model.quotes()))), "states")


@pytest.mark.parametrize(("model", "scene", "change", "violation"), MUTANTS, ids=name)
@pytest.mark.slow
def test_a_mutant_is_caught(model, scene, change, violation):
    with pytest.raises(violation):
        list(scene(Steps(*model.quotes(), **change)))


def test_every_explicit_memory_order_is_in_a_model():
    only_for_timing = re.compile(r"stamp|cores\[|slot\(peer\)\.tick")  # traces, and when to spin
    for model in MODELS:
        model.quotes()
    for file in ROOT.glob("hixl/native/*"):
        path = str(file.relative_to(ROOT))
        for line in re.finditer(r"^(.*)memory_order_.*", file.read_text(), re.MULTILINE):
            is_exempt = only_for_timing.search(line[0])
            assert is_exempt or (path, line.end(1)) in QUOTED, f"no model has {path}: {line[0]}"
