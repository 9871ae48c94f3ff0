import json
import re
from dataclasses import replace

import numpy as np
import pytest

import launcher
from benchmarks.simulated import SimulatedFault, simulate
from collectives.diagnosis import diagnose
from collectives.diagnosis.clocks import clock_offsets_ns
from collectives.diagnosis.report.graph import graph_figure
from collectives.diagnosis.sources import load
from collectives.diagnosis.verdict import pictures_of
from collectives.diagnosis.wait_graph import BlockedOperation, WaitForGraph
from tests.collectives.diagnosis.browser import Report, start_chromium
from tests.collectives.diagnosis.nccl_job import Job
from tests.collectives.diagnosis.pipelines import Pipeline
from tests.collectives.diagnosis.support import load as load_dump
from tests.collectives.diagnosis.test_pictures import job as job_with_markup
from tests.support import hixl as command

# What HTML, a script element and plotly.js would each read as markup.
MARKUP = '</script><b>&amp;%{x}<a href="x">a</a><!--'
LABELS = ".xtick text, .ytick text, .annotation-text"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def show(driver, tmp_path_factory):
    reports, path = [], tmp_path_factory.mktemp("report") / "report.html"

    def show(found):
        path.write_text(found.to_html(), "utf-8")
        reports.append(Report(driver, path))
        return reports[-1]

    yield show
    reports[-1].check_console()


@pytest.mark.slow
def test_the_report_of_a_real_job_opens_with_the_verdict_and_the_next_step(tmp_path, driver):
    launcher.spawn(job_with_markup, 2, trace=tmp_path / "out")
    done = command("diagnose", "--json", "--html", tmp_path / "page.html", tmp_path / "out")
    found, report = json.loads(done.stdout), Report(driver, tmp_path / "page.html")
    verdict, next_step = found["verdict"], found["findings"][0]["next_step"]
    assert report.texts("body > :first-child > *") == [
        text.replace("`", "") for text in (verdict, f"Next step: {next_step}")
    ]
    assert report.texts(".tag") == ["slow_rank", "waiting"] and report.texts("h1 code") == ["job"]
    assert {"Who waited for whom", "Lateness over time", "Expert load"} <= {*report.texts("h2")}
    assert report.red_labels(".timeline") == ["1"] and report.red_labels(".charts") == ["1", "1"]
    assert report.hover(report.all(".charts .hm image")[0]).startswith("rank ")

    assert driver.title == "hixl diagnosis" and not report.all("img, link, [src], a")
    assert "<img src=x onerror=" in report.one(".evidence").text
    assert any("<img src=x onerror=" in each for each in report.texts(".legendtext"))
    assert driver.execute_script("return performance.getEntriesByType('resource')") == []
    report.check_console()


@pytest.mark.slow
def test_the_timeline_filters_and_zooms(tmp_path, show):
    simulate(tmp_path, 16, 80, SimulatedFault(0.5, (6,)))
    report = show(found := diagnose(tmp_path))
    assert report.texts(".slowdown b") == [f"Slowdown: {found.slowdown:.2f}"]
    assert report.texts(".share") == [f" {found.findings[0].slowdown_share:.0%} of the slowdown."]
    assert report.rows == [str(rank) for rank in range(16)]

    report.press("Whole job")
    assert report.status.startswith("16 of 16 ranks, 1,280 operations")
    report.choose_group("data: ranks 2, 6, 10, 14")
    assert report.rows == ["2", "6", "10", "14"] and ", 80 operations" in report.status
    report.type_ranks("0-2, 14")
    assert report.rows == ["2", "14"] and len(report.all(".timeline .point")) == 40
    report.type_ranks("two")
    assert report.status == "Write ranks like this: 0-7, 12"

    report.press("Reset")
    (first, last), area = report.time_range, report.one(".timeline .nsewdrag")
    quarter = area.rect["width"] // 4
    report.mouse_at(area, -quarter).click_and_hold().move_by_offset(quarter, 0).release().perform()
    report.wait(lambda: report.time_range != [first, last])
    shares = (np.array(report.time_range) - first) / (last - first)
    assert shares == pytest.approx([0.25, 0.5], abs=0.01)
    report.press("Zoom out")
    assert np.ptp(report.time_range) == pytest.approx(0.75 * (last - first), rel=0.05)
    report.press("Reset")
    late = report.all(".timeline .point path[style*='196, 35, 44']")[1]
    assert re.match(r"rank 6: all_reduce number \d+arrived [\d.]+ ms after", report.hover(late))


def test_a_hang_shows_its_graph_and_names_stay_text(tmp_path, show):
    job = Job()
    job.groups["9"] = MARKUP, job.groups["9"][1]
    report = show(diagnose(job.run({4: 20}).write(tmp_path)))
    assert report.texts("h2")[0] == "Who waits for whom" and not report.all(".charts *, a")
    assert MARKUP in report.one("h1").text and f"{MARKUP}: ranks 4, 5" in report.texts("option")
    boxes = [each for each in report.all(".annotation-text-g") if each.text]
    root, *victims = sorted(boxes, key=lambda each: each.rect["y"])
    assert root.text.startswith("rank 4") and root.rect["y"] < victims[0].rect["y"]
    assert not report.overlapping(".annotation-text") and report.red_labels(".timeline") == ["4"]

    (box,) = (each for each in victims if MARKUP[:17] in each.text)
    assert MARKUP.replace(" ", "") in report.hover(box).replace(" ", "")  # lines may break
    report.mouse_at(box).click().perform()
    report.wait(lambda: report.rows == ["5"])
    assert {"unfinished or failed", "enqueued behind it"} <= {*report.texts(".legendtext")}


