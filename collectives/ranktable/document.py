"""A JSON document that remembers paths, and collects faults rather than stopping at the first."""

import codecs
import json
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from collectives.ranktable.model import MAX_RANKS, Fault

MAX_FAULTS = 1000  # and as many warnings

# Each leads with strings, so that nothing inside one is touched.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENTS = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMAS = re.compile(rf"({_STRING})|,(?=\s*+[]}}])")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MISSING: Any = object()
_NO_KEYS = frozenset[str]()


class TooManyFaults(Exception):
    """Ends the reading."""


class Report:
    def __init__(self, strict: bool) -> None:
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []
        self.lapse = self.fault if strict else self.warn  # HCCL refuses; we understand

    def fault(self, fault: Fault) -> None:
        if len(self.faults) == MAX_FAULTS:
            raise TooManyFaults
        self.faults.append(fault)

    def warn(self, warning: Fault) -> None:
        if len(self.warnings) < MAX_FAULTS:
            self.warnings.append(warning)
        elif len(self.warnings) == MAX_FAULTS:
            self.warnings.append(Fault("$", f"only the first {MAX_FAULTS:,} warnings are listed"))


class _Object(dict[str, Any]):
    """Notes the keys that were given twice with different values."""

    __slots__ = ("ambiguous",)

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.ambiguous = _NO_KEYS
        if len(self) < len(pairs):
            self.ambiguous = frozenset(key for key, value in pairs if self[key] != value)


@dataclass(frozen=True, slots=True)
class Node:
    """A value, or the lack of one. A reader that finds a fault reports it and returns None."""

    value: Any
    path: str
    report: Report

    def __getitem__(self, key: str) -> "Node":
        child = Node(self.value.get(key, _MISSING), f"{self.path}.{key}", self.report)
        if key in self.value.ambiguous:
            self.value.ambiguous -= {key}
            child.warn(f"is given twice; the last counts, and is {child}")
        return child

    def __str__(self) -> str:
        if isinstance(self.value, dict | list):
            return "an object" if isinstance(self.value, dict) else "a list"
        text = json.dumps(self.value)
        return text if len(text) <= 80 else text[:77] + "..."

    @property
    def present(self) -> bool:
        return self.value is not _MISSING

    def fault(self, message: str) -> None:
        self.report.fault(Fault(self.path, message))

    def lapse(self, message: str) -> None:
        self.report.lapse(Fault(self.path, message))

    def warn(self, message: str) -> None:
        self.report.warn(Fault(self.path, message))

    def complaint(self, expected: str) -> str:
        return f"must be {expected}, not {self}" if self.present else "is missing"

    def objects(self, most: int | None = None, vital: bool = True) -> Iterator["Node"]:
        """The entries of a list. Unless it is `vital`, a table can be used without it."""
        if not isinstance(self.value, list) or (vital and not self.value):
            message = "is empty" if self.value == [] else self.complaint("a list")
            (self.fault if vital else self.lapse)(message)
            return
        if len(self.value) > MAX_RANKS:
            self.fault(f"has {len(self.value)} entries; at most {MAX_RANKS} are allowed")
            return
        if most is not None and len(self.value) > most:
            self.lapse(f"has {len(self.value)} entries; at most {most} are allowed")
        for index, value in enumerate(self.value):
            entry = Node(value, f"{self.path}[{index}]", self.report)
            if isinstance(value, dict):
                yield entry
            else:
                (entry.fault if vital else entry.lapse)(entry.complaint("an object"))

    def text(
        self, longest: int = 1024, vital: bool = True, may_be_empty: bool = False
    ) -> str | None:
        complain = self.fault if vital else self.lapse
        if type(self.value) in (int, float):
            self.lapse(f'must be the string "{self.value}", not a number')
        elif not isinstance(self.value, str):
            return complain(self.complaint("a string"))
        text = str(self.value)
        if not (text or may_be_empty):
            return complain("is empty")
        if _CONTROL_CHARACTERS.search(text):
            return complain(f"has a control character: {self}")
        if len(text) > longest:
            (complain if len(text) > 1024 else self.lapse)(f"is longer than {longest} characters")
        return text

    def number(self, low: int, high: int, quoted: bool = True, vital: bool = True) -> int | None:
        """Version 2.0 has JSON integers; every other dialect has `quoted` ones."""
        complain, value = self.fault if vital else self.lapse, self.value
        if (
            (isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,20}\s*", value))
            or type(value) is int
            or (type(value) is float and value.is_integer())
        ):
            number = int(value)
        else:
            return complain(self.complaint("a whole number"))
        if not low <= number <= high:
            return complain(f"must be from {low} to {high}, not {self}")
        if type(value) is not (str if quoted else int) or str(value) != str(value).strip():
            proper = f'the string "{number}"' if quoted else f"the integer {number}"
            self.lapse(f"must be {proper}, not {self}")
        return number

    def count(self, actual: int, of: str, quoted: bool = True) -> None:
        """A wrong count may mean that entries were lost, so only a missing one is forgiven."""
        stated = self.number(0, 1 << 32, quoted, vital=self.present)
        if stated is not None and stated != actual:
            self.fault(f"is {stated}, but there {'is' if actual == 1 else 'are'} {actual} {of}")

    def length(self) -> int:
        return len(self.value) if isinstance(self.value, list) else 0


class Distinct:
    """Reports a value that an earlier node already had."""

    def __init__(self, vital: bool = True) -> None:
        self._first: dict[Hashable, str] = {}
        self._vital = vital

    def add(self, node: Node, value: Hashable, within: Hashable = None) -> None:
        if value is not None:
            first = self._first.setdefault((within, value), node.path)
            if first != node.path:
                (node.fault if self._vital else node.lapse)(f"{node} repeats {first}")


def read_json(data: bytes, report: Report) -> Node | None:
    """The document's top-level object."""
    root = Node(None, "$", report)
    encoding = json.detect_encoding(data)
    if encoding != "utf-8":
        bom = data.startswith(codecs.BOM_UTF8)
        root.lapse("starts with a byte-order mark" if bom else f"is in {encoding}, not UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        return root.fault(f"is not valid {encoding} text at byte {error.start}; save it as UTF-8")
    if not text.strip():
        return root.fault("the file is empty")
    try:
        value = _loads_forgivingly(text, root)
    except json.JSONDecodeError as error:
        return root.fault(f"not JSON at line {error.lineno}, column {error.colno}: {error.msg}")
    except (RecursionError, ValueError):
        return root.fault("has nesting or a number far beyond any rank table's")
    root = Node(value, "$", report)
    return root if isinstance(value, dict) else root.fault(root.complaint("an object"))


def _loads_forgivingly(text: str, root: Node) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError:
        pass
    lapses = []
    for pattern, what in ((_COMMENTS, "comments"), (_TRAILING_COMMAS, "trailing commas")):
        # Blanked rather than cut, so that line and column numbers still hold.
        blanked = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
        if blanked != text:
            lapses.append(f"has {what}, which JSON does not allow")
        text = blanked
    value = json.loads(text, object_pairs_hook=_Object)
    for lapse in lapses:
        root.lapse(lapse)
    return value
