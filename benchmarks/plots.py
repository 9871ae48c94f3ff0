"""The plots of docs/performance.md."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.speed import SIZES
from benchmarks.transfers import CASES, LABELS
from hixl.base.units import KiB, format_bytes


def all_reduce(speed, path):
    lines = (
        ("zmq", "gloo", "Gloo (TCP)", "#999999", "--"),
        ("zmq", "hixl-zmq", "hixl (TCP)", "#0072b2", "--"),
        ("all_reduce", "openmpi", "Open MPI", "#d55e00", "-"),
        ("all_reduce", "intel", "Intel MPI", "#e69f00", "-"),
        ("all_reduce", "hixl", "hixl", "#0072b2", "-"),
    )
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(speed["all_reduce"]), sharey=True, squeeze=False)[0]
    for panel, ranks in zip(panels, speed["all_reduce"], strict=True):
        for suite, entry, label, colour, style in lines:
            panel.loglog(
                SIZES, speed[suite][ranks][entry], style, color=colour, marker=".", label=label
            )
        _label_sizes(panel, ranks)
    panels[0].set_ylabel("float32 all_reduce, us (lower is better)")
    _save(figure, panels[0], path)


def against_open_mpi(speed, path):
    suites = [suite for suite, by_ranks in speed.items() if "openmpi" in by_ranks["2"]]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(speed["all_reduce"]), sharey=True, squeeze=False)[0]
    for panel, ranks in zip(panels, speed["all_reduce"], strict=True):
        for suite in suites:
            times = speed[suite][ranks]
            panel.loglog(SIZES, np.divide(times["openmpi"], times["hixl"]), ".-", label=suite)
        panel.set_yticks([0.25, 0.5, 1, 2, 4, 8, 16], ["1/4", "1/2", "1", "2", "4", "8", "16"])
        _label_sizes(panel, ranks)
    bottom, top = panels[0].get_ylim()
    for panel in panels:
        panel.axhspan(bottom, 1, color="#d55e00", alpha=0.12)
        panel.text(0.5, 0.03, "hixl is slower", transform=panel.transAxes, ha="center")
        panel.set_ylim(bottom, top)
    panels[0].set_ylabel("Times as fast as Open MPI, ordinary arrays")
    _save(figure, panels[0], path)


def transfers(reads, path):
    colours = {
        "copy": "#555555",
        "bare": "#aaaaaa",
        "mapped": "#009e73",
        "process_vm": "#0072b2",
        "nixl": "#d55e00",
        "zmq": "#56b4e9",
        "mooncake": "#e69f00",
    }
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    panels = figure.subplots(1, len(CASES) - 1, sharex=True, sharey=True)
    for index, panel in enumerate(panels, 1):
        nbytes, count = CASES[index]
        rates = [nbytes * count / reads[key][index] / 1e3 for key in colours]
        bars = panel.barh([LABELS[key] for key in colours], rates, color=colours.values())
        panel.bar_label(bars, fmt="%.1f", padding=2)
        panel.set(title=f"{count:,} x {format_bytes(nbytes)}", xlabel="Reads, GB/s", xmargin=0.15)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def _label_sizes(panel, ranks):
    ticks = [8, 512, 32 * KiB, 1 << 20, 64 << 20]
    panel.set_xticks(ticks, list(map(format_bytes, ticks)))
    panel.minorticks_off()
    panel.set_title(f"{ranks} ranks")
    panel.grid(alpha=0.25)


def _save(figure, panel, path):
    entries = panel.get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
