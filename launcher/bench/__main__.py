"""One rank of `hixl bench`. Rank 0 prints."""

import json
import statistics
import sys
from typing import Any

import collectives
from hixl._native import instruction_sets
from launcher.bench.printer import Printer
from launcher.bench.sweep import Sweep
from launcher.statuses import exit_after

_SIZES = "{:>12} {:>12} {:>10} {:>6} {:>5}"
_TIMES = " {:>10} {:>7} {:>7} {:>6}"
_MODES = ("out_of_place", "in_place")


def _heading() -> str:
    names = _SIZES.format("size", "count", "type", "redop", "root")
    names += _TIMES.format("time", "algbw", "busbw", "#wrong") * 2
    units = _SIZES.format("(B)", "(elements)", "", "", "")
    units += _TIMES.format("(us)", "(GB/s)", "(GB/s)", "") * 2
    modes = f"{'':49}{'out-of-place':^38}{'in-place':^30}"
    return "\n".join(f"#{line[1:]}".rstrip() for line in (modes, names, units))


def _line(row: dict[str, Any]) -> str:
    line = _SIZES.format(row["size"], row["count"], row["type"], row["redop"], row["root"])
    for times in (row[mode] for mode in _MODES):
        if times is None:
            line += _TIMES.format(*["N/A"] * 4)
        else:
            rounded = (f"{times[name]:.2f}" for name in ("time_us", "algbw", "busbw"))
            line += _TIMES.format(*rounded, times["wrong"])
    return line


def main(sweep: Sweep) -> int:
    comm = collectives.init()
    printer = Printer(comm.rank, sweep.as_json)
    paths = {comm.path_to(peer) for peer in range(1, comm.size)}
    setup = {
        "collective": sweep.collective,
        "ranks": comm.size,
        "paths": "+".join(sorted(paths)) or "none",
        "memory": sweep.memory,
        "instructions": instruction_sets()[0],
        "iterations": sweep.iterations,
        "warmups": sweep.warmups,
    }
    printer.line("# " + ", ".join(f"{name} {value}" for name, value in setup.items()) + "\n#")
    printer.line(_heading())
    rows = []
    for nbytes in sweep.sizes():
        rows.append(sweep.measure(comm, nbytes))
        printer.line(_line(rows[-1]))

    results = [row[mode] for row in rows for mode in _MODES if row[mode]]
    wrong = sum(each["wrong"] for each in results)
    mean = statistics.mean(each["busbw"] for each in results)
    printer.error_count("Out of bounds values", wrong)
    printer.line(f"# Avg bus bandwidth    : {mean:.3f}")
    printer.results(**setup, rows=rows, wrong=wrong, avg_busbw=mean)
    return int(wrong > 0)


if __name__ == "__main__":
    exit_after(lambda: main(Sweep(**json.loads(sys.argv[1]))))