@pytest.mark.slow
def test_a_slow_job_of_1024_ranks_stays_readable(tmp_path, show):
    simulate(tmp_path, 1024, 200, SimulatedFault(0.3, (517,), start=20))
    report = show(diagnose(tmp_path))
    assert len(report.rows) == 16 and {"516", "517", "518"} <= {*report.rows}
    assert report.red_labels(".charts") == ["517", "517"] and not report.overlapping(LABELS)
    report.press("Whole job")
    assert report.status.startswith("1,024 of 1,024 ranks, 204,800 operations")
    assert report.red_labels(".timeline") == ["517"] and not report.overlapping(LABELS)
    assert report.one(".timeline").rect["height"] < 1300 and len(report.all("*")) < 3000


@pytest.mark.slow
def test_a_hung_job_of_1024_ranks_stays_readable(tmp_path, show):
    job = Job(tensor=8, stages=8, replicas=16, num_steps=1).run({517: 8})
    report = show(diagnose(job.write(tmp_path)))
    boxes = [each for each in report.texts(".annotation-text") if each]
    assert 3 < len(boxes) <= 50 and any(each.startswith("rank 517") for each in boxes)
    assert report.red_labels(".timeline") == ["517"] and not report.overlapping(LABELS)


@pytest.mark.slow
def test_a_comparison_lists_its_changes_and_a_healthy_job_has_nothing_red(tmp_path, show):
    good = diagnose(Pipeline().save_dumps(tmp_path / "good"))
    report = show(good)
    assert report.all("header.good") and not report.all(".next") + report.red_labels("body")
    assert report.all(".charts .hm")
    slower = Pipeline(lambda *args: 2 * args[-1]).save_dumps(tmp_path / "bad")
    report = show(found := diagnose(slower).compared_with(good))
    assert report.all("header.bad") and not found.findings
    assert report.texts(".changes li") == [each.summary for each in found.changes] != []


@pytest.mark.parametrize(
    ("fault", "titles", "cell"),
    [
        (SimulatedFault(0.3, (77,)), ["Who waited for whom", "Lateness over time"], "77"),
        (SimulatedFault(0.3, receiver=77), ["Time in transit"], "73"),
    ],
)
def test_a_blamed_rank_has_its_own_cell_and_the_darkest(tmp_path, fault, titles, cell):
    simulate(tmp_path, 128, 200, fault)
    maps = pictures_of(diagnose(tmp_path)).heat_maps
    assert [each.title for each in maps] == titles
    assert maps[0].columns[np.argmax(maps[0].values.max(axis=0))] == cell
    assert [maps[0].columns[at] for at in np.flatnonzero(maps[0].is_blamed.any(axis=0))] == [cell]


def test_heat_maps_leave_out_unknown_ranks_and_align_ranks_that_started_apart(tmp_path):
    def work(rank, step, _, usual_s):
        return usual_s * (2 if rank == 1 and step >= 12 else 1)

    for path in Pipeline(work).save_dumps(tmp_path).iterdir():  # each 100 s after the previous
        dump = load_dump(path)
        dump.process = dump.process._replace(world_size=1000)
        dump.save(path)
    waits, lateness = pictures_of(diagnose(tmp_path)).heat_maps
    assert waits.rows == waits.columns == lateness.rows == [str(rank) for rank in range(8)]
    is_late = lateness.values[1] > lateness.most / 2
    assert not is_late[:15].any() and is_late[-25:].all()


def test_clocks_that_differ_by_hours_are_aligned(tmp_path):
    simulate(tmp_path, 32, 40)
    (timeline,), _ = load([tmp_path])
    offsets_ns = clock_offsets_ns(timeline)
    ends_ns = [timeline.dumps[x].operations["end"][-1] + offsets_ns[x] for x in range(0, 32, 4)]
    assert np.ptp(ends_ns) < 2e6


@pytest.mark.parametrize("size", [2, 5, 40, 1024])
@pytest.mark.parametrize("is_cycle", [False, True])
def test_a_chain_or_a_cycle_of_any_length_has_each_rank_in_one_box(size, is_cycle):
    waits = [BlockedOperation((x,), ((x + 1) % size,), "recv", "world") for x in range(size)]
    graph = WaitForGraph(tuple(waits[-2::-1]), {size - 1: "left no dump"})
    if is_cycle:
        graph = replace(graph, operations=tuple(waits), cycle=tuple(range(size)))
    drawn = graph_figure(graph)["layout"]["annotations"]
    boxes = [each["name"] for each in drawn if each["text"]]
    spans = [[*map(int, part.split("-"))] for box in boxes for part in box.split(", ")]
    assert sorted(x for span in spans for x in range(span[0], span[-1] + 1)) == [*range(size)]
    assert len(boxes) <= 10 and len(drawn) - len(boxes) == len(boxes) - (not is_cycle)
