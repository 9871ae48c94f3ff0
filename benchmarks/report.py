"""From measurements to the tables of docs/performance.md."""

import math
from statistics import geometric_mean

from benchmarks.speed import MPIS, SIZES
from benchmarks.stores import VALUE_SIZES
from benchmarks.tables import judged, marked, microseconds, table
from benchmarks.transfers import CASES, LABELS
from hixl.base.units import GiB, KiB, MiB, format_bytes

_OTHERS = ("all_gather", "reduce_scatter", "broadcast", "all_to_all")


def collectives(results):
    speed, footprint = results["speed"], results["footprint"]
    ranks = list(speed["all_reduce"])

    def gains(suite, ours, theirs, sizes=SIZES):
        """By number of ranks, how many times faster at each size."""
        return [
            [b / a for n, a, b in zip(SIZES, t[ours], t[theirs], strict=True) if n in sizes]
            for t in speed[suite].values()
        ]

    def row(title, target, summary, by_ranks):
        return [title, f"{target:g}", *(judged(summary(each), target) for each in by_ranks)]

    for times in speed["all_reduce"].values():
        times["best"] = list(map(min, *(times[name] for name in MPIS)))
    mean, up_to_1_mib = geometric_mean, [n for n in SIZES if n <= MiB]
    best, release = (gains("all_reduce", "hixl", peer) for peer in ("best", "release"))
    devices = gains("all_reduce", "device", "hixl")
    targets = [
        row("all_reduce / the best MPI at each size, mean", 2, mean, best),
        row("The same, worst size", 1, min, best),
        row("all_reduce / the last release, mean", 1, mean, release),
        row("The same, worst size", 1, min, release),
        row("all_reduce on device buffers / ordinary arrays, mean", 1, mean, devices),
        row("The same, worst size", 1, min, devices),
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
    paths = [footprint[path] for path in ("shm", "zmq", "both")]
    costs = [
        [title, f"under {most}", *(marked(f"{each[key]:g}", each[key] < most) for each in paths)]
        for title, most, key in (
            ("Library memory of a rank, MiB", 32, "memory_mib"),
            ("CPU of a waiting rank, % of a core", 2, "idle_cpu_percent"),
            ("From SIGKILL until every survivor has raised, s", 1, "death_heard_s"),
        )
    ]
    ours, theirs = footprint["startup_s"]["hixl"], footprint["startup_s"]["torchrun"]
    return "\n\n".join([
        table(["Times faster", "Target", *(f"{n} ranks" for n in ranks)], targets),
        "float32 all_reduce, in microseconds:",
        table(["Ranks", "Library", *map(format_bytes, SIZES)], times),
        table(["8 ranks", "Target", "Shared memory", "TCP", "Two servers"], costs),
        "From the command to the first all_reduce of 4 ranks: "
        f"{marked(f'{ours} s', 2 * ours < theirs)}, against torchrun's {theirs} s "
        "(target: under half).",
    ])  # fmt: skip


def moe(results):
    def at_most_twice(ratio):
        return marked(f"{ratio:.2f}", ratio <= 2)

    def times(way):
        return [f"{each[way]:.3g}" for each in cases]

    def gains(way):
        return [judged(min(each["gloo"], each["openmpi"]) / each[way], 3) for each in cases]

    def costs(way):
        return [at_most_twice(each[way] / each["copy"]) for each in cases]

    cases = results.values()
    rows = [
        ["hixl", *times("hixl")],
        ["hixl, experts' output in a device buffer", *times("device")],
        ["PyTorch and Gloo", *times("gloo")],
        ["NumPy and Open MPI", *times("openmpi")],
        ["Plain copy", *times("copy")],
        ["Times as fast as the better baseline (target: 3)", *gains("hixl")],
        ["The same, from a device buffer", *gains("device")],
        ["Time over the copy's (target: 2 at most)", *costs("hixl")],
        ["The same, from a device buffer", *costs("device")],
        [
            "Memory taken over inputs and outputs (target: 2 at most)",
            *(at_most_twice(each["memory"]) for each in cases),
        ],
    ]
    heading = [f"{ranks} ranks, {num_tokens:,} tokens" for ranks, num_tokens in results]
    return table(["Dispatch and combine, ms", *heading], rows)


def transfers(results):
    cases = [f"{count:,} x {format_bytes(nbytes)}" for nbytes, count in CASES]
    goals = (
        ("Device buffers / NIXL", "mapped", "nixl", (10, 3, 1.7, 1.4)),
        ("Device buffers / the best copy", "mapped", "copy", (None, 0.9, 0.9, 0.9)),
        ("Device buffers / a bare loop", "mapped", "bare", (None,) * 4),
        ("Ordinary arrays / NIXL", "process_vm", "nixl", (1, 1, 1, 1)),
        ("ZeroMQ / Mooncake", "zmq", "mooncake", (1, 5, None, 1.2)),
    )

    def gain(ours, theirs, target):
        if math.isnan(theirs):
            return ""
        return f"{judged(theirs / ours, target)} [{target:g}]" if target else f"{theirs / ours:.2f}"

    def rate(case, us):
        if math.isnan(us):
            return ""
        return f"{us:.1f} us" if case[1] == 1 else f"{case[0] * case[1] / us / 1e3:.2f} GB/s"

    gains = [
        [f"{title}, {direction}", *map(gain, times[ours], times[theirs], targets)]
        for title, ours, theirs, targets in goals
        for direction, times in results.items()
    ]
    rates = [[label, *map(rate, CASES, results["read"][key])] for key, label in LABELS.items()]
    return f"{table(['Times faster [target]', *cases], gains)}\n\n{table(['Reads', *cases], rates)}"


def weights(results):
    def ms(key):
        return f"{results[key] * 1000:,.1f} ms"

    gib = results["readers_gib"]
    rows = [
        ["Memory of 4 readers", f"{gib:.3f} GiB" + " (missed)" * (gib > 1.1), "", "", "1.1 GiB"],
        *(
            [
                title,
                ms(ours),
                ms(plain),
                judged(results[plain] / results[ours], goal),
                f"{goal or ''}",
            ]
            for title, ours, plain, goal in (
                ("Attaching, against a copying load", "attach", "load", 20),
                ("The same, and touching every page", "attach and touch", "load", 0),
                ("Publishing when warm, against `np.copyto`", "publish", "copy", 0.7),
                ("Publishing into fresh memory, against `np.copy`", "cold", "cold copy", 0),
            )
        ),
    ]
    return table(["1 GiB in 256 tensors", "hixl", "Plain", "Times faster", "Target"], rows)


def streams(results):
    rows = [[kind, *(f"{us:.3g}" for us in times)] for kind, times in results.items()]
    return table(["Microseconds for a tiny operation", "Enqueued", "Replayed"], rows)


def stores(results):
    cases = [f"{call}, {format_bytes(size)}" for size in VALUE_SIZES for call in ("put", "get")]
    gains = [judged(ours / max(peers), 4) for ours, *peers in zip(*results.values(), strict=True)]
    rows = [[label, *(f"{rate:.2f}" for rate in rates)] for label, rates in results.items()]
    return table(["GB/s", *cases], [*rows, ["Times the faster peer (target: 4)", *gains]])


def kv(results):
    def row(title, figure, is_met, target):
        return [title, marked(figure, is_met), target]

    share, gain = (
        results["hand-over"] / results["engine"],
        results["recomputed_s"] / results["cached_s"],
    )
    few, many, index = results["lookup_us"], results["lookup_million_us"], results["index_bytes"]
    rates = f"{results['hand-over']:.1f} GB/s, {share:.0%} of the engine's"
    waits = f"{results['cached_s']:.2f} s against {results['recomputed_s']:.2f} s: {gain:.1f}x"
    rows = [
        row("Hand-over of 4,096 tokens (512 MiB)", rates, share >= 0.8, "80%"),
        row(
            "Lookup of 256 blocks, from another process", f"{few:.0f} us", few < 300, "under 300 us"
        ),
        row("The same among 1,000,000", f"{many:.0f} us", many < 2 * few, "within 2x"),
        row("Index memory for a block", f"{index:.0f} bytes", index < 400, "under 400"),
        row("First token with 1,024 in the pool, against none", waits, gain >= 5, "5x"),
    ]
    return table(["", "Measured", "Target"], rows)


def tracing(costs, scales):
    calls = [
        [
            f"{format_bytes(nbytes)}, {ranks} rank{'s' * (ranks > 1)}",
            f"{call_s * 1e6:.2f} us",
            marked(f"{cost_s * 1e9:.0f} ns", cost_s < 100e-9),
            marked(f"{cost_s / call_s:.2%}", cost_s < call_s / 100) if nbytes > KiB else "",
        ]
        for (ranks, nbytes), (call_s, cost_s) in costs.items()
    ]
    sizes = [
        [
            f"{ranks:,} x {count:,}",
            marked(f"{seconds:.1f} s", seconds < 10),
            marked(f"{nbytes / GiB:.2f} GiB", nbytes < 2 * GiB),
        ]
        for (ranks, count), (seconds, nbytes) in scales.items()
    ]
    added = ["Recording adds (target: 100 ns)", "Share (target: 1%)"]
    spent = ["`hixl diagnose` (target: 10 s)", "Memory (target: 2 GiB)"]
    tables = (
        (["all_reduce", "Takes", *added], calls),
        (["Simulated ranks x operations", *spent], sizes),
    )
    return "\n\n".join(table(*each) for each in tables)


def accuracy(results):
    rows = []
    for suite, (num_trials, scores) in results.items():
        for method, score in scores.items():
            (alarms, healthy), is_peer = score["false alarms"], method != "hixl"
            rows.append(
                [
                    f"{num_trials} {suite} runs",
                    method,
                    *(
                        marked(f"{score[x]:.3f}", is_peer or score[x] >= 0.97)
                        for x in ("precision", "recall")
                    ),
                    marked(f"{alarms} of {healthy}", is_peer or alarms <= healthy / 100),
                ]
            )
    targets = ["Precision (target: 0.97)", "Recall (0.97)", "Healthy runs with an alarm (1%)"]
    return table(["", "", *targets], rows)


def pytorch(results):
    def cells(case, times):
        ours, theirs = times["hixl"], times["Gloo"]
        if isinstance(case, str):
            return [f"{ours * 1e3:,.1f} / {theirs * 1e3:,.1f} ms", f"{theirs / ours:.2f}"]
        target = 20 if case <= 64 * KiB else 3 if case == 16 << 20 else 0
        return [f"{ours * 1e6:,.1f} / {theirs * 1e6:,.0f} us", judged(theirs / ours, target)]

    titles = {"decoding": "A token of tensor-parallel decoding", "training": "A step of DDP"}
    heading = ["", *(x for n in results for x in (f"{n} ranks: hixl / Gloo", "Times as fast"))]
    rows = [
        [
            titles.get(case) or f"all_reduce, {format_bytes(case)}",
            *(cell for each in results.values() for cell in cells(case, each[case])),
        ]
        for case in results[2]
    ]
    return table(heading, rows)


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
            "Its buffers",
        ],
        rows,
    )
