"""Measure how often `hixl diagnose` is right, and DeepXTrace's rule on the same dumps."""

import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import launcher
from benchmarks import simulated
from benchmarks.training import NUM_MICROBATCHES, SHAPES, Work, train
from collectives.diagnosis import diagnose
from hixl.trace.dumps import decode
from hixl.trace.records import Kind

NUM_STEPS = 60
SHARES = (0.2, 0.2, 0.3, 0.5, 1, 3)  # of a healthy step
_OPERATIONS_PER_STEP = {"data_parallel": 1, "buckets": 4, "tensor_by_data": 3, "experts": 2}


class Trial(NamedTuple):
    description: str
    wanted: set
    found: dict  # by method


def read(folder):
    dumps = (decode(path.read_bytes()) for path in folder.iterdir())
    return sorted(dumps, key=lambda dump: dump.process.rank)


def deepxtrace(folder):
    """Report rows and columns above 3 times the mean cell, and other cells above 5 times."""
    dumps = read(folder)
    waits = np.array([np.bincount(d.waits["peer"], d.waits["waited_s"], len(dumps)) for d in dumps])
    ratios = waits / (waits.mean() + 1e-14)
    columns, rows = (set(np.flatnonzero(ratios.mean(axis) > 3).tolist()) for axis in (0, 1))
    cells = np.argwhere(ratios > 5).tolist()
    return (
        {("slow_rank", rank) for rank in columns}
        | {("slow_receiver", rank) for rank in rows}
        | {("slow_link", src, dst) for dst, src in cells if dst not in rows and src not in columns}
    )


def judge(description, wanted, folder):
    ours = {
        (each.kind, each.src, each.dst) if each.kind == "slow_link" else (each.kind, each.rank)
        for each in diagnose(folder).findings
    }
    # DeepXTrace cannot report a hot expert, so naming the rank counts as right.
    theirs = {
        hot if (hot := ("hot_expert", each[1])) in wanted and len(each) == 2 else each
        for each in deepxtrace(folder)
    }
    if ours != wanted:
        print(f"{description}: wanted {wanted}, found {ours}", flush=True)
    return Trial(description, wanted, {"hixl": ours, "DeepXTrace": theirs})


