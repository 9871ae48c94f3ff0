import json
import time
from collections import defaultdict

import numpy as np
import pytest

import collectives
import hixl
import launcher
from tests.support import hixl as command

HOSTILE = "</title><img src=x onerror=document.title=1>[bold]\x1b[2J"


def job():
    comm = collectives.init()
    moe, values = collectives.ExpertParallel(comm, 4), np.zeros(4)
    for _ in range(10):
        hixl.trace.step()
        with hixl.trace.span(HOSTILE):
            time.sleep(0.05 * comm.rank)
        with hixl.trace.span("exchange"):
            routed = moe.dispatch(np.ones((8, 4), "float32"), np.arange(8)[:, None] % 4)
            moe.combine(routed.tokens, routed)
            comm.batch(
                [
                    collectives.Send(values, 1 - comm.rank),
                    collectives.Recv(values + 0, 1 - comm.rank),
                ]
            )


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    launcher.spawn(job, 2, trace=(folder := tmp_path_factory.mktemp("dumps")))
    return folder


@pytest.mark.slow
def test_the_terminal_shows_the_verdict_and_a_heat_map_and_escapes_names(dumps):
    done = command("diagnose", dumps)
    assert done.returncode == 0 and done.stdout.startswith("Rank 1 has been")
    assert "\n0 ·· ██" in done.stdout and "[bold]" in done.stdout and "\x1b" not in done.stdout
    assert command("diagnose", "--check", dumps).returncode == 1


def test_the_timeline_has_every_record_in_slices_that_nest(dumps, tmp_path):
    assert command("trace", "export", dumps, "-o", tmp_path / "t.json").returncode == 0
    rows = defaultdict(list)
    for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            rows[event["pid"], event["tid"]].append(event)
    events = [event for row in rows.values() for event in row]
    for name in ("dispatch", "combine", "send", "recv", "exchange", HOSTILE):
        assert sum(event["name"] == name for event in events) == 20
    assert sum(event["args"].get("waited for rank 1, us", 0) > 25_000 for event in events) >= 8
    for row in rows.values():  # Perfetto drops a slice that overlaps the end of another
        spans = [(event["ts"], event["ts"] + event["dur"]) for event in row]
        assert not any(a < c < b - 1e-3 and b < d - 1e-3 for a, b in spans for c, d in spans)
