"""Write a diagnosis as one HTML page, which needs no other file and no network.

The page is built as an element tree, so text from a dump can never become markup. Its security
policy lets only plotly.js and `report.js` run, and forbids every request.
"""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from collectives.diagnosis.changes import Change
from collectives.diagnosis.charts import HeatMap, Pictures
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.report.figures import expert_figure, heat_map_figure
from collectives.diagnosis.report.graph import graph_figure
from collectives.diagnosis.report.operations import MAX_RECORDS, compress, pack_timeline
from collectives.diagnosis.timeline import Timeline
from collectives.diagnosis.wait_graph import WaitForGraph
from hixl.base.phrases import count, name_ranks, plain

_MAX_FINDINGS, _MAX_TABLE_ROWS, _MAX_HEAT_MAPS = 100, 200, 16
_MAX_TEXT = 5000  # characters


class Contents(NamedTuple):
    """The parts of a `Diagnosis` that the page shows as text."""

    verdict: str
    has_slowed_down: bool
    findings: Sequence[Finding]
    changes: Sequence[Change]
    slowdown: float | None
    num_steps: int | None
    sources: Sequence[str]
    notes: Sequence[str]


def render_page(contents: Contents, pictures: Pictures, timelines: Sequence[Timeline]) -> str:
    findings = contents.findings
    library, script, style, policy = _assets()
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", "hixl diagnosis")
    _add(head, "style").text = style

    _add_verdict(body, contents)
    _add(body, "noscript", "The charts need JavaScript.")
    for graph in pictures.wait_graphs:
        _add_graph(body, graph)
    if findings:
        _add_findings(body, findings)
    if contents.changes:
        listed = _add(_section(body, "Changes since the baseline"), "ul", class_="changes")
        for change in contents.changes:
            _add_prose(listed, "li", change.summary)
    for timeline in timelines:
        _add_timeline(body, timeline, findings)
    charts = _add(body, "div", class_="charts")
    for heat_map in pictures.heat_maps[:_MAX_HEAT_MAPS]:
        _add_heat_map(charts, heat_map)
    if any(pictures.expert_rows.values()):
        explanation = "The tokens that each expert received. The grey alternates between ranks."
        section = _section(charts, "Expert load", explanation)
        _add_plot(section, "figure", expert_figure(pictures.expert_rows, findings))

    _add(body, "script", id="plotly", type="application/gzip").text = library
    _add(body, "script", type="module").text = script
    return "<!doctype html>\n" + tostring(page, "unicode", method="html")


@cache
def _assets() -> tuple[str, str, str, str]:
    """Return the compressed library, our script, the style sheet and the security policy."""
    from plotly.offline import get_plotlyjs  # only a report needs it

    library = get_plotlyjs().encode()
    script, style = (files(__package__).joinpath(f"report.{x}").read_bytes() for x in ("js", "css"))
    digests = (base64.b64encode(hashlib.sha256(x).digest()).decode() for x in (library, script))
    scripts = " ".join(f"'sha256-{each}'" for each in digests)
    policy = f"default-src 'none'; script-src {scripts}; style-src 'unsafe-inline'; img-src data:"
    return compress(library), script.decode(), style.decode(), policy


def _add_verdict(body: Element, contents: Contents) -> None:
    is_bad = contents.findings or contents.has_slowed_down
    header = _add(body, "header", class_="bad" if is_bad else "good")
    first, stop, rest = contents.verdict.partition(". ")
    _add_prose(_add_prose(header, "h1", first + stop), "span", rest)
    if contents.findings:
        _add_next_step(header, contents.findings[0])
    for note in contents.notes:
        _add(body, "p", f"Partial answer: {note}.", class_="note")
    if contents.slowdown is not None and any(each.speedup for each in contents.findings):
        line = _add(body, "p", class_="slowdown")
        _add(line, "b", f"Slowdown: {contents.slowdown:.2f}")
        _add(line, "span", ", against the same work spread evenly over the ranks and steps.")
    steps = [count(contents.num_steps, "step")] if contents.num_steps else []
    _add(body, "p", f"From {'; '.join([*contents.sources, *steps])}", class_="quiet")


def _add_next_step(parent: Element, finding: Finding) -> None:
    line = _add(parent, "p", class_="next")
    _add(line, "b", "Next step: ")
    _add_prose(line, "span", finding.next_step or "")


