"""Describe heat maps and bar charts as plotly.js figures."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from collectives.diagnosis.charts import HeatMap
from collectives.diagnosis.findings import Finding
from hixl.base.phrases import count, plain

Figure: TypeAlias = dict[str, Any]

RED = "#c4232c"  # only for what a finding blames
_BLAMED_SCALE = [[0, "#fff0ee"], [0.5, "#f4796b"], [1, RED]]
_OTHER_SCALE = [[0, "#f3f6f9"], [1, "#7d93ab"]]
_MAX_BARS, _MAX_TICKS = 512, 6


def escape(text: str, most: int = 100) -> str:
    """Keep a name as text in a figure, where plotly.js would read tags such as `<a>`."""
    return html.escape(plain(text, most), quote=False)


def heat_map_figure(heat_map: HeatMap) -> Figure:
    """Draw the blamed cells in red and all others in grey, on the same scale."""
    rows, columns, values = heat_map.rows, heat_map.columns, heat_map.values
    is_red = heat_map.is_blamed
    tips = [
        [
            f"{heat_map.row_title} {row}, {heat_map.column_title} {column}: "
            f"<b>{'unknown' if math.isnan(value) else heat_map.text(value)}</b>"
            for column, value in zip(columns, line, strict=True)
        ]
        for row, line in zip(rows, values.tolist(), strict=True)
    ]
    most = heat_map.most or 1
    ticks = [0, most / 2, most]
    common = {
        "type": "heatmap",
        "text": tips,
        "hoverinfo": "text",
        "hoverongaps": False,
        "zmin": 0,
        "zmax": most,
        "xgap": int(heat_map.is_of_pairs),
        "ygap": 1,
        "colorbar": {"thickness": 10, "outlinewidth": 0, "tickvals": ticks}
        | {"ticktext": [heat_map.text(each) for each in ticks]},
    }
    known = np.ma.masked_invalid(values)
    layers = [(~is_red, _OTHER_SCALE), (is_red, _BLAMED_SCALE)][: 1 + int(is_red.any())]
    data = [
        common
        | {"z": np.ma.masked_where(~mask, known).tolist(), "colorscale": scale}
        | {"showscale": scale is layers[-1][1]}
        for mask, scale in layers
    ]
    is_red_row, is_red_column = is_red.any(axis=1), is_red.any(axis=0)
    firsts = [label.partition("-")[0] for label in columns]
    most_ticks = 2 * _MAX_TICKS if heat_map.is_of_pairs else _MAX_TICKS
    layout = {
        "height": int(np.clip(90 + 14 * len(rows), 300, 560)),
        "xaxis": _axis(heat_map.column_title, firsts, is_red_column, most_ticks),
        "yaxis": _axis(heat_map.row_title, rows, is_red_row, 24) | {"autorange": "reversed"},
    }
    return {"data": data, "layout": layout}


def expert_figure(rows: Mapping[tuple[int, int], int], findings: Sequence[Finding]) -> Figure:
    hot = {(each.expert, each.rank) for each in findings if each.kind == "hot_expert"}
    shown = sorted(sorted(rows, key=rows.__getitem__)[-_MAX_BARS:])
    colours = [RED if each in hot else ("#7d93ab", "#b4c3d3")[each[1] % 2] for each in shown]
    bars = {
        "type": "bar",
        "y": [rows[each] for each in shown],
        "marker": {"color": colours},
        "hoverinfo": "text",
        "hovertext": [f"expert {e}, on rank {r}: {count(rows[e, r], 'token')}" for e, r in shown],
    }
    is_hot = np.array([each in hot for each in shown])
    experts = _axis("expert", [str(expert) for expert, _ in shown], is_hot, 16)
    layout = {"height": 300, "xaxis": experts, "yaxis": {"title": {"text": "tokens"}}}
    return {"data": [bars], "layout": layout}


def _axis(title: str, labels: Sequence[str], is_red: Any, most: int) -> dict[str, Any]:
    """Label up to about `most` positions. The red ones come first, unless all are red."""
    every, marked = -(-len(labels) // most), [] if is_red.all() else np.flatnonzero(is_red).tolist()
    shown: list[int] = []
    for index in (*marked, *range(0, len(labels), every)):
        if all(abs(index - other) >= every for other in shown):
            shown.append(index)
    bold = f'<b><span style="color:{RED}">{{}}</span></b>'
    text = [(bold if index in marked else "{}").format(labels[index]) for index in shown]
    fixed = {"showgrid": False, "zeroline": False, "fixedrange": True, "tickangle": 0}
    return {"title": {"text": title}, "tickvals": shown, "ticktext": text, **fixed}
