"""Lay out a wait-for graph: the blamed ranks at the top, and each victim below what it waits for.

A box stands for all the ranks that are blocked in one operation. A row with too many boxes joins
similar ones, so the picture has about the same size for any job.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from collectives.diagnosis.report.figures import RED, Figure, escape
from collectives.diagnosis.wait_graph import WaitForGraph
from hixl.base.phrases import count, name_ranks, plain

_MAX_COLUMNS, _MAX_ROWS = 5, 10
_WIDTH, _HEIGHT, _PITCH_X, _PITCH_Y, _MARGIN = 200, 68, 222, 116, 36  # pixels
_CHARACTERS, _LINES = 28, 3  # of the text below a box's ranks
_GROUP_CHARACTERS = 24  # fewer, since the names of groups are often in capitals
_GREY = "#59636e"


@dataclass
class _Box:
    ranks: set[int]
    state: str
    kind: str  # equal for boxes that may be joined
    awaited: set[int] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    x: float = 0
    y: float = 0


def graph_figure(graph: WaitForGraph) -> Figure:
    rows = list(_rows(graph))
    width = _PITCH_X * max(map(len, rows))
    boxes, arrows, arcs = [], [], []
    for depth, row in enumerate(rows):
        above = rows[depth - 1] if depth else []
        row.sort(key=lambda box: next((x.x for x in above if x.ranks & box.awaited), 0))
        for column, box in enumerate(row):
            box.x = width / 2 + (column - (len(row) - 1) / 2) * _PITCH_X
            box.y = _MARGIN + _HEIGHT / 2 + depth * _PITCH_Y
            boxes.append(_draw_box(box, is_blamed=not box.ranks.isdisjoint(graph.roots)))
            arrows += [_draw_arrow(box, each) for each in above if each.ranks & box.awaited]
    for box in rows[0]:
        for each in rows[0]:
            if each is not box and each.ranks & box.awaited:
                arc, head = _draw_arc(box, each)
                arcs.append(arc)
                arrows.append(head)
    height = 2 * _MARGIN + _HEIGHT + (len(rows) - 1) * _PITCH_Y
    hidden = {"visible": False, "fixedrange": True}
    layout = {
        "width": width,
        "height": height,
        "margin": dict.fromkeys("lrtb", 0),
        "xaxis": hidden | {"range": [0, width]},
        "yaxis": hidden | {"range": [height, 0]},
        "annotations": arrows + boxes,
        "shapes": arcs,
    }
    return {"data": [], "layout": layout}


def _rows(graph: WaitForGraph) -> Iterator[list[_Box]]:
    """Yield the roots and the cycle, then the ranks that wait for those, and so on."""
    blocked = []
    for each in graph.operations:
        kind = "in " + re.sub(r" number \d+.*| (from|to) rank \d+.*", "", each.operation)
        blocked.append(
            _Box({*each.waiters}, f"in {each.operation}", kind, {*each.awaited}, {each.group})
        )
    row = _top_row(graph, blocked)
    seen = set[int]()
    for depth in range(1, _MAX_ROWS + 1):
        yield _fit(row)
        latest = {rank for box in row for rank in box.ranks}
        seen |= latest
        row = []
        for box in blocked:
            if (box.awaited & latest or depth == _MAX_ROWS - 1) and (ranks := box.ranks - seen):
                row.append(replace(box, ranks=ranks))
                seen |= ranks
        if not row:
            return
        if depth == _MAX_ROWS - 1:
            row = [_join(row, "wait through further operations")]


def _top_row(graph: WaitForGraph, blocked: list[_Box]) -> list[_Box]:
    states = {rank: box.state for box in reversed(blocked) for rank in box.ranks} | graph.roots
    row = [
        _Box({rank}, states.get(rank, ""), "", {graph.cycle[(at + 1) % len(graph.cycle)]})
        for at, rank in enumerate(graph.cycle)
    ]
    if len(row) > _MAX_COLUMNS:
        row[_MAX_COLUMNS - 1 :] = [_join(row[_MAX_COLUMNS - 1 :], "wait in the same cycle")]
    others = sorted(graph.roots.keys() - set(graph.cycle))
    return row + [_Box({rank}, states[rank], states[rank]) for rank in others]


def _fit(row: list[_Box]) -> list[_Box]:
    """Join boxes of the same kind, and then the last ones, until the row fits."""
    if len(row) <= _MAX_COLUMNS:
        return row
    by_kind: dict[object, list[_Box]] = defaultdict(list)
    for box in row:
        by_kind[box.kind or id(box)].append(box)
    row = [
        _join(boxes, f"{kind}, in {count(len(boxes), 'operation')}" if boxes[0].awaited else "")
        for kind, boxes in by_kind.items()
    ]
    if len(row) > _MAX_COLUMNS:
        row[_MAX_COLUMNS - 1 :] = [_join(row[_MAX_COLUMNS - 1 :], "in other states")]
    return row


def _join(boxes: list[_Box], state: str) -> _Box:
    ranks = {rank for box in boxes for rank in box.ranks}
    awaited = {rank for box in boxes for rank in box.awaited}
    groups = {group for box in boxes for group in box.groups}
    return _Box(ranks, state if state and len(boxes) > 1 else boxes[0].state, "", awaited, groups)


def _draw_box(box: _Box, is_blamed: bool) -> dict[str, Any]:
    who = name_ranks(box.ranks)
    short = who if len(who) <= 25 else f"{count(len(box.ranks), 'rank')}, from {min(box.ranks)} up"
    group = min(box.groups) if len(box.groups) == 1 else ""
    num_lines = _LINES - bool(group)
    lines = textwrap.wrap(box.state[:300], _CHARACTERS, max_lines=num_lines, placeholder="...")
    lines += [plain(f"group {group}", _GROUP_CHARACTERS)] if group else []
    where = f" of group {plain(group)!r}" if group else ""
    whole = textwrap.wrap(f"{plain(who, 400)}: {plain(box.state, 400)}{where}", 70)
    return {
        "x": box.x,
        "y": box.y,
        "width": _WIDTH,
        "height": _HEIGHT,
        "showarrow": False,
        "text": "<br>".join([f"<b>{short}</b>", *map(escape, lines)]),
        "hovertext": "<br>".join(map(escape, whole)),
        "font": {"size": 11.5, "color": "#fff" if is_blamed else "#1f2328"},
        "bgcolor": RED if is_blamed else "#eef2f6",
        "bordercolor": RED if is_blamed else "#b4c3d3",
        "name": who.partition(" ")[2],  # a click shows these ranks in the timeline
    }


def _draw_arrow(waiter: _Box, awaited: _Box) -> dict[str, Any]:
    x = awaited.x + max(-0.4 * _WIDTH, min(0.4 * _WIDTH, (waiter.x - awaited.x) / 6))
    return _arrow((waiter.x, waiter.y - _HEIGHT / 2 - 2), (x, awaited.y + _HEIGHT / 2 + 3), _GREY)


def _draw_arc(waiter: _Box, awaited: _Box) -> tuple[dict[str, Any], dict[str, Any]]:
    """Draw an edge of the cycle: straight to the next box, or over the row back to the first."""
    top, side = waiter.y - _HEIGHT / 2 - 2, _WIDTH / 2 + 2
    if awaited.x > waiter.x:
        corners = [(waiter.x + side, waiter.y)] * 2 + [(awaited.x - side, waiter.y)]
    else:
        corners = [(waiter.x, top), (waiter.x, top - 22), (awaited.x, top - 22), (awaited.x, top)]
    path = "M" + "L".join(f"{x},{y}" for x, y in corners[:-1])
    line = {"type": "path", "path": path, "line": {"color": RED, "width": 1.5}}
    return line, _arrow(corners[-2], corners[-1], RED)


def _arrow(start: tuple[float, float], end: tuple[float, float], colour: str) -> dict[str, Any]:
    ends = {"ax": start[0], "ay": start[1], "x": end[0], "y": end[1], "axref": "x", "ayref": "y"}
    return ends | {"text": "", "arrowhead": 2, "arrowwidth": 1.5, "arrowcolor": colour}
