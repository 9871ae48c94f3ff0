"""Kill and stop running processes, and then check many small operations for leaks."""

import argparse
import os
import sys
import time

from soak import chaos, endurance
from soak.scenarios import SCENARIOS
from soak.workloads import WORKLOADS


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m soak",
        description=__doc__,
        epilog="example: python -m soak --faults 40 --operations 0 --only pool --seed 7",
    )
    add = parser.add_argument
    add("--faults", type=int, default=1000, help="total number of faults in all scenarios")
    add("--operations", type=int, default=1_000_000, help="total number in the leak test")
    add("--seed", type=int, default=0, help="chooses the faults, victims and delays")
    add(
        "--only",
        nargs="+",
        default=[""],
        metavar="WORD",
        help="run only the scenarios and workloads whose name contains one of these words",
    )
    add(
        "--slack",
        type=float,
        default=2.0,
        metavar="S",
        help="seconds that a call may exceed its deadline",
    )
    add(
        "--jobs",
        type=int,
        default=2 * len(os.sched_getaffinity(0)),
        help="number of parallel trials",
    )
    options = parser.parse_args(arguments)

    def chosen(names, count):
        return [name for name in names if count > 0 and any(word in name for word in options.only)]

    scenarios, workloads = chosen(SCENARIOS, options.faults), chosen(WORKLOADS, options.operations)
    if not scenarios and not workloads:
        parser.error(f"nothing to run; the names are {', '.join({**SCENARIOS, **WORKLOADS})}")
    since, violations = time.monotonic(), []
    if scenarios:
        violations += chaos.run(
            scenarios, options.faults, options.seed, options.slack, options.jobs
        )
    if workloads:
        violations += endurance.run(workloads, options.operations, options.jobs)
    for violation in violations:
        print(violation, end="\n\n")
    print(f"{len(violations)} violations in {time.monotonic() - since:.0f} s, seed {options.seed}")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
