"""Ties a model to the code: each step quotes a line, and takes its memory order from there."""

import re

from tests.native.checker import SEQ_CST, Order
from tests.support import ROOT

QUOTED = set()  # the file and offset of each explicit memory order that some step has taken


class Steps:
    """Each step is an attribute: its order, or None in a mutant that has dropped it."""

    def __init__(self, *functions, **changed):
        for steps in functions:
            vars(self).update(steps)
        assert changed.keys() <= vars(self).keys()
        vars(self).update(changed)


def quote(path, heading, **lines):
    """The orders of `lines`, which the function that begins with `heading` has in this sequence."""
    text = (ROOT / path).read_text()
    if heading not in text:
        raise LookupError(f"{path} no longer has `{heading}`: bring its model up to date")
    at = text.index(heading)
    is_python = path.endswith(".py")
    end = (
        (text + "\n\n    def ").index("\n\n    def ", at) if is_python else _closing(text, at, "{}")
    )
    orders = {}
    for step, line in lines.items():
        if (at := text.find(line, at, end)) < 0:
            raise LookupError(
                f"in {path}, `{heading}` no longer has `{line}` there: bring its model up to date"
            )
        stop = _closing(text, at + len(line) - 1, "()") if line.endswith("(") else at + len(line)
        named = re.compile(r"memory_order_(\w+)").search(text, at, stop)
        orders[step] = Order[named[1].upper()] if named else SEQ_CST
        if named:
            QUOTED.add((path, named.start()))
        at += len(line)
    return orders


def _closing(text, at, brackets):
    depth = 0
    for bracket in re.compile(f"[{brackets}]").finditer(text, at):
        depth += 1 if bracket[0] == brackets[0] else -1
        if depth == 0:
            return bracket.end()
    return len(text)
