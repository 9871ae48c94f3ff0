"""Eviction, on synthetic workloads, and `hixl pool`."""

import gzip
import json
import secrets
import subprocess
from collections import OrderedDict

import numpy as np
import pytest

import kvpool
from kvpool.pool.replay import read_trace, replay
from tests.support import HIXL, hixl


def conversations(seed, continues, num_requests=2500):
    """Each turn repeats its conversation so far. `continues(turn)` is the chance of another."""
    rng, ids, due, trace = np.random.default_rng(seed), iter(range(1, 10**9)), {}, []
    for now in range(num_requests):
        turn, history = due.pop(now, (0, [0]))
        trace.append(history := [*history, *(next(ids) for _ in range(rng.integers(1, 12)))])
        if rng.random() < continues(turn):
            due[now + 1 + int(rng.exponential(150))] = turn + 1, history
    return trace


WORKLOADS = {
    "long conversations continue": conversations(0, lambda turn: 0.2 if turn == 0 else 0.85),
    "at most two turns": conversations(1, lambda turn: 0.7 * (turn == 0)),
    "memoryless": conversations(2, lambda turn: 0.5),
}


def hits(trace, capacity, policy):
    return replay([[n.to_bytes(16) for n in ids] for ids in trace], capacity, policy).hit_blocks


def plain_lru(trace, capacity):
    held, total = OrderedDict(), 0
    for ids in trace:
        total += [*(each in held for each in ids), False].index(False)
        for each in reversed(ids):
            held[each] = held.pop(each, None)
        while len(held) > capacity:
            held.popitem(last=False)
    return total


@pytest.mark.parametrize("capacity", [300, 2000, 10**6])
@pytest.mark.parametrize("trace", WORKLOADS.values(), ids=WORKLOADS)
def test_lru_matches_a_reference_and_the_default_is_about_as_good(trace, capacity):
    expected = plain_lru(trace, capacity)
    assert hits(trace, capacity, "lru") == expected
    assert hits(trace, capacity, "adaptive") >= 0.98 * expected


def test_the_default_gains_where_past_use_predicts_reuse():
    trace = WORKLOADS["long conversations continue"]
    assert hits(trace, 300, "adaptive") > 1.1 * plain_lru(trace, 300)


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: f"{text}\n\n".replace("\n", "\r\n").encode("utf-16"),
    ],
)
@pytest.mark.slow
def test_a_trace_file_is_replayed_and_plotted(tmp_path, encode):
    trace, path = WORKLOADS["memoryless"][:300], tmp_path / "trace"
    path.write_bytes(
        encode("\n".join(json.dumps({"timestamp": 0, "hash_ids": ids}) for ids in trace))
    )
    result = json.loads(
        hixl("pool", "replay", path, "--capacity-blocks", 500, "--policy", "lru", "--json").stdout
    )
    assert (result["hit_blocks"], result["total_blocks"]) == (
        plain_lru(trace, 500),
        sum(map(len, trace)),
    )
    if encode is str.encode:
        shown = hixl("pool", "replay", path, "--plot", tmp_path / "plot.png").stdout
        assert (
            f"{plain_lru(trace, 10**6):,}" in shown
            and b"PNG" in (tmp_path / "plot.png").read_bytes()[:4]
        )


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *[("", encoding) for encoding in ("utf-8", "latin-1", "utf-16-le", "utf-32")],
        *[("\ufeff", encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")],
    ],
)
def test_a_trace_is_read_in_any_encoding(tmp_path, mark, encoding, compress):
    text = '\n{"user": "José", "hash_ids": [1, 2]}\r\n{"hash_ids": [1]}\r{"hash_ids": [1.0,2]}'
    (path := tmp_path / "trace").write_bytes(compress((mark + text).encode(encoding)))
    (first, second), *rest = read_trace(path)
    assert first != second and rest == [[first], [first, second]]


@pytest.mark.parametrize("capacity", [20, 10**6])
def test_an_id_of_a_block_alone_hits_only_after_the_same_prefix(tmp_path, capacity):
    rng = np.random.default_rng(0)
    trace = [rng.integers(0, 3, rng.integers(0, 8)).tolist() for _ in range(300)]
    (path := tmp_path / "trace").write_text("".join(f'{{"hash_ids": {x}}}\n' for x in trace))
    prefixes = [[tuple(ids[: n + 1]) for n in range(len(ids))] for ids in trace]
    assert replay(read_trace(path), capacity, "lru").hit_blocks == plain_lru(prefixes, capacity)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [1, 2', "line 3: this is not JSON"),
        ('{"x": ' + "[" * 99_999, "line 3"),
        ('{"hash_ids": [1.5]}', "line 3: expected"),
        ("[1]", "line 3: expected one JSON object on each line"),
    ],
    ids=range(4),
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    (path := tmp_path / "trace").write_text(f'{{"hash_ids": [1]}}\n\n{line}\n')
    done = hixl("pool", "replay", path)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_a_daemon_serves_and_shows_its_figures():
    address = secrets.token_hex(4)
    command = [HIXL, "pool", "serve", "--address", address, "--capacity", "1M"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            assert "1 MiB" in daemon.stdout.readline()
            client = kvpool.connect(address)
            client.put(["a"], [bytes(2048)])
            with client.borrow(["a", "b"]):
                shown = hixl("pool", "stats", address).stdout
            assert "1 (50.0%)" in shown and "held by" in shown
            assert json.loads(hixl("pool", "stats", address, "--json").stdout)["used_bytes"] == 2048
        finally:
            daemon.terminate()
    assert daemon.returncode == 0 and "no pool is running" in hixl("pool", "stats", address).stderr
