"""Turns measurements into the tables of docs/performance.md, and checks them against targets."""

import math
from statistics import geometric_mean

from benchmarks.pool_service import DISK_VALUE_SIZES, LOADS
from benchmarks.speed import MPIS, SIZES
from benchmarks.stores import VALUE_SIZES
from benchmarks.tables import microseconds, table
from benchmarks.transfers import CASES, LABELS
from hixl.base.units import GiB, KiB, MiB, format_bytes

_OTHERS = ("all_gather", "reduce_scatter", "broadcast", "all_to_all")


def collectives(results, targets):
    speed, footprint = results["speed"], results["footprint"]
    ranks = list(speed["all_reduce"])

    def gains(suite, ours, theirs, sizes=SIZES):
        """For each number of ranks, how many times as fast `ours` is at each size."""
        return [
            [b / a for n, a, b in zip(SIZES, t[ours], t[theirs], strict=True) if n in sizes]
            for t in speed[suite].values()
        ]

    def row(title, target, summary, by_ranks):
        pairs = zip(ranks, map(summary, by_ranks), strict=True)
        return [title, *(targets.at_least(f"{title}, {n} ranks", x, target) for n, x in pairs)]

    for times in speed["all_reduce"].values():
        times["best"] = list(map(min, *(times[name] for name in MPIS)))
    mean, up_to_1_mib = geometric_mean, [n for n in SIZES if n <= MiB]
    best, release = (gains("all_reduce", "hixl", peer) for peer in ("best", "release"))
    devices = gains("all_reduce", "device", "hixl")
    ratios = [
        row("all_reduce / the best MPI at each size, mean", 2, mean, best),
        row("all_reduce / the best MPI, worst size", 1, min, best),
        row("all_reduce / the last release, mean", 1, mean, release),
        row("all_reduce / the last release, worst size", 1, min, release),
        row("all_reduce on device buffers / ordinary arrays, mean", 1, mean, devices),
        row("all_reduce on device buffers / ordinary arrays, worst size", 1, min, devices),
        *(
            row(f"{name} / Open MPI, mean", 2, mean, gains(name, "hixl", "openmpi"))
            for name in _OTHERS
        ),
        row("TCP / Gloo, worst size", 1, min, gains("zmq", "hixl-zmq", "gloo")),
        row(
            "Encrypted / Gloo, worst size up to 1 MiB",
            1,
            min,
            gains("zmq", "hixl-curve", "gloo", up_to_1_mib),
        ),
        *(
            row(
                f"{half}{where} / float32, {name}",
                0.7,
                summary,
                gains("halves", half + suffix, "float32" + suffix),
            )
            for half in ("bfloat16", "float16")
            for suffix, where in (("", ""), ("-device", " on device buffers"))
            for name, summary in (("mean", mean), ("worst size", min))
        ),
    ]
    columns = {
        "hixl": ("all_reduce", "hixl"),
        "hixl, device buffers": ("all_reduce", "device"),
        "hixl, last release": ("all_reduce", "release"),
        "Open MPI": ("all_reduce", "openmpi"),
        "Open MPI, coll sm": ("all_reduce", "openmpi-coll-sm"),
        "MPICH": ("all_reduce", "mpich"),
        "Intel MPI": ("all_reduce", "intel"),
        "hixl, TCP": ("zmq", "hixl-zmq"),
        "hixl, encrypted": ("zmq", "hixl-curve"),
        "Gloo": ("zmq", "gloo"),
    }
    times = [
        [size, label, *map(microseconds, speed[suite][size][entry])]
        for size in ranks
        for label, (suite, entry) in columns.items()
    ]
    paths = {path: footprint[path] for path in ("shm", "zmq", "both")}
    costs = [
        [title, *(targets.under(f"{title}, {p}", paths[p][key], most, "{:g}") for p in paths)]
        for title, most, key in (
            ("Library memory of a rank, MiB", 32, "memory_mib"),
            ("CPU of a waiting rank, % of a core", 2, "idle_cpu_percent"),
            ("From SIGKILL until every survivor has raised, s", 1, "failure_detection_s"),
        )
    ]
    ours, theirs = footprint["startup_s"]["hixl"], footprint["startup_s"]["torchrun"]
    targets.under("Start-up time / torchrun's", ours / theirs, 0.5)
    return "\n\n".join([
        table(["Times as fast", *(f"{n} ranks" for n in ranks)], ratios),
        "float32 all_reduce, in microseconds:",
        table(["Ranks", "Library", *map(format_bytes, SIZES)], times),
        table(["8 ranks", "Shared memory", "TCP", "Two servers"], costs),
        "From the command to the first all_reduce of 4 ranks: "
        f"{ours} s, against torchrun's {theirs} s.",
    ])  # fmt: skip


