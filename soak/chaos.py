"""The chaos run: its faults dealt out to scenes, and those played side by side."""

import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from soak.scene import FAULTS, Scene, play
from soak.stage import die_with_parent, forking
from soak.tables import table

_MAX_FAULTS_PER_SCENE = 24


def run(scenarios, num_faults, seed, slack_s, num_at_once):
    """Prints a report, and returns the violations."""
    scenes = []
    for scenario, share in zip(scenarios, _split(num_faults, len(scenarios)), strict=True):
        counts = _split(share, -(-share // _MAX_FAULTS_PER_SCENE))
        scenes += [Scene(scenario, *each, seed, slack_s) for each in enumerate(counts)]
    gc.freeze()  # or each actor's first collection would copy all the pages that it inherits
    with ProcessPoolExecutor(num_at_once, forking, die_with_parent) as directors:
        outcomes = list(directors.map(_play_aloud, scenes))
    print(_report(outcomes), flush=True)
    return [_describe(outcome) for outcome in outcomes if outcome.violation]


def _split(total, num_parts):
    return [(total + index) // num_parts for index in reversed(range(num_parts))]


def _play_aloud(scene):
    since, outcome = time.monotonic(), play(scene)
    verdict = "FAILED after" if outcome.violation else "passed"
    verdict += f" {len(outcome.faults)} faults in {time.monotonic() - since:.0f} s"
    verdict += outcome.violation and f"\n{outcome.violation}"
    print(f"{scene.scenario}, scene {scene.number}: {verdict}", file=sys.stderr, flush=True)
    return outcome


def _describe(outcome):
    faults = "; ".join(f"{kind} of {victim}" for kind, victim in outcome.faults[-3:]) or "none"
    where = f"{outcome.scene.scenario}, scene {outcome.scene.number} (last faults: {faults})"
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

    names = dict.fromkeys(outcome.scene.scenario for outcome in outcomes)
    rows = [row(name, [it for it in outcomes if it.scene.scenario == name]) for name in names]
    heading = ["scenario", *FAULTS, "in a call", "verified", "errors", "latest", "violations"]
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
