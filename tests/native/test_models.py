"""The protocols hold as the code has them, and fail with a step weakened or dropped."""

import re

import pytest

from tests.native.models import cancel, gates, leases, ring_channel, slots, trace_ring, wakeups
from tests.native.quotes import QUOTED, Steps
from tests.support import ROOT

MODELS = [slots, wakeups, ring_channel, gates, cancel, leases, trace_ring]
SCENES = [(model, scene) for model in MODELS for scene in model.MUTANTS]
MUTANTS = [(model, scene, *mutant) for model, scene in SCENES for mutant in model.MUTANTS[scene]]


def name(value):
    if isinstance(value, dict):
        return "+".join(f"{step}={order and order.name}" for step, order in value.items())
    if isinstance(value, tuple):
        return "|".join(map(name, value))
    return value.__name__.rpartition(".")[2]


@pytest.mark.parametrize(
    ("model", "scene"),
    [
        pytest.param(*each, marks=[pytest.mark.slow] * (each[1] is ring_channel.messages))
        for each in SCENES
    ],
    ids=name,
)
def test_no_run_races_hangs_or_gives_wrong_bytes(model, scene):
    print(sum(result.num_states for result in scene(Steps(*model.quotes()))), "states")


@pytest.mark.parametrize(("model", "scene", "change", "violation"), MUTANTS, ids=name)
@pytest.mark.slow
def test_a_mutant_is_caught(model, scene, change, violation):
    with pytest.raises(violation):
        list(scene(Steps(*model.quotes(), **change)))


def test_every_explicit_memory_order_is_in_a_model():
    # Nothing is read on the strength of these: they are times, hints, and numbers for messages.
    publishes_nothing = re.compile(
        r"stamp|cores\[|hint\.|owner_|is_sweep_due_|has_background_work_"
        r"|(operation|begun|done)\.store"
    )
    for model in MODELS:
        model.quotes()
    for file in ROOT.glob("hixl/native/**/*.?pp"):
        path = str(file.relative_to(ROOT))
        for line in re.finditer(r"^(.*)memory_order_.*", file.read_text(), re.MULTILINE):
            is_exempt = publishes_nothing.search(line[0])
            assert is_exempt or (path, line.end(1)) in QUOTED, f"no model has {path}: {line[0]}"