def moe(results, targets):
    cases = {f"{ranks} ranks, {n:,} tokens": each for (ranks, n), each in results.items()}

    def times(title, way):
        return [title, *(f"{each[way]:.3g}" for each in cases.values())]

    def row(title, check, target, figure):
        return [title, *(check(f"{title}, {name}", figure(x), target) for name, x in cases.items())]

    def speedup(title, way):
        return row(title, targets.at_least, 3, lambda x: min(x["gloo"], x["openmpi"]) / x[way])

    def cost(title, way):
        return row(title, targets.under, 2, lambda x: x[way] / x["copy"])

    rows = [
        times("hixl", "hixl"),
        times("hixl, experts' output in a device buffer", "device"),
        times("PyTorch and Gloo", "gloo"),
        times("NumPy and Open MPI", "openmpi"),
        times("Plain copy", "copy"),
        speedup("Times as fast as the better baseline", "hixl"),
        speedup("Times as fast, from a device buffer", "device"),
        cost("Time / plain copy", "hixl"),
        cost("Time / plain copy, from a device buffer", "device"),
        row("Memory / size of inputs and outputs", targets.under, 2, lambda x: x["memory"]),
    ]
    return table(["Dispatch and combine, ms", *cases], rows)


def transfers(results, targets):
    cases = [f"{count:,} x {format_bytes(nbytes)}" for nbytes, count in CASES]
    comparisons = (
        ("Device buffers / NIXL", "mapped", "nixl", (10, 3, 1.7, 1.4)),
        ("Device buffers / the best copy", "mapped", "copy", (None, 0.9, 0.9, 0.9)),
        ("Device buffers / a bare loop", "mapped", "bare", (None,) * 4),
        ("Ordinary arrays / NIXL", "process_vm", "nixl", (1, 1, 1, 1)),
        ("ZeroMQ / Mooncake", "zmq", "mooncake", (1, 5, None, 1.2)),
    )

    def row(title, *columns):
        return [
            title,
            *(
                "" if math.isnan(theirs) else targets.at_least(f"{title}, {case}", theirs / ours, x)
                for case, ours, theirs, x in zip(cases, *columns, strict=True)
            ),
        ]

    def rate(case, us):
        if math.isnan(us):
            return ""
        return f"{us:.1f} us" if case[1] == 1 else f"{case[0] * case[1] / us / 1e3:.2f} GB/s"

    ratios = [
        row(f"{title}, {direction}", times[ours], times[theirs], wanted)
        for title, ours, theirs, wanted in comparisons
        for direction, times in results.items()
    ]
    rates = [[label, *map(rate, CASES, results["read"][key])] for key, label in LABELS.items()]
    return f"{table(['Times as fast', *cases], ratios)}\n\n{table(['Reads', *cases], rates)}"


def weights(results, targets):
    def row(title, ours, plain, target=None):
        times = (f"{results[key] * 1000:,.1f} ms" for key in (ours, plain))
        return [title, *times, targets.at_least(title, results[plain] / results[ours], target)]

    memory = targets.under("Memory of 4 readers", results["readers_gib"], 1.1, "{:.3f} GiB")
    rows = [
        ["Memory of 4 readers", memory, "", ""],
        row("Attaching, against a copying load", "attach", "load", 20),
        row("The same, and touching every page", "attach and touch", "load"),
        row("Publishing when warm, against `np.copyto`", "publish", "copy", 0.7),
        row("Publishing into fresh memory, against `np.copy`", "cold", "cold copy"),
    ]
    return table(["1 GiB in 256 tensors", "hixl", "Plain", "Times as fast"], rows)


def streams(results):
    rows = [[kind, *(f"{us:.3g}" for us in times)] for kind, times in results.items()]
    return table(["Microseconds for a tiny operation", "Enqueued", "Replayed"], rows)


def stores(results, targets):
    cases = [f"{call}, {format_bytes(size)}" for size in VALUE_SIZES for call in ("put", "get")]

    def gains(ours, peers, target):
        title = f"{ours} / {' or '.join(peers)}"
        columns = zip(cases, results[ours], *(results[each] for each in peers), strict=True)
        ratios = (
            targets.at_least(f"{title}, {case}", x / max(others), target)
            for case, x, *others in columns
        )
        return [title, *ratios]

    rates = [[label, *(f"{rate:.2f}" for rate in its)] for label, its in results.items()]
    ratios = [
        gains("hixl", ["Mooncake Store", "Redis"], 4),
        gains("hixl", ["Mooncake Store, in the caller's own segment"], 4),
        gains("One plain copy", ["Mooncake Store, in the caller's own segment"], None),
        gains("hixl, over TCP", ["Mooncake Store"], 1.2),
    ]
    return f"{table(['GB/s', *cases], rates)}\n\n{table(['Times as fast', *cases], ratios)}"