def _add_findings(body: Element, findings: Sequence[Finding]) -> None:
    section = _section(body, count(len(findings), "finding"))
    listed = _add(section, "div", class_="findings")
    for index, finding in enumerate(findings[:_MAX_FINDINGS]):
        item = _add(listed, "details", **({} if index else {"open": ""}))
        title = _add(item, "summary")
        _add(title, "span", finding.kind, class_="tag")
        if finding.cause:
            _add(title, "span", finding.cause, class_="tag")
        _add_prose(title, "span", finding.summary)
        if finding.slowdown_share is not None:
            _add(title, "b", f" {finding.slowdown_share:.0%} of the slowdown.", class_="share")
        evidence = _add(item, "ul", class_="evidence")
        for line in finding.evidence:
            _add_prose(evidence, "li", line)
        if index:
            _add_next_step(item, finding)
    if (more := len(findings) - _MAX_FINDINGS) > 0:
        _add(section, "p", f"And {count(more, 'more finding')}, which --json lists.")


def _add_graph(body: Element, graph: WaitForGraph) -> None:
    explanation = (
        "An arrow means: waits for. The red ranks are the cause, and the grey ones are victims. "
        "Click a box to see its ranks in the timeline."
    )
    section = _section(body, "Who waits for whom", explanation)
    _add_plot(section, "figure", graph_figure(graph))
    details = _add(section, "details")
    _add(details, "summary", f"List the {count(len(graph.operations), 'blocked operation')}")
    header = _add(table := _add(details, "table"), "tr")
    for title in ("Blocked", "In", "Of group", "Waiting for"):
        _add(header, "th", title)
    for each in graph.operations[:_MAX_TABLE_ROWS]:
        row = _add(table, "tr")
        for text in name_ranks(each.waiters), each.operation, each.group, name_ranks(each.awaited):
            _add(row, "td", plain(text))
    if (more := len(graph.operations) - _MAX_TABLE_ROWS) > 0:
        _add(details, "p", f"And {more:,} more.")


def _add_timeline(body: Element, timeline: Timeline, findings: Sequence[Finding]) -> None:
    if (packed := pack_timeline(timeline, findings)) is None:
        return
    explanation = "A bar is a call, and a gap is the rank's own work. Drag across to zoom in."
    if not timeline.has_end_times:
        explanation += " These dumps have no durations, so a call ends when its last rank arrives."
    if packed["isCut"]:
        explanation += f" Only the latest {MAX_RECORDS:,} records are in this page."
    section = _section(body, "Timeline", explanation, class_="timeline")
    controls = _add(section, "div", class_="controls")
    _add(_add(controls, "label", "Ranks "), "input", name="ranks", placeholder="all, or 0-7, 12")
    _add(_add(_add(controls, "label", "Group "), "select", name="group"), "option", "all", value="")
    buttons = {"out": "Zoom out", "earlier": "Earlier", "later": "Later", "all": "Whole job"}
    for name, text in (buttons | {"first": "Reset"}).items():
        _add(controls, "button", text, name=name)
    _add(section, "p", class_="quiet", role="status")
    _add_plot(section, "timeline", packed)


def _add_heat_map(parent: Element, heat_map: HeatMap) -> None:
    explanation = heat_map.explanation
    if any("-" in label for label in heat_map.rows):
        explanation += " A cell of several ranks shows the worst of them."
    has_red = heat_map.is_blamed.any()
    explanation += " Red is what the findings blame." if has_red else " No cell is a finding."
    _add_plot(_section(parent, heat_map.title, explanation), "figure", heat_map_figure(heat_map))


def _section(parent: Element, title: str, explanation: str = "", **attributes: str) -> Element:
    section = _add(parent, "section", **attributes)
    _add(section, "h2", title)
    if explanation:
        _add(section, "p", explanation, class_="quiet")
    return section


def _add_plot(section: Element, kind: str, data: dict[str, Any]) -> None:
    _add(section, "div", class_="plot")
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    script = _add(section, "script", type="application/json", class_=kind)
    script.text = text.replace("<", "\\u003c")  # or a name could end the element


def _add_prose(parent: Element, tag: str, text: str) -> Element:
    """Add text in which backticks enclose code."""
    first, *parts = re.split("`([^`]+)`", plain(text, _MAX_TEXT))
    element = _add(parent, tag, first)
    for code, after in zip(parts[::2], parts[1::2], strict=True):
        _add(element, "code", code).tail = after
    return element


def _add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    names = {name.strip("_").replace("_", "-"): value for name, value in attributes.items()}
    element = SubElement(parent, tag, names)
    element.text = plain(text, _MAX_TEXT)
    return element
