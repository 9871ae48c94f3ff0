"""The native core. The headers in `native/` explain how each part works."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Final, TypeAlias

_Bytes: TypeAlias = Any  # a contiguous object with the buffer protocol; None is empty

HUGE_PAGE: int
CHECK_INTERVAL_S: float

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

def dlpack_type_code(capsule: object, /) -> int: ...
def set_dlpack_type_code(capsule: object, code: int, /) -> None: ...

class Kernel:
    @property
    def source_itemsize(self) -> int: ...
    @property
    def target_itemsize(self) -> int: ...
    def __call__(self, target: _Bytes, sources: list[_Bytes], num_ranks: int, /) -> None: ...

def instruction_sets() -> list[str]: ...
def find_kernel(type: int, op: int, stage: int, instructions: str, /) -> Kernel | None:
    """Takes the enums of `kernels.hpp`. Empty `instructions` pick the fastest set."""

def fence() -> None:
    """No access to memory passes this, in either direction."""

def ticks() -> int: ...
def seconds_per_tick() -> float: ...

class Ring:
    step: int
    is_on: bool
    clock_offset_ns: int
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

class WaitTimes:
    def add(self, peer: int, waited_s: float, transit_s: float, nbytes: float, /) -> None: ...
    def waited_s(self) -> list[float]: ...
    def flush(self) -> None: ...
    def take_counts(self) -> list[int]: ...

class Signal:
    def raise_(self) -> None: ...
    def wait(self, has_work: bool, /) -> None: ...

class LinkState(Enum):
    OPEN = 0
    REFUSED = 1
    HUNG_UP = 2
    BROKEN = 3

class Channel:
    """One with no lock and no progress thread, for tests."""

    state: Final[LinkState]
    @staticmethod
    def ring(shared: Mapping, side: int, ring_bytes: int, /) -> Channel: ...
    def send(self, header: _Bytes, parts: list[_Bytes], /) -> None: ...
    def flush(self) -> int: ...
    def has_room(self, nbytes: int, /) -> bool: ...
    def has_delivered(self) -> bool: ...
    def peek(self) -> tuple[bytes, int, int] | None:
        """The header, the payload's size, and how much of that is unread."""
    def read(self, target: _Bytes, /) -> int: ...
    def view(self) -> bytes | None: ...
    def pop(self) -> None: ...
    def watch(self, reads: bool, /) -> tuple[bool, list[tuple[int, int]]]:
        """Whether there is something to do already, and the descriptors with their events."""
    def close(self) -> None: ...

class Listener:
    port: Final[int]
    def accept(self) -> Channel | None: ...
    def close(self) -> None: ...

class Transport:
    @staticmethod
    def tcp(max_payload_bytes: int, silence_s: float, /) -> Transport: ...
    @staticmethod
    def curve(
        library: str,
        context: int,
        listening: dict[int, bytes],
        dialling: dict[int, bytes],
        window_bytes: int,
        /,
    ) -> Transport: ...
    def listen(self, ip: str, port: int, /) -> Listener: ...
    def dial(self, ip: str, port: int, /) -> Channel: ...

NUM_SIZE_CLASSES: int

class Operation(Enum):
    all_reduce = 0
    reduce = 1
    broadcast = 2
    all_gather = 3
    gather = 4
    scatter = 5
    reduce_scatter = 6
    all_to_all = 7
    send = 8

class Algorithm(Enum):
    bandwidth = 0
    latency = 1

class Table:
    def set(
        self,
        operation: Operation,
        size_class: int,
        algorithm: Algorithm,
        lends_device: bool,
        lends_ordinary: bool,
        past_cache: bool,
        /,
    ) -> None: ...

class Topology:
    def __init__(self, rank: int, labels: Sequence[int], /) -> None: ...

def make_plan(
    topology: Topology, operation: Operation, algorithm: Algorithm, root: int, strict: bool, /
) -> Any:
    """For tests and models. It has the fields of `Plan` in `collectives/plan.hpp`."""

def window_bytes(size: int, /) -> int: ...
def time_planning(
    topology: Topology, operation: Operation, algorithm: Algorithm, count: int, /
) -> float: ...

