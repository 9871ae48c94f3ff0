"""Steps are counted from marks, or from the pattern of calls."""

import numpy as np
import pytest

from collectives.diagnosis import diagnose
from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import OPERATION, Group, Process, Status

NAMES = ("", "a", "b", "c")


def save(folder, calls, work_s, steps=-1, nbytes=0):
    """`calls` has a letter for each collective, and `work_s` a row of own times for each rank."""
    ends_s = np.cumsum(work_s.max(axis=0) + 1e-4)
    group = Group("world", tuple(range(len(work_s))))
    for rank, own_s in enumerate(work_s):
        operations = np.zeros(len(calls), OPERATION)
        operations["arrival"] = 1e9 * (np.append(0, ends_s[:-1]) + own_s)
        operations["end"], operations["name"] = 1e9 * ends_s, [NAMES.index(x) for x in calls]
        operations["sequence"], operations["status"] = 1 + np.arange(len(calls)), Status.SUCCEEDED
        operations["step"], operations["nbytes"], operations["peer"] = steps, nbytes, -1
        dump = Dump(Process(rank, len(work_s)), operations, names=NAMES, groups=(group,))
        dump.save(folder / file_name(dump.process))
    return folder


@pytest.mark.parametrize(
    "step", ["a", "aaab", "aaaaaaabababb", "ababacac", "aaa" + "ab" * 20 + "bbb"]
)
@pytest.mark.parametrize("sizes_vary", [False, True])
def test_the_repeating_pattern_is_a_step(tmp_path, step, sizes_vary):
    calls = "cc" + step * 17 + "c" + step * 13
    nbytes = np.random.default_rng(0).integers(1 << 20, size=len(calls)) * sizes_vary
    found = diagnose(save(tmp_path, calls, np.full((2, len(calls)), 0.01), nbytes=nbytes))
    assert found.num_steps in (29, 30)


def test_equal_buckets_make_one_step(tmp_path):
    work_s = np.tile([0.02, 0.001, 0.001], (3, 40))
    work_s[1, 30::6] += 0.04
    found = diagnose(save(tmp_path, "a" * 120, work_s))
    assert found.num_steps == 40 and "in 15 of 29 steps" in found.verdict


def test_the_periodic_delay_of_one_rank_is_not_a_step(tmp_path):
    work_s = np.full((2, 80), 0.01)
    work_s[1, ::4] += 0.1
    assert diagnose(save(tmp_path, "a" * 80, work_s)).num_steps == 80


def test_periodic_pauses_in_turn_are_not_steps(tmp_path):
    work_s = np.full((2, 100), 0.01)
    work_s[0, ::10] = work_s[1, 5::10] = 0.2
    found = diagnose(save(tmp_path, "a" * 100, work_s))
    assert (found.num_steps, found.findings[0].kind) == (100, "pauses")


def test_a_long_start_up_is_no_slowdown(tmp_path):
    work_s = np.full((2, 60), 0.01)
    work_s[1, 3] = 20
    assert diagnose(save(tmp_path, "a" * 60, work_s)).slowdown == 1


def test_marks_count_however_few_they_are(tmp_path):
    work_s = np.full((2, 90), 0.01)
    work_s[1, 30::3] += 0.02
    found = diagnose(save(tmp_path, "a" * 90, work_s, steps=np.arange(90) // 30))
    assert found.num_steps == 3 and "in 20 of 58 rounds of calls since step 1 " in found.verdict


def test_calls_without_a_pattern_have_no_steps(tmp_path):
    calls = np.random.default_rng(0).choice(list("abc"), 300)
    assert diagnose(save(tmp_path, calls, np.full((2, 300), 0.01))).num_steps is None
