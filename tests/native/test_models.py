"""Each model's protocol is correct, and fails when one of its steps is weakened or left out."""

import pytest

from tests.native.models import cancel, gates, leases, ring_channel, slots, trace_ring, wakeups

MODELS = [slots, wakeups, ring_channel, gates, cancel, leases, trace_ring]
SCENES = [(model, scene) for model in MODELS for scene in model.MUTANTS]
MUTANTS = [(model, scene, *mutant) for model, scene in SCENES for mutant in model.MUTANTS[scene]]


class Steps:
    """A model's `STEPS` as attributes, with a mutant's changes."""

    def __init__(self, model, **changed):
        assert changed.keys() <= model.STEPS.keys()
        vars(self).update(model.STEPS | changed)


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
    print(sum(result.num_states for result in scene(Steps(model))), "states")


@pytest.mark.parametrize(("model", "scene", "change", "violation"), MUTANTS, ids=name)
@pytest.mark.slow
def test_a_mutant_is_caught(model, scene, change, violation):
    with pytest.raises(violation):
        list(scene(Steps(model, **change)))
