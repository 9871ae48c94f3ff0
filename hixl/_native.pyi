"""The native core. The headers in `native/` explain how each part works."""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias, overload

_Bytes: TypeAlias = Any  # a contiguous object with the buffer protocol; None is empty

HUGE_PAGE: int
NAP_S: float

class Mapping:
    def __init__(self, fd: int, nbytes: int, writable: bool) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def discard(self, offset: int, nbytes: int, /) -> None: ...
    def populate(self, offset: int, nbytes: int, /) -> None: ...
    def collapse(self, offset: int, nbytes: int, /) -> None: ...
    def lend_as(self, segment: int, /) -> None: ...

def locate(address: int, nbytes: int, /) -> tuple[int, int]:
    """The id of the device segment that holds the range, or 0, and the offset in it."""

def overlap(first: _Bytes, second: _Bytes) -> int | None:
    """How many bytes after `second` does `first` begin? None if they share no memory."""

def dlpack_type_code(capsule: object, /) -> int: ...
def set_dlpack_type_code(capsule: object, code: int, /) -> None: ...

class Kernel:
    @property
    def source_itemsize(self) -> int: ...
    @property
    def target_itemsize(self) -> int: ...
    def __call__(self, target: _Bytes, sources: list[_Bytes], num_ranks: int, /) -> None: ...

def copy(target: _Bytes, source: _Bytes, /) -> None: ...
def instruction_sets() -> list[str]: ...
def find_kernel(type: int, op: int, stage: int, instructions: str, /) -> Kernel | None:
    """Takes the enums of `kernels.hpp`. Empty `instructions` pick the fastest set."""

class Place:
    def __init__(self, space: int, offset: int, /) -> None: ...

class Offer:
    def __init__(self, place: Place, count: int, itemsize: int, lane: int, /) -> None: ...

class Source:
    def __init__(self, rank: int, lane: int, place: Place, /) -> None: ...

class Step:
    @overload
    def __init__(
        self, target: Place, count: int, sources: Sequence[Source], kernel: Kernel, /
    ) -> None: ...
    @overload
    def __init__(self, target: Place, count: int, source: Source, itemsize: int, /) -> None: ...

class Round:
    def __init__(self, offers: Sequence[Offer], steps: Sequence[Step], pairs: bool, /) -> None: ...

class Program:
    def __init__(
        self,
        executor: Executor,
        rounds: Sequence[Round],
        chunk: int,
        lane_bytes: int,
        num_lanes: int,
        num_ranks: int,
        lends: bool,
        streams: bool,
    ) -> None: ...
    def __call__(
        self, digest: int, start: int, stop: int, scratch: _Bytes, input: _Bytes, output: _Bytes
    ) -> bool: ...

def fence() -> None:
    """No access to memory passes this, in either direction."""

def ticks() -> int: ...
def seconds_per_tick() -> float: ...

class Ring:
    step: int
    is_on: bool
    @staticmethod
    def over(
        counts: _Bytes, totals: _Bytes, operations: _Bytes, waits: _Bytes, waited_s: _Bytes, /
    ) -> Ring:
        """It lasts as long as the process, and so does the memory."""
    def watch_run_queue(self) -> None: ...
    def entry(
        self,
        kind: int,
        name: int,
        group: int = -1,
        path: int = 0,
        peer: int = -1,
        sequence: int = -1,
        nbytes: int = 0,
        amount: int = 0,
        detail: int = 0,
        is_background: bool = False,
    ) -> Entry: ...

class Entry:
    """A change to a field reaches the ring with the next call."""

    sequence: int
    nbytes: int
    amount: int
    detail: int
    path: int
    def begin(self) -> None: ...
    def still_waiting(self, peer: int, /) -> None: ...
    def add_wait(self, peer: int, waited_s: float, transit_s: float, nbytes: float, /) -> None: ...
    def end(self, status: int, /) -> None: ...

class Tally:
    def add(self, peer: int, waited_s: float, transit_s: float, nbytes: float, /) -> None: ...
    def waited_s(self) -> list[float]: ...
    def stall(self, peer: int, seconds: float, /) -> None: ...
    def flush(self) -> None: ...

class Steps:
    """Entering it waits for the turn."""

    begun: Final[int]
    operation: Final[str]
    entry: Final[Entry]
    tally: Final[Tally]
    done: int
    holder: int
    backlogged: bool
    def __init__(self, like: Entry, members: Sequence[int], /) -> None: ...
    def begin(
        self, operation: str, name_in_trace: int, nbytes: int, is_background: bool, /
    ) -> None: ...
    def end(self, status: int, /) -> None: ...
    def is_mine(self) -> bool: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Repeater:
    def __init__(
        self,
        group: object,
        steps: Steps,
        array_type: type,
        buffer_type: type,
        as_array: Callable[[object], object],
        /,
    ) -> None: ...
    def remember(
        self,
        operation: str,
        option: str | int,
        input: _Bytes,
        output: _Bytes,
        call: object,
        plan: Callable[..., bool],
        shortcut: tuple[Program, int, int] | None,
    ) -> None: ...
    def repeat(self, operation: str, option: object, input: object, output: object) -> bool: ...
    def forget(self) -> None: ...

