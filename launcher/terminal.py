"""Renders a diagnosis for a terminal."""

from collections.abc import Iterator

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from collectives.diagnosis import Diagnosis
from collectives.diagnosis.charts import HeatMap
from collectives.diagnosis.verdict import has_slowed_down, pictures_of
from hixl.base.phrases import count, plain

_MAX_FINDINGS, _MAX_CHANGES = 10, 20
_GLYPHS = "·░▒▓█"


def render(found: Diagnosis, width: int) -> RenderableType:
    return Group(*_lines(found, width))


def _lines(found: Diagnosis, width: int) -> Iterator[RenderableType]:
    is_bad = found.findings or has_slowed_down(found)
    yield Text(found.verdict, "bold red" if is_bad else "bold green")
    for note in found.notes:
        yield Text(f"Partial answer: {plain(note, 2000)}.", "yellow")
    for number, finding in enumerate(found.findings[:_MAX_FINDINGS], 1):
        summary = "" if found.verdict.startswith(finding.summary) else f": {finding.summary}"
        yield Text.assemble(f"\n{number}. ", (finding.kind, "bold"), summary)
        for line in finding.evidence:
            yield Text(f"   - {line}")
        yield Text.assemble(("   Next step: ", "bold"), finding.next_step or "")
    if (more := len(found.findings) - _MAX_FINDINGS) > 0:
        yield Text(f"\nAnd {count(more, 'more finding')}, which --json lists.")
    if found.changes:
        yield Text("\nChanges since the baseline", "bold")
        yield from (Text(f"   - {each.summary}") for each in found.changes[:_MAX_CHANGES])
        if (more := len(found.changes) - _MAX_CHANGES) > 0:
            yield Text(f"   - And {count(more, 'more change')}, which --json lists.")
    if found.findings and found.slowdown is not None:
        yield Text(
            f"\nSlowdown: {found.slowdown:.2f}, against the same work spread evenly over the ranks "
            "and steps."
        )
    for heat_map in pictures_of(found).heat_maps:
        if heat_map.is_of_pairs and heat_map.most:
            yield from _heat_map(heat_map, width)
    yield Text(f"\nFrom {'; '.join(found.sources)}", "dim")


def _heat_map(heat_map: HeatMap, width: int) -> Iterator[Text]:
    """Shows each value by a glyph as well as a colour, since a log file has no colours."""
    margin, most = max(map(len, heat_map.rows)), heat_map.most
    cell = int(np.clip((width - margin - 1) // len(heat_map.columns), 1, 3))
    axes = f"rows: {heat_map.row_title}; columns: {heat_map.column_title}"
    yield Text(f"\n{plain(heat_map.title)} ({axes}; {_GLYPHS[-1]} is {heat_map.text(most)})")
    firsts = [label.partition("-")[0] for label in heat_map.columns]
    every = -(-(len(firsts[-1]) + 1) // cell)
    yield Text(" " * (margin + 1) + "".join(x.ljust(every * cell) for x in firsts[::every]), "dim")
    for row, label in enumerate(heat_map.rows):
        line = Text(f"{label:>{margin}} ", no_wrap=True)
        for value, is_blamed in zip(heat_map.values[row], heat_map.is_blamed[row], strict=True):
            glyph = "?" if np.isnan(value) else _GLYPHS[round(value / most * (len(_GLYPHS) - 1))]
            line.append((glyph * min(cell, 2)).ljust(cell), "red" if is_blamed else "dim")
        yield line
