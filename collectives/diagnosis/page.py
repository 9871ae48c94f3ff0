"""Render a diagnosis as one HTML page.

The page is built as an element tree, so text from a dump can never become markup.
"""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from collectives.diagnosis.charts import HeatMap, Pictures, shade
from collectives.diagnosis.findings import Finding
from hixl.base.phrases import count, plain

_MAX_FINDINGS = 100
_MAX_BARS = 512
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1080px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.45em; line-height: 1.3; border-left: 6px solid #2da44e; padding-left: .6em }
h1.bad { border-color: #b4232c }
.sources, .evidence, figcaption small { color: #59636e }
.note { background: #fff8c5; padding: .4em .8em }
.kind { font: 600 .85em ui-monospace, monospace; color: #b4232c; margin-right: .6em }
main { display: flex; flex-wrap: wrap; gap: 1.5em 3em; margin-top: 1.5em }
figure { margin: 0; max-width: 100% }
figcaption { font-weight: 600 }
figcaption small { display: block; font-weight: 400 }
svg { max-width: 100%; height: auto; font-size: 11px; fill: #59636e }
"""
_LEFT, _BELOW, _HEIGHT = 70, 40, 260  # pixels


def render_page(
    verdict: str,
    findings: Sequence[Finding],
    sources: Sequence[str],
    notes: Sequence[str],
    pictures: Pictures,
) -> str:
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", http_equiv="Content-Security-Policy", content=_POLICY)
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", "hixl diagnosis")
    _add(head, "style").text = _STYLE

    _add(body, "h1", verdict, class_="bad" if findings else "good")
    _add(body, "p", "; ".join(sources), class_="sources")
    for note in notes:
        _add(body, "p", f"Partial answer: {note}.", class_="note")
    listed = _add(body, "ol")
    for finding in findings[:_MAX_FINDINGS]:
        item = _add(listed, "li")
        _add(item, "span", finding.kind, class_="kind")
        _add(item, "span", finding.summary)
        evidence = _add(item, "ul", class_="evidence")
        for line in finding.evidence:
            _add(evidence, "li", line)
    if (more := len(findings) - _MAX_FINDINGS) > 0:
        _add(body, "p", f"And {count(more, 'more finding')}, which --json lists.")

    figures = _add(body, "main")
    for heat_map in pictures.heat_maps:
        _draw_heat_map(figures, heat_map)
    if any(pictures.expert_rows.values()):
        hot = {(each.expert, each.rank) for each in findings if each.kind == "hot_expert"}
        _draw_loads(figures, pictures.expert_rows, hot)
    return "<!doctype html>\n" + tostring(page, "unicode", method="html")


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    names = {name.strip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, names)
    element.text = plain(text, 5000)
    return element


def _figure(parent: Element, title: str, scale: str, width: float, axis: str) -> Element:
    figure = _add(parent, "figure")
    _add(_add(figure, "figcaption", title), "small", scale)
    size = {"width": round(_LEFT + width + 20), "height": _HEIGHT + _BELOW}
    svg = _add(figure, "svg", viewBox="0 0 {width} {height}".format(**size), role="img", **size)
    _add(svg, "text", axis, x=_LEFT + width / 2, y=_HEIGHT + 34, text_anchor="middle")
    return svg


def _label_columns(svg: Element, labels: Sequence[str], pitch: float) -> None:
    every = int(np.ceil(10 * max(2, *map(len, labels)) / pitch))
    for index in range(0, len(labels), every):
        x = round(_LEFT + (index + 0.5) * pitch, 1)
        _add(svg, "text", labels[index], x=x, y=_HEIGHT + 16, text_anchor="middle")


def _draw_heat_map(parent: Element, heat_map: HeatMap) -> None:
    rows, columns, most = heat_map.rows, heat_map.columns, heat_map.most
    width = _HEIGHT if rows == columns else 900
    pitch, rise = width / len(columns), _HEIGHT / len(rows)
    scale = f"The darkest colour is {heat_map.text(most)}. Hover over a cell to see its value."
    svg = _figure(parent, heat_map.title, scale, width, heat_map.column_title)
    turned = f"translate(12 {_HEIGHT / 2}) rotate(-90)"
    _add(svg, "text", heat_map.row_title, transform=turned, text_anchor="middle")
    _label_columns(svg, columns, pitch)
    for row in range(0, len(rows), int(np.ceil(14 / rise))):
        _add(
            svg,
            "text",
            rows[row],
            x=_LEFT - 6,
            y=round((row + 0.5) * rise + 4, 1),
            text_anchor="end",
        )
    size = {"width": round(pitch - (pitch > 8), 2), "height": round(rise - (rise > 8), 2)}
    for (row, column), value in np.ndenumerate(heat_map.values):
        corner = {"x": round(_LEFT + column * pitch, 2), "y": round(row * rise, 2)}
        cell = _add(svg, "rect", fill=shade(value, most), **corner, **size)
        where = f"{heat_map.row_title} {rows[row]}, {heat_map.column_title} {columns[column]}"
        _add(cell, "title", f"{where}: {'unknown' if np.isnan(value) else heat_map.text(value)}")


def _draw_loads(
    parent: Element, rows: dict[tuple[int, int], int], hot: set[tuple[int | None, int | None]]
) -> None:
    shown = sorted(sorted(rows, key=rows.__getitem__)[-_MAX_BARS:])
    most, pitch = max(rows.values()), min(40, 900 / len(shown))
    scale = f"The tallest bar is {count(most, 'token')}. The colour alternates between ranks."
    svg = _figure(parent, "Expert load", scale, pitch * len(shown), "expert")
    _label_columns(svg, [str(expert) for expert, _ in shown], pitch)
    for index, (expert, rank) in enumerate(shown):
        height = round(_HEIGHT * rows[expert, rank] / most, 1)
        fill = "#b4232c" if (expert, rank) in hot else ("#6e8fb5", "#a5bcd6")[rank % 2]
        place = {"x": round(_LEFT + index * pitch, 2), "y": round(_HEIGHT - height, 1)}
        bar = _add(svg, "rect", fill=fill, width=round(0.85 * pitch, 2), height=height, **place)
        _add(bar, "title", f"expert {expert}, on rank {rank}: {count(rows[expert, rank], 'token')}")
