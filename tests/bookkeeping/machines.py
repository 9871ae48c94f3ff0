"""Running a state machine: the same few examples in the tests, and many under `make fuzz`."""

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from tests.fuzz.effort import EFFORT, SEED


def run(machine, num_examples, num_steps=50):
    options = hypothesis.settings(
        max_examples=num_examples * EFFORT,
        stateful_step_count=num_steps,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(SEED)(machine), settings=options)
