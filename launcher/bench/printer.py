"""What the ranks of a benchmark print: a table as they go, or JSON at the end. Only rank 0 does."""

import json
from typing import Any


class Printer:
    def __init__(self, rank: int, as_json: bool) -> None:
        self._speaks, self._as_json = rank == 0, as_json

    def line(self, text: str) -> None:
        if self._speaks and not self._as_json:
            print(text)

    def verdict(self, label: str, num_wrong: int) -> None:
        self.line(f"# {label} : {num_wrong} {'FAILED' if num_wrong else 'OK'}")

    def results(self, **results: Any) -> None:
        if self._speaks and self._as_json:
            print(json.dumps(results))
