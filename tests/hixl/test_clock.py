"""The clock of timeouts, against a made-up real time."""

import importlib.util
import types

import pytest


@pytest.fixture
def clock():
    """A copy of the module, whose real time passes only by `clock.time.sleep`."""
    spec = importlib.util.find_spec("hixl.base.clock")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    slept = [module.time.monotonic()]
    module.time = types.SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    return module


def test_sleeping_counts_in_full_and_a_pause_does_not(clock):
    start = clock.running_s()
    clock.sleep(3)
    assert clock.running_s() - start == pytest.approx(3)
    clock.time.sleep(1000)
    assert clock.running_s() - start == pytest.approx(3 + clock.MAX_ADVANCE_S)
    clock.sleep(2)
    counted = [clock.running_part_s(real_s) for real_s in (1, 2.1, 500, 1003)]
    assert counted == pytest.approx([1, 2.1, 2 + clock.MAX_ADVANCE_S, 3 + clock.MAX_ADVANCE_S])


def test_a_wait_ends_even_if_the_process_is_paused_in_every_step(clock):
    steps = []
    assert not clock.wait_in_steps(lambda _: steps.append(clock.time.sleep(60)), 3.9)
    assert len(steps) == 10
