"""Run hixl beside Open MPI and Gloo. A full run rewrites the figures and the plot in docs/."""

import argparse
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import footprint, report, speed
from hixl._native import instruction_sets

DOCS = Path(__file__).parents[1] / "docs"
_ISOLATED = "HIXL_BENCHMARK_ISOLATED"


def isolate():
    """The peers' launchers listen on every interface; where allowed, leave them only loopback."""
    command = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    ]
    try:
        if _ISOLATED not in os.environ and subprocess.run([*command, "true"]).returncode == 0:
            os.execvpe("unshare", [*command, *sys.orig_argv], {**os.environ, _ISOLATED: "1"})
    except FileNotFoundError:
        pass


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'unknown model'}"
    peers = f"Open MPI {version('openmpi')}, mpi4py {version('mpi4py')}, PyTorch {version('torch')}"
    return f"{cores} ({instruction_sets()[0]}), with {peers}"


def main():
    everything = [*speed.SUITES, "footprint"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, help="print these, write nothing")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    isolate()

    results = {"machine": machine(), "speed": {}}
    for suite in options.only or everything:
        if suite == "footprint":
            results[suite] = footprint.measure(options.repeats)
        else:
            by_ranks = {str(n): speed.measure(suite, n, options.repeats) for n in options.ranks}
            results["speed"][suite] = by_ranks
    if options.only is None:
        page = DOCS / "performance.md"
        before, _, after = page.read_text().split("<!-- figures -->")
        tables = report.tables(results)
        page.write_text(f"{before}<!-- figures -->\n{tables}\n<!-- figures -->{after}")
        report.plot(results, DOCS / "all_reduce.png")
        print(f"\n{tables}")


main()