class Steps:
    """Entering it waits for the turn."""

    operation: Final[str]
    entry: Final[Entry]
    wait_times: Final[WaitTimes]
    begun: int
    done: int
    has_failed: bool
    holder: int
    backlogged: bool
    def __init__(self, like: Entry, members: Sequence[int], /) -> None: ...
    def begin(self, operation: str, name_in_trace: int, is_background: bool, /) -> None: ...
    def succeed(self) -> None: ...
    def is_mine(self) -> bool: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class ElementType:
    def __init__(self, dtype_name: str, digest: int, kernels: tuple[Kernel, ...], /) -> None: ...

def can_read_process(pid: int, address: int, canary: int, /) -> bool: ...

MAX_PENDING: int

_Issue: TypeAlias = Callable[[Any], Any] | None  # takes the `Call`; with None, it runs at once

class Core:
    def __init__(
        self,
        steps: Steps,
        supervisor: object,
        rank: int,
        servers: Sequence[int],
        segment: object,
        slot_bytes: int,
        is_crowded: bool,
        is_strict: bool,
        table: Table,
        map: Callable[[int, int], tuple[int, int]],
        processes: Sequence[tuple[int, ...]],
        peers: Sequence[tuple[str, int, bytes, bytes]],
        transport: Transport | None,
        listener: Listener | None,
    ) -> None: ...
    @staticmethod
    def shared_bytes(size: int, slot_bytes: int, /) -> int: ...
    @staticmethod
    def reserved_bytes(size: int, slot_bytes: int, /) -> int: ...
    def is_inside(self) -> bool: ...
    def is_busy(self) -> bool: ...
    def use_table(self, table: Table, /) -> None:
        """All ranks must do so between the same two collectives."""
    def sweep(self) -> None: ...
    def resume(self) -> None: ...
    def num_received(self, peer: int, /) -> int: ...
    def borrow(self, peer: int, segment: int, /) -> int: ...
    def close(self, linger_s: float, gone: Sequence[int], /) -> list[int]: ...

# These check their arguments, and return the result or what `issue` does.
def barrier(core: Core, issue: _Issue, /) -> Any: ...
def all_reduce(core: Core, array: Any, op: Any, out: Any, issue: _Issue, /) -> Any: ...
def reduce(core: Core, array: Any, op: Any, root: int, out: Any, issue: _Issue, /) -> Any: ...
def broadcast(core: Core, array: Any, root: int, issue: _Issue, /) -> Any: ...
def all_gather(core: Core, array: Any, out: Any, issue: _Issue, /) -> Any: ...
def gather(core: Core, array: Any, root: int, out: Any, issue: _Issue, /) -> Any: ...
def scatter(core: Core, array: Any, root: int, out: Any, issue: _Issue, /) -> Any: ...
def reduce_scatter(core: Core, array: Any, op: Any, out: Any, issue: _Issue, /) -> Any: ...
def all_to_all(core: Core, array: Any, out: Any, issue: _Issue, /) -> Any: ...
def all_gather_v(
    core: Core, array: Any, counts: Sequence[int] | None, out: Any, issue: _Issue, /
) -> Any: ...
def reduce_scatter_v(
    core: Core, array: Any, counts: Sequence[int], op: Any, out: Any, issue: _Issue, /
) -> Any: ...
def all_to_all_v(
    core: Core, array: Any, counts: Sequence[int], out: Any, issue: _Issue, /
) -> Any: ...
def broadcast_value(
    core: Core, value: Any, pack: Callable[[Any], bytes], root: int, issue: _Issue, /
) -> Any: ...
def gather_values(core: Core, packed: bytes, root: int, issue: _Issue, /) -> Any: ...
def all_gather_values(core: Core, packed: bytes, issue: _Issue, /) -> Any: ...
def send(core: Core, array: Any, peer: int, tag: int, issue: _Issue, /) -> Any: ...
def recv(core: Core, array: Any, peer: int, tag: int, issue: _Issue, /) -> Any: ...
def recv_any(core: Core, array: Any, tag: int, issue: _Issue, /) -> Any: ...
def batch(core: Core, entries: Any, send_type: type, recv_type: type, issue: _Issue, /) -> Any: ...
def exchange(
    core: Core, outgoing: Sequence[tuple[int, _Bytes]], senders: Sequence[int], /
) -> dict[int, memoryview]:
    """What it returns is valid until the next call."""

class _Task:
    def wait(self, seconds: float, eager: bool, /) -> bool: ...
    def cancel(self) -> bool: ...
    def has_ended(self) -> bool: ...
    def has_succeeded(self) -> bool: ...
    def signal_success(self) -> None: ...
    def result(self) -> Any: ...

