"""Test the analysis on synthetic data: simulated jobs, and wait matrices."""

import json

import numpy as np
import pytest

from benchmarks.simulated import STEP_S, SimulatedFault, simulate
from collectives.diagnosis import diagnose
from tests.collectives.diagnosis.support import culprits


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_job_with_skewed_starts_and_clocks_has_no_finding(tmp_path, seed):
    simulate(tmp_path, 64, 400, jitter=0.04, seed=seed)
    assert culprits(tmp_path) == set()


@pytest.mark.parametrize(
    "ranks", [(37,), tuple(range(8, 16)), tuple(range(32)), tuple(range(0, 64, 2))]
)
def test_a_delay_of_a_fifth_of_a_step_is_found_on_up_to_half_the_ranks(tmp_path, ranks):
    simulate(tmp_path, 64, 400, SimulatedFault(0.2, ranks))
    assert culprits(tmp_path) == {("slow_rank", rank) for rank in ranks}


def test_onset_and_cost_are_those_of_the_fault(tmp_path):
    simulate(tmp_path, 16, 400, SimulatedFault(0.5, (5,), start=60))
    (finding,) = diagnose(tmp_path).findings
    assert finding.lost_s == pytest.approx(40 * 0.5 * STEP_S, rel=0.1)
    assert finding.onset_sequence in (60 + 1, 3 * 60 + 1)


def test_a_slow_link_among_links_that_are_slower_across_servers(tmp_path):
    simulate(tmp_path, 32, 400, SimulatedFault(0.2, receiver=21))
    assert culprits(tmp_path) == {("slow_link", 17, 21)}
    verdict = diagnose(tmp_path).verdict
    assert verdict.startswith("The link from rank 17 to rank 21 is slow: it has added ")
    assert " ms to each all_reduce of group 'data' since the start. " in verdict


def test_missing_and_truncated_dumps_give_a_partial_answer(tmp_path):
    simulate(tmp_path, 16, 400, SimulatedFault(0.5, (5,)))
    (tmp_path / "rank9.trace").unlink()
    (cut := tmp_path / "rank4.trace").write_bytes(cut.read_bytes()[:9000])
    (tmp_path / "rank2.trace").write_bytes(cut.read_bytes()[:100])
    assert culprits(tmp_path) == {("slow_rank", 5)}
    assert [note.partition("/")[0] for note in diagnose(tmp_path).notes] == [
        "skipped ",
        "there is no file for ranks 2, 9 (the job has 16 ranks)",
        "the data of rank 4 is truncated",
    ]


def healthy(size, across=1, seed=0):
    servers = np.arange(size) // 8
    levels = np.where(servers[:, None] == servers, 1000, 1000 * across)
    return (levels * np.random.default_rng(seed).uniform(0.75, 1.3, levels.shape)).round()


def culprits_in(folder, *matrices):
    (folder / "waits.json").write_text(json.dumps([each.tolist() for each in matrices]))
    return culprits(folder / "waits.json")


@pytest.mark.parametrize(("size", "across"), [(2, 1), (3, 1), (8, 1), (16, 2), (16, 20), (256, 5)])
def test_longer_waits_across_servers_are_not_a_fault(tmp_path, size, across):
    assert all(culprits_in(tmp_path, healthy(size, across, seed)) == set() for seed in range(10))


@pytest.mark.parametrize(
    ("size", "across", "late"),
    [(2, 1, [1]), (3, 1, [0]), (4, 1, [1, 2]), (8, 1, [0, 3, 6]), (16, 2, range(8)), (64, 3, [9])],
)
@pytest.mark.parametrize("late_ones_wait", [False, True])
def test_columns_are_late_ranks(tmp_path, size, across, late, late_ones_wait):
    matrix, is_late = healthy(size, across), np.isin(np.arange(size), late)
    matrix += 4000 * across * is_late * (late_ones_wait | ~is_late[:, None])
    assert culprits_in(tmp_path, matrix) == {("slow_rank", rank) for rank in late}


@pytest.mark.parametrize("times", [6, 200, 1e6])
def test_a_cell_is_a_link_and_a_row_is_a_receiver_however_high(tmp_path, times):
    cell, row = healthy(8), healthy(8)
    cell[2, 6] *= times
    row[5] *= times
    assert culprits_in(tmp_path, cell) == {("slow_link", 6, 2)}
    assert culprits_in(tmp_path, row) == {("slow_receiver", 5)}


def test_noise_in_a_large_matrix_is_not_a_slow_link(tmp_path):
    matrix = 1000 * np.random.default_rng(0).lognormal(0, 0.4, (128, 128))
    assert culprits_in(tmp_path, matrix) == set()
    matrix[3, 90] = 30_000
    assert culprits_in(tmp_path, matrix) == {("slow_link", 90, 3)}


def test_zeros_raise_no_alarm_and_hide_nothing(tmp_path):
    matrix = np.zeros((8, 8))
    matrix[1, 2] = 1
    assert culprits_in(tmp_path, matrix) == culprits_in(tmp_path, 0 * matrix) == set()
    matrix[:, 3] = 9000
    assert culprits_in(tmp_path, matrix) == {("slow_rank", 3)}

    ranks = np.arange(32)  # only equal device ids communicate across servers
    is_used = (ranks[:, None] // 8 == ranks // 8) | (ranks[:, None] % 8 == ranks % 8)
    assert culprits_in(tmp_path, healthy(32, 2) * is_used) == set()
    assert culprits_in(tmp_path, (healthy(32, 2) + 9000 * (ranks == 11)) * is_used) == {
        ("slow_rank", 11)
    }


def test_rounds_give_an_onset_and_a_slow_start_is_no_fault(tmp_path):
    rounds = [healthy(8, seed=seed) for seed in range(10)]
    rounds[0][:, 1] *= 50
    for matrix in rounds[6:]:
        matrix[:, 4] *= 5
    assert culprits_in(tmp_path, *rounds) == {("slow_rank", 4)}
    assert diagnose(tmp_path).findings[0].onset_step == 7
