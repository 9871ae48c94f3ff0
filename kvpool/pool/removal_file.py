"""The removal log in the disk tier's folder, for the next pool there.

Each line holds removals whose files have been deleted. A line that is lost or damaged only makes
the next pool apply those removals again.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from hixl.errors import UsageError
from kvpool.pool import removal_log
from kvpool.pool.messages import Counts, LoggedRemoval
from kvpool.pool.removal_log import RemovalLog, ahead


class _Line(msgspec.Struct):
    counts: Counts  # those that have changed since the line before
    removals: list[tuple[str, int, bytes, bytes]]  # origin, number, keys, version


class RemovalFile:
    """Not thread-safe. `counts` says which removals the file has."""

    def __init__(self, folder: Path) -> None:
        self.counts: Counts = {}
        self._path = folder / "removals.jsonl"
        self._nbytes: int | None = None  # unless the file may end in a damaged line

    def read_into(self, log: RemovalLog) -> None:
        try:
            with suppress(FileNotFoundError, ValueError), self._path.open("rb") as file:
                for text in file:
                    line = msgspec.json.decode(text, type=_Line)
                    log.extend([LoggedRemoval(*each) for each in line.removals])
                    log.skip_to(line.counts)
        except OSError as error:
            raise UsageError(f"cannot read {self._path}: {error.strerror}") from None
        self.counts = log.counts

    @property
    def needs_rewrite(self) -> bool:
        return self._nbytes is None or self._nbytes > 3 * removal_log.MAX_BYTES

    def write(self, counts: Counts, removals: list[LoggedRemoval]) -> None:
        """Append the removals after `self.counts`. If `needs_rewrite`, pass the whole log."""
        is_rewrite, nbytes, self._nbytes = self.needs_rewrite, self._nbytes or 0, None
        changed = counts if is_rewrite else {o: counts[o] for o in ahead(counts, self.counts)}
        fields = [(each.origin, each.number, each.keys, each.version) for each in removals]
        text = msgspec.json.encode(_Line(changed, fields)) + b"\n"
        path = self._path.with_suffix(".draft") if is_rewrite else self._path
        with path.open("wb" if is_rewrite else "ab") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if is_rewrite:
            path.replace(self._path)
        self.counts, self._nbytes = counts, len(text) + (0 if is_rewrite else nbytes)
