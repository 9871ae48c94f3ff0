"""Files as they come: in folders, gzipped, in any Unicode, and perhaps cut short."""

import gzip
import io
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jiter

from collectives.diagnosis.sources.pickles import load_plain_data
from hixl.base.units import GiB, MiB, format_bytes
from hixl.errors import UsageError
from hixl.trace.records import MAX_RANKS

MAX_FILE_BYTES = 2 * GiB  # once it is unzipped
MAX_FILES = 100_000

_RANK = re.compile(r"rank[-_ =]?(\d+)", re.IGNORECASE)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(r'\s*(\{|\[\s*[\[{"\]])')


class Irrelevant(UsageError):
    """A file that a tool writes beside those that are of use."""


def list_files(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    """Each once, with whether it was named itself. Hidden files in folders are left out."""
    seen: set[str] = set()
    for path in paths:
        for found in _walk(path) if path.is_dir() else [path]:
            if (real := os.path.realpath(found)) not in seen:
                seen.add(real)
                if len(seen) > MAX_FILES:
                    raise UsageError(f"{path}: there are more than {MAX_FILES:,} files")
                yield found, found is path


def telling_numbers(paths: Iterable[Path]) -> dict[Path, int]:
    """Of files whose names differ only in numbers, the number that differs most."""
    alike: dict[tuple[str, ...], dict[Path, list[int]]] = defaultdict(dict)
    for path in paths:
        if numbers := re.findall(r"\d+", path.name):
            alike[tuple(re.split(r"\d+", path.name))][path] = list(map(int, numbers))
    found: dict[Path, int] = {}
    for named in alike.values():
        columns = list(zip(*named.values(), strict=True))
        if len(set(best := max(columns, key=lambda each: (len(set(each)), -max(each))))) > 1:
            found.update(zip(named, best, strict=True))
    return found


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file())


def _decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_FILE_BYTES:
        raise UsageError(f"it holds more than {format_bytes(MAX_FILE_BYTES)}")


def find_in(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob(pattern) if path.is_file()]


class File:
    def __init__(
        self,
        path: Path,
        number: int | None = None,
        find_in: Callable[[Path, str], list[Path]] = find_in,
    ) -> None:
        """`number` is the one in its name that tells it from files that are named like it.

        Files that are read together share a `find_in` that remembers, so a folder is listed once.
        """
        self.path, self._number, self.find_in, self.is_cut_short = path, number, find_in, False
        try:
            with path.open("rb") as raw:
                _check_size(os.fstat(raw.fileno()).st_size)
                is_zipped = raw.peek(2)[:2] == b"\x1f\x8b"
                self.data = self._read_all(gzip.GzipFile(fileobj=raw) if is_zipped else raw)
        except (OSError, zlib.error) as error:
            raise UsageError(getattr(error, "strerror", None) or str(error)) from None
        if self.data.isspace() or not _decode(self.data[:8]):  # a byte-order mark is no content
            raise UsageError("it is empty")

    @cached_property
    def text(self) -> str:
        return _decode(self.data)

    @property
    def is_structured(self) -> bool:
        return bool(_PICKLE.match(self.data) or _JSON.match(self.text))

    @cached_property
    def document(self) -> Any:
        """Of JSON or a pickle. One that ends early gives as much as it has."""
        if _PICKLE.match(self.data):
            document, is_whole = load_plain_data(self.data)
            self.is_cut_short |= not is_whole
            return document
        data = self.text.encode()
        try:
            return jiter.from_json(data)
        except ValueError as error:
            if not str(error).startswith("EOF"):
                raise UsageError(f"it is not valid JSON: {error}") from None
        self.is_cut_short = True
        try:  # the last number may have lost digits
            return jiter.from_json(data.rstrip(b"0123456789.eE+-"), partial_mode=True)
        except ValueError as error:
            raise UsageError(f"it is truncated: {error}") from None

    def rank_in_path(self) -> int:
        """The number after "rank" in its name, that which tells it apart, or its folder's."""
        name, *folders = self.path.absolute().parts[:-4:-1]
        numbers = [*_RANK.findall(name), *([] if self._number is None else [self._number])]
        numbers += [number for folder in folders for number in _RANK.findall(folder)]
        numbers += [*re.findall(r"\d+", name)[-1:], *re.findall(r"^\D*(\d+)$", folders[0])]
        for number in numbers:
            if int(number) < MAX_RANKS:
                return int(number)
        raise UsageError("nothing says which rank it is of; put that in its name, as in rank3.json")

    def _read_all(self, source: io.BufferedIOBase) -> bytes:
        data = io.BytesIO()
        try:
            while piece := source.read1(4 * MiB):
                data.write(piece)
                _check_size(data.tell())
        except EOFError:
            self.is_cut_short = True
        return data.getvalue()