class Call(_Task):
    core: Final[Core]
    def run(self) -> Any:
        """Runs a copy of it, so this can be repeated."""
    def start(self, work: object, /) -> bool: ...

class CollectiveCall(Call):
    name: Final[str]
    source: Any
    target: Final[Any]
    op: Final[Any]
    root: Final[int]
    count: Final[int]
    counts: Final[list[int]]
    result_bytes: Final[int]
    has_begun: Final[bool]
    is_mismatch: Final[bool]
    def run_in_step(self) -> Any: ...
    def raise_error(self) -> None:
        """The core's own, if there was one."""
    def waiting(self) -> tuple[int, float]:
        """For which rank, or -1, and for how many seconds nothing has moved."""

class Failure(Enum):
    CANCELLED = 0
    MISMATCH = 1
    GIVEN_UP = 2
    BROKEN = 3
    TOO_MANY = 4

class MessagesCall(Call):
    """An index is that of one send or receive in it."""

    def __len__(self) -> int: ...
    def describe(self, index: int, /) -> tuple[bool, int, int]:
        """Whether it is a send, its peer or -1 for any, and its tag."""
    def array(self, index: int, /) -> Any: ...
    def replace_array(self, index: int, array: Any, /) -> None: ...
    def delay(self, index: int, seconds: float, /) -> None: ...
    def entry(self, index: int, /) -> Entry: ...
    def failure(self) -> tuple[Failure, int, str]:
        """With the index of what failed, and the reason if there is one."""
    def waiting(self) -> list[tuple[int, float]]:
        """The index of each that is pending, and for how many seconds it has not moved."""

class RowKernels: ...

def row_kernels(type: int, instructions: str, /) -> RowKernels: ...

class ExpertMap:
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
        seating: ExpertMap,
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
        core: Core,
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
    def __init__(
        self,
        address: int,
        nbytes: int,
        writable: bool,
        gate: Gate,
        holder: object,
        pid: int = 0,
        liveness_fd: int = -1,
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def writable(self) -> bool: ...
    @property
    def gate(self) -> Gate: ...
    def trace_as(self, read: Entry, write: Entry, /) -> None: ...

class Blocks:
    def __init__(
        self, local: _Bytes, remote: _Bytes, lengths: _Bytes, local_bytes: int, remote_bytes: int, /
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def num_batches(self) -> int: ...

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

MAX_WAITING: int
MAX_WAITING_BYTES: int

class AnswerCode(Enum):
    ACCEPTED = 0
    STALE = 1
    READ_ONLY = 2
    OUTSIDE = 3
    SIZE_MISMATCH = 4
    MALFORMED = 5

class ExchangeFailure(Enum):
    CANCELLED = 0
    REFUSED = 1
    LOCAL_CLOSED = 2
    REMOTE_CLOSED = 3
    LINK_ENDED = 4

class Exchange(_Task):
    id: Final[int]
    failure: Final[ExchangeFailure]
    code: Final[AnswerCode]
    def start(self, work: object, registry: dict[Any, None], signal: Signal, /) -> bool:
        """Puts `work` into `registry`. Returns False if too much is waiting already."""

class EngineLink:
    state: Final[LinkState]
    def control(self, message: bytes, /) -> Exchange: ...
    def transfer(
        self, writes: bool, blocks: Blocks, local: Window, gate: Gate, token: int, entry: Entry, /
    ) -> Exchange: ...
    def num_waiting(self) -> int: ...
    def is_writing(self, exchange_id: int, /) -> bool: ...
    def close(self) -> None: ...

class EngineClient:
    def __init__(self, signal: Signal, /) -> None: ...
    def dial(self, transport: Transport, ip: str, port: int, /) -> EngineLink: ...
    def close(self) -> None: ...

class EngineServer:
    def __init__(self, transport: Transport, listener: Listener, signal: Signal, /) -> None: ...
    def add(self, token: int, window: Window, writable: bool, /) -> None: ...
    def remove(self, token: int, /) -> None: ...
    def last_served(self, token: int, /) -> float: ...
    def take_controls(self) -> list[tuple[int, int, bytes]]:
        """The connection, the serial and the message of each."""
    def answer(self, connection: int, serial: int, message: bytes, /) -> None: ...
    def close(self, linger_s: float, /) -> None: ...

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