def lookups(results, targets):
    rows = [
        [load, f"{1e3 * median_s:.2f}", targets.under(f"A lookup's p99, {load}", 1e3 * p99_s, 2)]
        for load, (median_s, p99_s) in zip(LOADS, results, strict=True)
    ]
    return table(["A lookup during", "Median, ms", "p99, ms"], rows)


def disk_reads(results, targets):
    rows = []
    for size, (ours, plain) in zip(map(format_bytes, DISK_VALUE_SIZES), results, strict=True):
        share = targets.at_least(
            f"Disk reads of {size} / a plain read", ours / plain, 0.8, "{:.0%}"
        )
        rows.append([size, f"{ours:.2f}", f"{plain:.2f}", share])
    return table(["Values of", "Gets from the disk, GB/s", "A plain read, GB/s", "Ratio"], rows)


def kv(results, targets):
    def row(title, figure, is_met, target):
        return [title, targets.check(title, figure, target, is_met)]

    share = results["hand-over"] / results["engine"]
    gain = results["recomputed_s"] / results["cached_s"]
    few, many, index = results["lookup_us"], results["lookup_million_us"], results["index_bytes"]
    rates = f"{results['hand-over']:.1f} GB/s, {share:.0%} of the engine's"
    waits = f"{results['cached_s']:.2f} s against {results['recomputed_s']:.2f} s: {gain:.1f}x"
    rows = [
        row("Hand-over of 4,096 tokens (512 MiB)", rates, share >= 0.8, "80%"),
        row("Lookup of 256 blocks, from another process", f"{few:.0f} us", few < 300, "300 us"),
        row("The same among 1,000,000 blocks", f"{many:.0f} us", many < 2 * few, "within 2x"),
        row("Index memory for a block", f"{index:.0f} bytes", index < 400, "400 bytes"),
        row("First token with 1,024 tokens in the pool, against none", waits, gain >= 5, "5x"),
    ]
    return table(["", "Measured"], rows)


def tracing(costs, scales, targets):
    calls, sizes = [], []
    for (ranks, nbytes), (call_s, cost_s) in costs.items():
        case, share = f"{format_bytes(nbytes)}, {ranks} rank{'s' * (ranks > 1)}", ""
        added = targets.under(f"Recording, {case}", cost_s * 1e9, 100, "{:.0f} ns")
        if nbytes > KiB:
            share = targets.under(f"Recording's share, {case}", cost_s / call_s, 0.01, "{:.2%}")
        calls.append([case, f"{call_s * 1e6:.2f} us", added, share])
    for (ranks, count), (seconds, nbytes) in scales.items():
        case = f"{ranks:,} x {count:,}"
        duration = targets.under(f"Diagnosis time, {case}", seconds, 10, "{:.1f} s")
        memory = targets.under(f"Diagnosis memory, {case}", nbytes / GiB, 2, "{:.2f} GiB")
        sizes.append([case, duration, memory])
    return "\n\n".join([
        table(["all_reduce", "Takes", "Recording adds", "Share"], calls),
        table(["Simulated ranks x operations", "`hixl diagnose`", "Memory"], sizes),
    ])  # fmt: skip


def accuracy(results, targets):
    rows = []
    for suite, (num_trials, scores) in results.items():
        for method, score in scores.items():
            (alarms, healthy), least = score["false alarms"], 0.97 if method == "hixl" else None
            rates = [
                targets.at_least(f"{name}, {suite} runs", score[name], least, "{:.3f}")
                for name in ("precision", "recall")
            ]
            if least:
                is_met = alarms <= healthy / 100
                targets.check(f"false alarms, {suite} runs", f"{alarms} of {healthy}", "1%", is_met)
            rows.append([f"{num_trials} {suite} runs", method, *rates, f"{alarms} of {healthy}"])
    return table(["", "", "Precision", "Recall", "Healthy runs with a false alarm"], rows)


def cluster(forecasts):
    rows = [
        [
            f"{name}, {format_bytes(size)}",
            f"{seconds * 1e3:,.1f} ms",
            f"{links:,}",
            f"{nbytes / 2**20:.0f} MiB",
        ]
        for (name, size), (seconds, links, nbytes) in forecasts.items()
    ]
    return table(
        [
            "Modelled, with the larger buffer's size",
            "Time",
            "Most connections of a rank",
            "Buffers of a rank",
        ],
        rows,
    )