class Executor:
    def __init__(
        self,
        shared: Mapping,
        rank: int,
        server: Sequence[int],
        slot_bytes: int,
        crowded: bool,
        steps: Steps,
        on_idle: Callable[[int, float], None],
        borrow: Callable[[int, int], int],
        /,
    ) -> None: ...
    @staticmethod
    def shared_bytes(size: int, slot_bytes: int, /) -> int: ...
    @property
    def pair_bytes(self) -> int: ...
    def forget_borrowed(self) -> None: ...

class RowKernels: ...

def row_kernels(type: int, instructions: str, /) -> RowKernels: ...

class Seating:
    def __init__(
        self,
        rank: int,
        rank_of_seat: Sequence[int],
        server: Sequence[int],
        index: Sequence[int],
        proxy: Sequence[int],
        /,
    ) -> None: ...

class Routes:
    """The table is int32, and what the methods give is int64."""

    def __init__(
        self,
        seating: Seating,
        table: _Bytes,
        starts: Sequence[int],
        num_tokens: Sequence[int],
        num_slots: int,
        alignment: int,
        /,
    ) -> None: ...
    @property
    def num_rows(self) -> int: ...
    def counts(self) -> bytes: ...
    def first_rows(self) -> bytes: ...
    def tokens_from(self) -> bytes: ...
    def rows_from(self) -> bytes: ...
    def origins(self) -> bytes: ...

class _Phase:
    def pack(self, start: int, stop: int, peer: int, parcel: _Bytes, /) -> int: ...
    def run(
        self,
        executor: Executor,
        start: int,
        stop: int,
        lane_bytes: int,
        streams_lanes: bool,
        parcels: dict[int, _Bytes],
        /,
    ) -> None: ...

class Dispatch(_Phase):
    def __init__(
        self,
        routes: Routes,
        kernels: RowKernels,
        hidden: int,
        code: str,
        group: int,
        tokens: _Bytes,
        rows: _Bytes,
        scales: _Bytes,
        streams: bool,
        /,
    ) -> None: ...

class Combine(_Phase):
    def __init__(
        self,
        routes: Routes,
        kernels: RowKernels,
        hidden: int,
        rows: _Bytes,
        weights: _Bytes,
        output: _Bytes,
        lent: Sequence[int],
        /,
    ) -> None:
        """The caller vouches for the addresses in `lent`; 0 is none."""

class Mailbox:
    def __init__(
        self, shared: Mapping, offset: int, rank: int, size: int, ring_bytes: int, crowded: bool, /
    ) -> None: ...
    @staticmethod
    def control_bytes(size: int, /) -> int: ...
    def ring_offset(self, sender: int, receiver: int, /) -> int: ...
    def put(self, peer: int, header: _Bytes, payload: _Bytes, /) -> bool: ...
    def drain(self, deliver: Callable[[int, memoryview, memoryview], None], /) -> None: ...
    def bell(self) -> int: ...
    def ring(self, rank: int, /) -> None: ...
    def wait(self, seen: int, eagerly: bool, /) -> bool: ...

BATCH_BYTES: int
DONE: int
RUNNING: int
STOPPED: int

class Gate:
    def __init__(self, cell: _Bytes, /) -> None: ...
    def open(self) -> None: ...
    def shut(self) -> None: ...
    def is_open(self) -> bool: ...
    def is_idle(self) -> bool: ...

class Window:
    """`pack` and `unpack` return the number of bytes that they copied, or -1 at a shut gate."""

    def __init__(
        self,
        address: int,
        nbytes: int,
        writable: bool,
        gate: Gate,
        holder: object,
        pid: int = 0,
        lifeline: int = -1,
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def writable(self) -> bool: ...
    @property
    def gate(self) -> Gate: ...
    def trace_as(self, read: Entry, write: Entry, /) -> None: ...
    def pack(self, spans: bytes, packed: _Bytes, /) -> int: ...
    def unpack(self, spans: bytes, packed: _Bytes, /) -> int: ...

class Blocks:
    def __init__(
        self, local: _Bytes, remote: _Bytes, lengths: _Bytes, local_bytes: int, remote_bytes: int, /
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def num_batches(self) -> int: ...
    def spans(self, batch: int, /) -> tuple[bytes, bytes, int]:
        """The local spans, the remote spans, and their length."""

class Copy:
    def __init__(self, blocks: Blocks, local: Window, remote: Window, writes: bool, /) -> None: ...
    def run(self, seconds: float, /) -> int: ...
    def stop(self) -> int: ...

def copy_one(
    local: object,
    local_offset: object,
    remote: object,
    remote_offset: object,
    nbytes: object,
    writes: bool,
    /,
) -> bool: ...
def copy_addresses(targets: _Bytes, sources: _Bytes, lengths: _Bytes, /) -> None:
    """Takes int64 arrays. The caller vouches for the addresses."""

def extents(arrays: list[Any], /) -> bytes:
    """The address and the length of each, as pairs of int64."""

class Launches:
    @staticmethod
    def of_kernel(entry: int, num_blocks: int, words: bytes, holder: object, /) -> Launches: ...
    @staticmethod
    def of_copy(target: _Bytes, source: _Bytes, /) -> Launches: ...
    @staticmethod
    def join(parts: tuple[Launches, ...], /) -> Launches: ...
    def __call__(self) -> None: ...

class Fold:
    def __init__(self, itemsize: int, entry: int | Callable[[int, int, int], None], /) -> None: ...
    def kernel(self) -> Kernel: ...

class Counter:
    value: int
    def __init__(self, cell: _Bytes, /) -> None: ...
    def wait_for(self, wanted: int, /) -> bool: ...
