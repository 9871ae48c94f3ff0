"""Prints a benchmark's results on rank 0: a table row by row, or JSON at the end."""

import json
from typing import Any


class Printer:
    def __init__(self, rank: int, as_json: bool) -> None:
        self._is_rank_0, self._as_json = rank == 0, as_json

    def line(self, text: str) -> None:
        if self._is_rank_0 and not self._as_json:
            print(text)

    def error_count(self, label: str, num_wrong: int) -> None:
        self.line(f"# {label} : {num_wrong} {'FAILED' if num_wrong else 'OK'}")

    def results(self, **results: Any) -> None:
        if self._is_rank_0 and self._as_json:
            print(json.dumps(results))