def real_trials(num_jobs, seed, root):
    """Run each job once without a fault, which measures its step, and twice with a fault."""
    rounds_per_s = Work.rounds_per_s()
    for number in range(num_jobs):
        rng, shape = random.Random(f"{seed} {number}"), list(SHAPES)[number % len(SHAPES)]
        size = rng.choice([4, 6, 8] if shape == "tensor_by_data" else [2, 2, 3, 4, 4, 6, 8])
        layout = rng.choice(["shm", "shm", "two servers", "zmq"])
        nprocs = [size - size // 2, size // 2] if layout == "two servers" else size
        env = {"HIXL_TRANSPORT": "zmq"} if layout == "zmq" else {}
        is_busy, marks = rng.random() < 0.3, rng.random() < 0.5
        loop = [shape, NUM_STEPS, rng.choice([0.005, 0.01, 0.02]), rounds_per_s * is_busy]
        loop += [rng.choice([0, 0.03, 0.06]), marks]
        job = f"{number}: {shape}, {size} ranks, {layout}, {'busy' if is_busy else 'asleep'}"

        healthy = root / f"{number}-healthy"
        args = [*loop, None, number]
        step_s = max(launcher.spawn(train, nprocs, args=args, env=env, trace=healthy))
        yield judge(f"{job}, healthy", set(), healthy)
        for again in range(2):
            fault, hot, wanted = _fault(rng, shape, size, step_s, loop[2], marks, read(healthy))
            folder, args = root / f"{number}-{again}", [*loop, hot, 1000 * (1 + again) + number]
            launcher.spawn(train, nprocs, args=args, env=env, trace=folder, inject=fault)
            yield judge(f"{job}, step {step_s * 1e3:.1f} ms, {fault or hot}", wanted, folder)


def _fault(rng, shape, size, step_s, work_s, marks, healthy):
    """Choose a fault. Return what to inject, the hot expert, and the expected findings."""
    delay_s, rank = rng.choice(SHARES) * step_s, rng.randrange(size)
    kinds = ["steady", "steady", "onset", "half", "link", "link"] + ["intermittent"] * 2 * marks
    kind = rng.choice(kinds + ["hot"] * 4 * (shape == "experts"))
    if kind == "hot":
        token_share = min(0.9, delay_s / (work_s / 2) / size)
        return [], (4 * rank + 1, token_share), {("hot_expert", rank)}
    if kind == "link":
        src, dst, uses = rng.choice(_busy_links(healthy))
        return (
            [f"slow-link={src}-{dst}:{delay_s / uses * 1e6:.0f}us"],
            None,
            {("slow_link", src, dst)},
        )

    ranks = (
        rng.choice([range(size // 2), range(size - size // 2, size)]) if kind == "half" else [rank]
    )
    # A pipeline's last stage sends nothing, so it is late only for the barrier.
    counts = {
        r: _OPERATIONS_PER_STEP.get(shape, 1 + NUM_MICROBATCHES * (r < size - 1)) for r in ranks
    }
    start = rng.randrange(15, 40)
    faults = []
    for r, count in counts.items():
        calls = count + NUM_MICROBATCHES * (shape == "pipeline" and r > 0)
        when = {"onset": f":from={start * (1 if marks else calls)}", "intermittent": ":every=4"}
        faults.append(f"slow-rank={r}:{delay_s / count * 1e6:.0f}us{when.get(kind, '')}")
    return faults, None, {("slow_rank", r) for r in ranks}


def _busy_links(dumps):
    """Return (sender, receiver, uses per step) for the links that are used in every step."""
    links = []
    for dump in dumps:
        rank, operations = dump.process.rank, dump.operations
        is_collective, uses = operations["kind"] == Kind.COLLECTIVE, np.zeros(len(dumps))
        for index, group in enumerate(dump.groups):
            uses[list(group.sharers)] += np.sum(is_collective & (operations["group"] == index))
        sharers = [peer for group in dump.groups for peer in group.sharers]
        waits = dump.waits[is_collective[dump.waits["operation"]]]
        np.add.at(uses, waits["peer"][~np.isin(waits["peer"], sharers)], 1)
        np.add.at(uses, operations["peer"][operations["kind"] == Kind.RECV], 1)
        links += [
            (peer, rank, int(count // NUM_STEPS))
            for peer, count in enumerate(uses)
            if count >= NUM_STEPS and peer != rank
        ]
    return links


def simulated_trials(num_trials, seed, root):
    for number in range(num_trials):
        rng, size = random.Random(f"{seed} {number}"), 16 << number % 7
        share, rank = rng.choice(SHARES), rng.randrange(size)
        faults = {
            "steady": simulated.SimulatedFault(share, (rank,)),
            "onset": simulated.SimulatedFault(share, (rank,), start=rng.randrange(20, 80)),
            "intermittent": simulated.SimulatedFault(share, (rank,), every=rng.choice([3, 5, 8])),
            "server": simulated.SimulatedFault(
                share, tuple(range(rank // 8 * 8, rank // 8 * 8 + 8))
            ),
            "half": simulated.SimulatedFault(share, tuple(rng.sample(range(size), size // 2))),
            "link": simulated.SimulatedFault(share, receiver=rank),
        }
        name, fault = (
            rng.choice(list(faults.items()))
            if number % 3
            else ("healthy", simulated.SimulatedFault())
        )
        wanted = {("slow_rank", each) for each in fault.ranks}
        if fault.receiver is not None:
            wanted = {("slow_link", simulated.sender_to(rank, size), rank)}
        with tempfile.TemporaryDirectory(dir=root) as folder:
            simulated.simulate(
                Path(folder), size, 400, fault, rng.choice([0.01, 0.02, 0.04]), number
            )
            yield judge(f"{number}: {size} simulated ranks, {name}, {share}", wanted, Path(folder))


def score(trials, method):
    """Each run has the same weight, however many of its ranks are faulty."""
    pairs = [(trial.wanted, trial.found[method]) for trial in trials]
    healthy = [bool(found) for wanted, found in pairs if not wanted]
    return {
        "precision": np.mean(
            [len(wanted & found) / len(found) for wanted, found in pairs if found]
        ),
        "recall": np.mean([len(wanted & found) / len(wanted) for wanted, found in pairs if wanted]),
        "false alarms": (sum(healthy), len(healthy)),
    }


def measure(seed=0):
    with tempfile.TemporaryDirectory() as root:
        suites = {
            "real": list(real_trials(40, seed, Path(root))),
            "simulated": list(simulated_trials(63, seed, root)),
        }
    return {
        name: (len(trials), {method: score(trials, method) for method in trials[0].found})
        for name, trials in suites.items()
    }
