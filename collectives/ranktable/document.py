"""Read typed values from a JSON document, and collect all faults with their JSON paths.

Problems have three levels. A *fault* makes the table unusable. A *strict fault* is something that
HCCL refuses but that has only one meaning: it is a fault in strict mode, and otherwise a warning.
A *warning* never makes the table invalid. A bad value is a fault if it is `essential` (the ranks
cannot be placed without it), and otherwise a strict fault.
"""

import json
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from collectives.ranktable.model import MAX_RANKS, Fault

MAX_FAULTS = 1000  # also the limit on warnings

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MISSING: Any = object()
_NO_KEYS = frozenset[str]()


class TooManyFaultsError(Exception):
    """Raised to stop reading after `MAX_FAULTS` faults."""


class Report:
    """The faults and warnings of one table."""

    def __init__(self, strict: bool) -> None:
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []
        self.strict_fault = self.fault if strict else self.warn

    def fault(self, fault: Fault) -> None:
        if len(self.faults) == MAX_FAULTS:
            raise TooManyFaultsError
        self.faults.append(fault)

    def warn(self, warning: Fault) -> None:
        if len(self.warnings) < MAX_FAULTS:
            self.warnings.append(warning)
        elif len(self.warnings) == MAX_FAULTS:
            self.warnings.append(Fault("$", f"only the first {MAX_FAULTS:,} warnings are listed"))


class JsonObject(dict[str, Any]):
    """A dict that records which keys were given twice with different values."""

    __slots__ = ("repeated_keys",)

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated_keys = _NO_KEYS
        if len(self) < len(pairs):
            self.repeated_keys = frozenset(key for key, value in pairs if self[key] != value)


@dataclass(frozen=True, slots=True)
class Node:
    """A JSON value, which may be missing, and its path.

    The methods that read the value report any problem. They return None if the value is unusable.
    """

    value: Any
    path: str
    report: Report

    def __getitem__(self, key: str) -> "Node":
        child = Node(self.value.get(key, _MISSING), f"{self.path}.{key}", self.report)
        if key in self.value.repeated_keys:
            self.value.repeated_keys -= {key}
            child.warn(f"is given twice; the last value is used, which is {child}")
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

    def strict_fault(self, message: str) -> None:
        self.report.strict_fault(Fault(self.path, message))

    def warn(self, message: str) -> None:
        self.report.warn(Fault(self.path, message))

    def must_be(self, expected: str) -> str:
        """Build the message for a value that is missing or is not what was expected."""
        return f"must be {expected}, not {self}" if self.present else "is missing"

    def objects(self, max_length: int | None = None, essential: bool = True) -> Iterator["Node"]:
        """Yield the entries of a list of objects. An essential list must not be empty."""
        if not isinstance(self.value, list) or (essential and not self.value):
            message = "is empty" if self.value == [] else self.must_be("a list")
            (self.fault if essential else self.strict_fault)(message)
            return
        if len(self.value) > MAX_RANKS:
            self.fault(f"has {len(self.value)} entries; at most {MAX_RANKS} are allowed")
            return
        if max_length is not None and len(self.value) > max_length:
            self.strict_fault(f"has {len(self.value)} entries; at most {max_length} are allowed")
        for index, value in enumerate(self.value):
            entry = Node(value, f"{self.path}[{index}]", self.report)
            if isinstance(value, dict):
                yield entry
            else:
                (entry.fault if essential else entry.strict_fault)(entry.must_be("an object"))

    def text(
        self, max_length: int = 1024, essential: bool = True, may_be_empty: bool = False
    ) -> str | None:
        report = self.fault if essential else self.strict_fault
        if type(self.value) in (int, float):
            self.strict_fault(f'must be the string "{self.value}", not a number')
        elif not isinstance(self.value, str):
            return report(self.must_be("a string"))
        text = str(self.value)
        if not (text or may_be_empty):
            return report("is empty")
        if _CONTROL_CHARACTERS.search(text):
            return report(f"has a control character: {self}")
        if len(text) > max_length:
            (report if len(text) > 1024 else self.strict_fault)(
                f"is longer than {max_length} characters"
            )
        return text

    def number(
        self, low: int, high: int, quoted: bool = True, essential: bool = True
    ) -> int | None:
        """Read a whole number. HCCL wants it as a string (`quoted`), except in version 2.0."""
        report, value = self.fault if essential else self.strict_fault, self.value
        if (
            (isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,20}\s*", value))
            or type(value) is int
            or (type(value) is float and value.is_integer())
        ):
            number = int(value)
        else:
            return report(self.must_be("a whole number"))
        if not low <= number <= high:
            return report(f"must be from {low} to {high}, not {self}")
        if type(value) is not (str if quoted else int) or str(value) != str(value).strip():
            proper = f'the string "{number}"' if quoted else f"the integer {number}"
            self.strict_fault(f"must be {proper}, not {self}")
        return number

    def check_count(self, actual: int, where: str, quoted: bool = True) -> None:
        """Compare this count with the actual one.

        A wrong count is a fault, because entries may have been lost. A missing count is only a
        strict fault.
        """
        stated = self.number(0, 1 << 32, quoted, essential=self.present)
        if stated is not None and stated != actual:
            self.fault(f"is {stated}, but there {'is' if actual == 1 else 'are'} {actual} {where}")

    def length(self) -> int:
        return len(self.value) if isinstance(self.value, list) else 0


class DuplicateChecker:
    """Reports a value that an earlier node with the same `within` already had."""

    def __init__(self, essential: bool = True) -> None:
        self._first: dict[Hashable, str] = {}
        self._essential = essential

    def add(self, node: Node, value: Hashable, within: Hashable = None) -> None:
        if value is not None:
            first = self._first.setdefault((within, value), node.path)
            if first != node.path:
                (node.fault if self._essential else node.strict_fault)(f"{node} repeats {first}")
