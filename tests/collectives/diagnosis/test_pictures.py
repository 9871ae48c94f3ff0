import json
import os
import shutil
import time
from collections import defaultdict

import numpy as np
import pytest

import collectives
import hixl
import launcher
from tests.support import hixl as command
from tests.support import needs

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


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    needs(all(programs), "the page is tested in chromium, with chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    quiet = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    flags = ["headless", "no-first-run", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", *(f"disable-{each}" for each in quiet)]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def test_the_terminal_shows_the_verdict_and_a_heat_map_and_escapes_names(dumps):
    done = command("diagnose", dumps)
    assert done.returncode == 0 and done.stdout.startswith("Rank 1 has been")
    assert "\n0 ·· ██" in done.stdout and "[bold]" in done.stdout and "\x1b" not in done.stdout
    assert command("diagnose", "--check", dumps).returncode == 1


def test_the_html_report_shows_charts_and_escapes_names(dumps, tmp_path, browser):
    printed = command("diagnose", "--json", "--html", tmp_path / "page.html", dumps).stdout
    browser.get((tmp_path / "page.html").as_uri())

    def all_of(selector):
        return browser.find_elements("css selector", selector)

    assert browser.title == "hixl diagnosis" and not all_of("img, script, link, [src], [href]")
    assert all_of("h1")[0].text == json.loads(printed)["verdict"]
    assert "<img src=x onerror=" in all_of(".evidence")[0].text
    titles = [each.text.splitlines()[0] for each in all_of("figcaption")]
    assert {"Who waited for whom", "Lateness over time, in each step", "Expert load"} <= {*titles}
    cells = all_of("figure:first-child rect")
    darkest = min(cells, key=lambda cell: cell.get_attribute("fill"))
    assert darkest.get_attribute("textContent").startswith("rank 0, waited for rank 1: ")
    assert len(cells) == 4 and darkest.rect["width"] > 50
    assert browser.get_log("browser") == []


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
