"""For any input, a parser quickly returns a valid value or raises its own typed error."""

import random
from contextlib import contextmanager, suppress

import pytest

from tests.fuzz.budget import OverBudget, budget
from tests.fuzz.effort import EFFORT, SEED
from tests.fuzz.mutations import mutate_bytes, mutate_tree
from tests.fuzz.parsers import PARSERS


def mutant_of(sample, form, rng):
    """Return a mutant, and whether it was encoded again and so has a valid checksum."""
    num_changes = rng.choice([1, 1, 2, 4])
    if form and rng.random() < 0.6:
        tree = form.load(sample)
        for _ in range(num_changes):
            tree = mutate_tree(tree, rng)
        with suppress(TypeError, ValueError, OverflowError, LookupError):  # it has no such form
            return form.dump(tree), True
    for _ in range(num_changes):
        sample = mutate_bytes(sample, rng)
    return sample, False


@pytest.mark.filterwarnings("error::RuntimeWarning")  # an overflow in NumPy is a wrong answer
@pytest.mark.parametrize("name", PARSERS)
def test_a_mutant_gives_a_value_or_a_typed_error(name, tmp_path):
    num_mutants, set_up = PARSERS[name]
    (folder := tmp_path / "folder").mkdir()
    with contextmanager(set_up)(folder) as parser:
        values = {sample: parser.read(sample) for sample in parser.samples}
        for number in range(num_mutants * EFFORT):
            rng = random.Random(f"{SEED} {name} {number}")
            sample = rng.choice(parser.samples)
            mutant, is_rewritten = mutant_of(sample, parser.form, rng)
            try:
                with budget(), suppress(parser.error):
                    value = parser.read(mutant)
                    assert value == values[sample] or is_rewritten or not parser.has_checksum
            except (Exception, OverBudget) as error:
                (tmp_path / "mutant").write_bytes(mutant)
                raise AssertionError(f"mutant {number} is in {tmp_path / 'mutant'}") from error
