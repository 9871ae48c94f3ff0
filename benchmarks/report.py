"""From measurements to the tables of docs/performance.md, and the plot."""

from statistics import geometric_mean

from benchmarks.speed import SIZES
from hixl.units import KiB, format_bytes

_OTHERS = ("all_gather", "reduce_scatter", "broadcast", "all_to_all")


def tables(results):
    speed, footprint = results["speed"], results["footprint"]
    ranks = list(speed["all_reduce"])

    def gains(suite, ours, theirs, sizes=SIZES):
        """By number of ranks, how many times faster at each size."""
        return [
            [b / a for n, a, b in zip(SIZES, t[ours], t[theirs], strict=True) if n in sizes]
            for t in speed[suite].values()
        ]

    def row(title, target, summary, by_ranks):
        cells = [
            f"{g:.2f}" if g >= target else f"**{g:.2f}** (missed)" for g in map(summary, by_ranks)
        ]
        return [title, f"{target:g}", *cells]

    mean, small = geometric_mean, [n for n in SIZES if n <= 64 * KiB]
    host = gains("all_reduce", "hixl", "openmpi")
    targets = [
        row("all_reduce / Open MPI, mean", 2, mean, host),
        row("all_reduce / Open MPI, worst size", 1, min, host),
        row(
            "all_reduce on device buffers / Open MPI, mean",
            3,
            mean,
            gains("all_reduce", "device", "openmpi"),
        ),
        *(
            row(f"{name} / Open MPI, mean", 1, mean, gains(name, "hixl", "openmpi"))
            for name in _OTHERS
        ),
        row("ZeroMQ / Gloo, worst size", 1, min, gains("zmq", "hixl-zmq", "gloo")),
        row(
            "ZeroMQ / Gloo, worst size up to 64 KiB",
            3,
            min,
            gains("zmq", "hixl-zmq", "gloo", small),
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
        "Open MPI": ("all_reduce", "openmpi"),
        "hixl, ZeroMQ": ("zmq", "hixl-zmq"),
        "Gloo": ("zmq", "gloo"),
    }
    times = [
        [size, label, *(f"{t:,.1f}" if t < 100 else f"{t:,.0f}" for t in speed[suite][size][entry])]
        for size in ranks
        for label, (suite, entry) in columns.items()
    ]
    costs = [
        [title, target, *(f"{footprint[path][key]:g}" for path in ("shm", "zmq", "both"))]
        for title, target, key in (
            ("Library memory of a rank, MiB", "under 32", "memory_mib"),
            ("CPU of a waiting rank, % of a core", "under 2", "idle_cpu_percent"),
            ("From SIGKILL until every survivor has raised, s", "under 1", "death_heard_s"),
        )
    ]
    ours, theirs = footprint["startup_s"]["hixl"], footprint["startup_s"]["torchrun"]
    return "\n\n".join([
        f"Measured on {results['machine']}.",
        _table(["Times faster", "Target", *(f"{n} ranks" for n in ranks)], targets),
        "float32 all_reduce, in microseconds:",
        _table(["Ranks", "Library", *map(format_bytes, SIZES)], times),
        _table(["8 ranks", "Target", "Shared memory", "ZeroMQ", "Two servers"], costs),
        f"From the command to the first all_reduce of 4 ranks: {ours} s, against torchrun's "
        f"{theirs} s (target: under half).",
    ])  # fmt: skip


def _table(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def plot(results, path):
    from matplotlib.figure import Figure

    speed = results["speed"]
    lines = (
        ("zmq", "gloo", "Gloo (TCP)", "#999999", "--"),
        ("zmq", "hixl-zmq", "hixl, ZeroMQ (TCP)", "#0072b2", "--"),
        ("all_reduce", "openmpi", "Open MPI", "#d55e00", "-"),
        ("all_reduce", "hixl", "hixl", "#0072b2", "-"),
        ("all_reduce", "device", "hixl, device buffers", "#009e73", "-"),
    )
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(speed["all_reduce"]), sharey=True, squeeze=False)[0]
    for panel, ranks in zip(panels, speed["all_reduce"], strict=True):
        for suite, entry, label, colour, style in lines:
            panel.loglog(
                SIZES, speed[suite][ranks][entry], style, color=colour, marker=".", label=label
            )
        ticks = [8, 512, 32 * KiB, 1 << 20, 64 << 20]
        panel.set_xticks(ticks, list(map(format_bytes, ticks)))
        panel.minorticks_off()
        panel.set_title(f"{ranks} ranks")
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("float32 all_reduce, µs (lower is better)")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=110)
