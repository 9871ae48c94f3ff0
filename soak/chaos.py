"""The chaos run: divides the faults among trials, and runs the trials in parallel."""

import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from soak.processes import die_with_parent, forking
from soak.tables import table
from soak.trial import FAULTS, Trial, run_trial

_MAX_FAULTS_PER_TRIAL = 24


def run(scenarios, num_faults, seed, slack_s, num_at_once):
    """Prints a report, and returns the violations."""
    trials = []
    for scenario, share in zip(scenarios, _split(num_faults, len(scenarios)), strict=True):
        counts = _split(share, -(-share // _MAX_FAULTS_PER_TRIAL))
        trials += [Trial(scenario, *each, seed, slack_s) for each in enumerate(counts)]
    gc.freeze()  # otherwise each worker's first garbage collection copies all inherited pages
    with ProcessPoolExecutor(num_at_once, forking, die_with_parent) as controllers:
        outcomes = list(controllers.map(_run_and_log, trials))
    print(_report(outcomes), flush=True)
    return [_describe(outcome) for outcome in outcomes if outcome.violation]


def _split(total, num_parts):
    return [(total + index) // num_parts for index in reversed(range(num_parts))]


def _run_and_log(trial):
    since, outcome = time.monotonic(), run_trial(trial)
    verdict = "FAILED after" if outcome.violation else "passed"
    verdict += f" {len(outcome.faults)} faults in {time.monotonic() - since:.0f} s"
    verdict += outcome.violation and f"\n{outcome.violation}"
    print(f"{trial.scenario}, trial {trial.number}: {verdict}", file=sys.stderr, flush=True)
    return outcome


def _describe(outcome):
    faults = "; ".join(f"{kind} of {victim}" for kind, victim in outcome.faults[-3:]) or "none"
    where = f"{outcome.trial.scenario}, trial {outcome.trial.number} (last faults: {faults})"
    return f"{where}\n{outcome.violation}"


def _report(outcomes):
    def row(name, chosen):
        kinds = Counter(kind for outcome in chosen for kind, _ in outcome.faults)
        return [
            name,
            *(kinds[kind] for kind in FAULTS),
            sum(outcome.num_in_calls for outcome in chosen),
            sum(outcome.num_verified for outcome in chosen),
            sum(outcome.errors.total() for outcome in chosen),
            f"{max(outcome.worst_late_s for outcome in chosen):.2f} s",
            sum(bool(outcome.violation) for outcome in chosen),
        ]

    names = dict.fromkeys(outcome.trial.scenario for outcome in outcomes)
    rows = [row(name, [it for it in outcomes if it.trial.scenario == name]) for name in names]
    heading = ["scenario", *FAULTS, "in a call", "verified", "errors", "overrun", "violations"]
    victims = Counter(victim for outcome in outcomes for _, victim in outcome.faults)
    errors, growth = Counter(), Counter()
    for outcome in outcomes:
        errors += outcome.errors
        growth |= Counter(outcome.growth)
    lists = {"Victims": victims, "Errors": errors, "Most growth in a survivor": growth}
    lines = [
        f"{title}: {', '.join(f'{name} {n:,}' for name, n in sorted(counts.items())) or 'none'}"
        for title, counts in lists.items()
    ]
    return "\n".join([table(heading, [*rows, row("all", outcomes)]), "", *lines, ""])
