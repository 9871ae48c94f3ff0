"""Find and read input files, which may be gzipped or truncated, and UTF-8, UTF-16 or UTF-32."""

import gzip
import io
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jiter

from hixl.base.shortage import find_shortage
from hixl.base.units import GiB, MiB, format_bytes
from hixl.errors import UsageError
from hixl.trace.records import MAX_RANKS

MAX_FILE_BYTES = 2 * GiB  # after decompression
MAX_FILES = 100_000
UNKNOWN_KIND = (
    "the file is not a hixl dump, a DeepXTrace log, a wait matrix, a Flight Recorder dump, a "
    "PyTorch profiler trace, Ascend profiler output, an NCCL Inspector log or a log of a timeout"
)

_START_BYTES = MiB
_UNCHECKED_BYTES = 128 * MiB  # of a gzip file, before its whole size is measured

_RANK = re.compile(r"rank[-_ =]?(\d+)", re.IGNORECASE)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(r'\s*(\{|\[\s*[\[{"\]])')


class IrrelevantFileError(UsageError):
    """A file that a profiler writes next to the useful ones. It is skipped without a note."""


def list_files(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield each file once, and whether it is one of `paths`. Skip hidden files in folders."""
    seen: set[str] = set()
    for path in paths:
        for found in _walk(path) if path.is_dir() else [path]:
            if (real := os.path.realpath(found)) not in seen:
                seen.add(real)
                if len(seen) > MAX_FILES:
                    raise UsageError(f"{path}: there are more than {MAX_FILES:,} files")
                yield found, found is path


def distinguishing_numbers(paths: Iterable[Path]) -> dict[Path, int]:
    """Find the number in each file name that is most likely the rank.

    Among names that differ only in numbers, this is the number with the most distinct values.
    """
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
    for parent, folders, names in os.walk(folder, onerror=_raise_shortage):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file())


def _raise_shortage(error: OSError) -> None:
    if find_shortage(error):
        raise UsageError(f"{error.filename}: {error.strerror}") from error


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_FILE_BYTES:
        raise UsageError(f"the file holds more than {format_bytes(MAX_FILE_BYTES)}")


def _check_unzipped_size(source: io.BufferedIOBase) -> None:
    """Unzip the rest without keeping it, and return to the same position."""
    position = source.tell()
    with suppress(EOFError):
        _check_size(source.seek(MAX_FILE_BYTES + 1))
    source.seek(0)
    source.seek(position)


def find_in(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob(pattern) if path.is_file()]


class File:
    """The content of one input file.

    `number` comes from `distinguishing_numbers`. Files that are read together share a cached
    `find_in`, so that each folder is listed only once. For a large file, `check_start` is called
    when `data` holds only its start, and may refuse the file before the rest is read.
    """

    def __init__(
        self,
        path: Path,
        number: int | None = None,
        find_in: Callable[[Path, str], list[Path]] = find_in,
        check_start: Callable[["File"], None] = lambda _: None,
    ) -> None:
        self.path, self._number, self.find_in, self.is_cut_short = path, number, find_in, False
        try:
            with path.open("rb") as raw:
                _check_size(os.fstat(raw.fileno()).st_size)
                is_zipped = raw.peek(2)[:2] == b"\x1f\x8b"
                source = gzip.GzipFile(fileobj=raw) if is_zipped else raw
                self._read_to(_START_BYTES, source, content := io.BytesIO())
                if len(self.data) >= _START_BYTES:
                    check_start(self)
                    self._read_to(_UNCHECKED_BYTES, source, content)
                    if is_zipped and raw.seekable() and len(self.data) >= _UNCHECKED_BYTES:
                        _check_unzipped_size(source)
                    self._read_to(MAX_FILE_BYTES + 1, source, content)
        except (OSError, zlib.error) as error:
            raise UsageError(getattr(error, "strerror", None) or str(error)) from None

    @cached_property
    def text(self) -> str:
        return self.data.decode(json.detect_encoding(self.data), "replace")

    @property
    def start(self) -> str:
        """The start of `text`."""
        return self.data[:_START_BYTES].decode(json.detect_encoding(self.data), "replace")

    def lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self.data), json.detect_encoding(self.data), "replace")

    @property
    def is_pickle(self) -> bool:
        return bool(_PICKLE.match(self.data))

    @property
    def is_structured(self) -> bool:
        return self.is_pickle or bool(_JSON.match(self.start))

    @cached_property
    def document(self) -> Any:
        """The parsed JSON or pickle. For a truncated file, the part before the cut."""
        if self.is_pickle:
            # Imported here, so that `pickle` is loaded only when a file needs it.
            from collectives.diagnosis.sources.pickles import load_plain_data

            document, is_whole = load_plain_data(self.data)
            self.is_cut_short |= not is_whole
            return document
        data = self.text.encode()
        try:
            return jiter.from_json(data)
        except ValueError as error:
            if not str(error).startswith("EOF"):
                raise UsageError(f"the file is not valid JSON: {error}") from None
        self.is_cut_short = True
        try:  # the last number may have lost digits
            return jiter.from_json(data.rstrip(b"0123456789.eE+-"), partial_mode=True)
        except ValueError as error:
            raise UsageError(f"the file is truncated: {error}") from None

    def rank_in_path(self) -> int:
        """Infer the rank from the path.

        The first of these is used: the number after "rank" in the file name, the number that
        distinguishes the file from similar ones, the number after "rank" in a folder name, the
        last number in the file name, and the number at the end of the folder name.
        """
        name, *folders = self.path.absolute().parts[:-4:-1]
        numbers = [*_RANK.findall(name), *([] if self._number is None else [self._number])]
        numbers += [number for folder in folders for number in _RANK.findall(folder)]
        numbers += [*re.findall(r"\d+", name)[-1:], *re.findall(r"^\D*(\d+)$", folders[0])]
        for number in numbers:
            if int(number) < MAX_RANKS:
                return int(number)
        raise UsageError("the file's rank is unknown; put it in the file name, as in rank3.json")

    def _read_to(self, nbytes: int, source: io.BufferedIOBase, content: io.BytesIO) -> None:
        self.data = b""  # so that `content` can grow without a copy
        try:
            while content.tell() < nbytes and (piece := source.read1(MiB)):
                content.write(piece)
                _check_size(content.tell())
        except EOFError:
            self.is_cut_short = True
        self.data = content.getvalue()
