"""The native core, an internal module. The headers in `native/` explain how each part works."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, Final, TypeAlias

_Bytes: TypeAlias = Any  # a contiguous object with the buffer protocol; None is empty

HUGE_PAGE: int  # in bytes
CHECK_INTERVAL_S: float  # the longest that a wait sleeps before it returns to Python

class Mapping:
    """A shared mapping of a file. Unlike `mmap.mmap`, it keeps no descriptor open."""

    def __init__(self, fd: int, nbytes: int, writable: bool) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def discard(self, offset: int, nbytes: int, /) -> None:
        """Free whole pages of the file, for every process. They read as zeros afterwards."""
    def populate(self, offset: int, nbytes: int, /) -> None:
        """Map the pages now, instead of one page fault each."""
    def collapse(self, offset: int, nbytes: int, /) -> None:
        """Ask Linux for huge pages."""
    def lend_as(self, segment: int, /) -> None:
        """Register this as a device segment, so that local peers can read it in place."""

def locate(address: int, nbytes: int, /) -> tuple[int, int]:
    """Return the id of the device segment that holds the range (or 0), and the offset in it."""

def dlpack_type_code(capsule: object, /) -> int: ...
def set_dlpack_type_code(capsule: object, code: int, /) -> None: ...

class Kernel:
    """A reduction. Calling it combines `sources`, first to last, into `target`."""

    @property
    def source_itemsize(self) -> int: ...
    @property
    def target_itemsize(self) -> int: ...
    def __call__(self, target: _Bytes, sources: list[_Bytes], num_ranks: int, /) -> None: ...

def instruction_sets() -> list[str]:
    """List the instruction sets that this processor can run, fastest first."""

def find_kernel(type: int, op: int, stage: int, instructions: str, /) -> Kernel | None:
    """Look up a kernel by the enums of `kernels.hpp`. Empty `instructions` pick the fastest."""

def fence() -> None:
    """A sequentially consistent memory fence."""

def ticks() -> int:
    """Read a cheap clock that all processes of the host share."""

def seconds_per_tick() -> float: ...
def replay(
    bounds: Any,
    meetings: Any,
    own_s: Any,
    end_bounds: Any,
    ends: Any,
    transfer_s: Any,
    /,
) -> float:
    """Run each rank's operations, `bounds[i]` to `bounds[i + 1]`. Return the time taken."""

class Ring:
    """The writing side of a process's trace. See `trace/trace.hpp`."""

    step: int
    is_on: bool
    clock_offset_ns: int
    @staticmethod
    def over(
        counts: _Bytes, totals: _Bytes, operations: _Bytes, waits: _Bytes, waited_s: _Bytes, /
    ) -> Ring:
        """Make a ring in this memory. Both last as long as the process."""
    def watch_run_queue(self, is_crowded: bool, /) -> None:
        """Start to measure how long the calling thread waits for a core."""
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

class Sampler:
    """The thread that records stacks and the use of resources. See `trace/sampler.hpp`."""

    @staticmethod
    def start(
        ring: Ring,
        counts: _Bytes,
        samples: _Bytes,
        frames: _Bytes,
        symbols: _Bytes,
        cpu_stat: bytes,
        /,
    ) -> Sampler:
        """Sample the calling thread for the rest of the process's life."""
    def sample_now(self) -> None: ...
    def on_collection(self, phase: str, details: object, /) -> None:
        """For `gc.callbacks`. In Python code, a callback could swallow a KeyboardInterrupt."""

class Entry:
    """One traced operation. A changed field is written to the ring by `begin` or `end`."""

    sequence: int
    nbytes: int
    amount: int
    detail: int
    path: int
    def begin(self) -> None: ...
    def still_waiting(self, peer: int, /) -> None:
        """Record that the operation is alive, and which peer it waits for."""
    def add_wait(self, peer: int, waited_s: float, transit_s: float, nbytes: float, /) -> None: ...
    def end(self, status: int, /) -> None: ...

class WaitTimes:
    """How long the running step of a group has waited for each member."""

    def add(self, peer: int, waited_s: float, transit_s: float, nbytes: float, /) -> None: ...
    def waited_s(self) -> list[float]: ...
    def flush(self) -> None:
        """Move the waits into the trace."""
    def take_counts(self) -> list[int]:
        """Return the bytes received from each member since the last call, or -1 for no message."""

class Signal:
    """Wakes the one thread that checks background operations."""

    def raise_(self) -> None: ...
    def wait(self, has_work: bool, /) -> None:
        """Sleep until the signal is raised, or for one check interval if there is work."""

class LinkState(Enum):
    OPEN = 0
    REFUSED = 1  # nothing listens at the address
    DISCONNECTED = 2  # disconnected
    BROKEN = 3  # the peer violated the wire format

class Channel:
    """A channel with no lock and no progress thread, for tests. See `transport/channel.hpp`."""

    state: Final[LinkState]
    @staticmethod
    def ring(shared: Mapping, side: int, ring_bytes: int, /) -> Channel: ...
    def send(self, header: _Bytes, parts: list[_Bytes], /) -> None: ...
    def flush(self) -> int: ...
    def has_room(self, nbytes: int, /) -> bool: ...
    def has_delivered(self) -> bool: ...
    def peek(self) -> tuple[bytes, int, int] | None:
        """Return the next message's header, its payload's size, and its unread bytes."""
    def read(self, target: _Bytes, /) -> int: ...
    def view(self) -> bytes | None: ...
    def pop(self) -> None: ...
    def watch(self, reads: bool, /) -> tuple[bool, list[tuple[int, int]]]:
        """Return whether there is work already, and the descriptors to poll with their events."""
    def close(self) -> None: ...

class Listener:
    port: Final[int]
    def accept(self) -> Channel | None: ...
    def close(self) -> None: ...

class Transport:
    """Makes channels to other servers: plain TCP, or encrypted by libzmq's CURVE."""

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
    def connect(self, ip: str, port: int, /) -> Channel:
        """Start to connect. This does not block."""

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
    """How each operation runs, by size class. See `collectives/table.hpp`."""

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
    """Which ranks share memory: those with the same label."""

    def __init__(self, rank: int, labels: Sequence[int], /) -> None: ...

def make_plan(
    topology: Topology, operation: Operation, algorithm: Algorithm, root: int, strict: bool, /
) -> Any:
    """Make a plan for a test or a simulation. See `Plan` in `collectives/plan.hpp`."""

def window_bytes(size: int, /) -> int:
    """Return the most bytes of each piece that cross servers at once, for `size` ranks."""

def time_planning(
    topology: Topology, operation: Operation, algorithm: Algorithm, count: int, /
) -> float:
    """Make a plan `count` times, and return the mean time in seconds."""

class Steps:
    """Counts and traces a rank's collective calls. `with` waits for other threads' calls."""

    operation: Final[str]
    entry: Final[Entry]
    wait_times: Final[WaitTimes]
    begun: int
    done: int
    has_failed: bool
    holder: int
    callback_thread: int
    backlogged: bool
    def __init__(self, like: Entry, members: Sequence[int], /) -> None: ...
    def begin(self, operation: str, name_in_trace: int, is_background: bool, /) -> None: ...
    def succeed(self) -> None: ...
    def is_mine(self) -> bool:
        """Whether the calling thread is the one that is making a blocking call."""
    def is_in_callback(self) -> bool:
        """Whether the calling thread is running a callback of `call_in_order`."""
    # For these two, see `collectives/steps.hpp`.
    def is_out_of_order(self) -> bool: ...
    def place(self) -> int: ...
    def count_queued(self) -> None:
        """Count a non-blocking collective, so that `place` grows."""
    def note_attached_at(self, place: int, /) -> None:
        """Record that this thread runs a function that was attached to a future at `place`."""
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class ElementType:
    """A dtype, with one kernel for each stage of a reduction, or none if it is not reduced."""

    def __init__(self, dtype_name: str, digest: int, kernels: tuple[Kernel, ...], /) -> None: ...

def can_read_process(pid: int, address: int, canary: int, /) -> bool:
    """Whether `process_vm_readv` finds the value `canary` at `address` in that process."""

MAX_PENDING: int  # sends and receives of one communicator

_Counts: TypeAlias = Sequence[int] | None
_Issue: TypeAlias = Callable[[Any], Any] | None  # receives the `Call`; None runs it at once

class Core:
    """The native part of a communicator. See `collectives/call.hpp`."""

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
    def adopt_calls(self) -> None:
        """Give a `Work` to each pending call of the C interface. See `collectives/external.hpp`."""
    # For these five, see `collectives/callbacks.hpp`.
    def has_callbacks(self) -> bool: ...
    def wait_for_callbacks(self) -> bool: ...
    def callback_asleep_s(self) -> float: ...
    def skip_callback(self) -> None: ...
    def stop_callbacks(self) -> None: ...
    def holds_lock(self) -> bool:
        """Whether the calling thread holds the core's lock, as a user's kernel does."""
    def is_busy(self) -> bool: ...
    def use_table(self, table: Table, /) -> None:
        """Replace the table. All ranks must do so between the same two collectives."""
    def sweep(self) -> None:
        """Accept new connections, and read the messages that no receive has asked for."""
    def resume(self) -> None:
        """Let queued collectives begin again, after one has failed in the background."""
    def num_received(self, peer: int, /) -> int: ...
    def borrow(self, peer: int, segment: int, /) -> int:
        """Map a local peer's device segment. Return its address, or 0. `peer` is a local index."""
    def close(self, linger_s: float, gone: Sequence[int], /) -> list[int]:
        """Close the core. Return the number of messages that were delivered to each peer."""

# These check their arguments. They return the operation's result, or else what `issue` returns.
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
    core: Core, array: Any, counts: _Counts, expected: _Counts, out: Any, issue: _Issue, /
) -> Any: ...
def reduce_scatter_v(
    core: Core, array: Any, counts: Sequence[int], op: Any, out: Any, issue: _Issue, /
) -> Any: ...
def all_to_all_v(
    core: Core, array: Any, counts: Sequence[int], expected: _Counts, out: Any, issue: _Issue, /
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
def call_or_sleep_at_exit(function: Callable[[Any], Any], argument: Any, /) -> Any:
    """Call `function`. If Python ends this thread at exit, sleep forever. See `base/gil.hpp`."""

def call_in_order(core: Core, has_ended: bool, callback: Callable[[], None], /) -> None:
    """Call `callback` after the collectives that were called so far, and before later ones.

    With `has_ended`, it runs on this thread if no earlier callback is pending.
    """

CALLS: Final[object]  # a capsule with the C interface, `hixl/include/hixl_calls.h`

def exchange(
    core: Core, outgoing: Sequence[tuple[int, _Bytes]], senders: Sequence[int], /
) -> dict[int, memoryview]:
    """Exchange packets with ranks on other servers. The result is valid until the next call."""

class _Task:
    def wait(self, seconds: float, eager: bool, /) -> bool:
        """Make progress for up to `seconds`, and return whether the task has ended."""
    def cancel(self) -> bool:
        """Cancel the task. Return False if it has already succeeded."""
    def has_ended(self) -> bool: ...
    def has_succeeded(self) -> bool: ...
    def signal_success(self) -> None:
        """Raise the signal on success too, and not only on failure."""
    def result(self) -> Any: ...

class Call(_Task):
    core: Final[Core]
    def run(self) -> Any:
        """Run a copy of the call and return its result. This can be repeated."""
    def start(self, work: object, /) -> bool:
        """Start in the background. Return False if the call must first wait in Python's queue."""

class CollectiveCall(Call):
    name: Final[str]
    source: Any
    target: Final[Any]
    op: Final[Any]
    root: Final[int]
    count: Final[int]
    counts: Final[list[int]]
    expected_rows: Final[list[int]]
    out_starts: Final[list[int]]  # in bytes, by sender, and then the end
    result_bytes: Final[int]
    has_begun: Final[bool]
    is_mismatch: Final[bool]
    def run_in_step(self) -> Any:
        """Run the call as a part of the step that this thread has begun."""
    def raise_error(self) -> None:
        """Raise the exception that the native code threw, if there was one."""
    def waiting(self) -> tuple[int, float]:
        """Return the awaited rank (or -1), and the seconds since the last progress."""

class Failure(Enum):
    CANCELLED = 0
    MISMATCH = 1
    CANCELLED_BY_PEER = 2  # the peer cancelled its side
    BROKEN = 3
    TOO_MANY = 4

class MessagesCall(Call):
    """Sends and receives that run together. An `index` selects one of them."""

    def __len__(self) -> int: ...
    def describe(self, index: int, /) -> tuple[bool, int, int]:
        """Return whether it is a send, its peer (-1 for any), and its tag."""
    def array(self, index: int, /) -> Any: ...
    def replace_array(self, index: int, array: Any, /) -> None: ...
    def delay(self, index: int, seconds: float, /) -> None: ...
    def entry(self, index: int, /) -> Entry: ...
    def failure(self) -> tuple[Failure, int, str]:
        """Return the kind of failure, the index that failed, and the reason if there is one."""
    def waiting(self) -> list[tuple[int, float]]:
        """List each pending index, with the seconds since its last progress."""

class RowKernels: ...

def row_kernels(type: int, instructions: str, /) -> RowKernels: ...

class ExpertMap:
    """The placement of physical experts and ranks. See `moe/routes.hpp`."""

    def __init__(
        self,
        rank: int,
        rank_of_physical_expert: Sequence[int],
        server: Sequence[int],
        index: Sequence[int],
        proxy: Sequence[int],
        /,
    ) -> None: ...

class Routes:
    """Where each token of a batch goes. `table` holds int32, and the methods return int64."""

    def __init__(
        self,
        expert_map: ExpertMap,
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
    def pack(self, start: int, stop: int, peer: int, packet: _Bytes, /) -> int:
        """Write what tokens `start` to `stop` send to `peer`. Return the number of bytes."""
    def run(
        self,
        core: Core,
        start: int,
        stop: int,
        lane_bytes: int,
        streams_lanes: bool,
        packets: dict[int, _Bytes],
        /,
    ) -> None:
        """Move the rows of those tokens. `packets` holds what other servers sent, by sender."""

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
        """`lent` has the address of each local rank's rows, or 0. The addresses are not checked."""

BATCH_BYTES: int
# Outcomes of a `Copy`. A positive outcome is an errno, and -2 means that a gate was shut.
DONE: int
RUNNING: int
STOPPED: int

class Gate:
    """A word with an open bit and a count of writers. See `engine/transfer.hpp`."""

    def __init__(self, cell: _Bytes, /) -> None: ...
    def open(self) -> None: ...
    def shut(self) -> None: ...
    def is_open(self) -> bool: ...
    def is_idle(self) -> bool:
        """Whether no thread is writing."""

class Window:
    """A region's memory and its gate. With `pid`, `address` is an address in that process."""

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
    def trace_as(self, read: Entry, write: Entry, /) -> None:
        """Set the trace entries for `copy_one`, which declines a remote window without them."""

class Blocks:
    """A validated list of blocks, cut into batches. The first three arguments hold int64."""

    def __init__(
        self, local: _Bytes, remote: _Bytes, lengths: _Bytes, local_bytes: int, remote_bytes: int, /
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def num_batches(self) -> int: ...

class Copy:
    """A transfer between two windows. Every thread that calls `run` copies some of its batches."""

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
) -> bool:
    """Copy one small block. Return False if the caller must use the general path instead."""

def copy_addresses(targets: _Bytes, sources: _Bytes, lengths: _Bytes, /) -> None:
    """Copy within this process. The arguments hold int64, and the addresses are not checked."""

def extents(arrays: list[Any], /) -> bytes:
    """Return the address and the size of each array, as pairs of int64."""

MAX_WAITING: int  # exchanges on one link
MAX_WAITING_BYTES: int  # of control messages on one link

class ReplyCode(Enum):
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
    """One transfer or control message on a link. See `engine/client.hpp`."""

    id: Final[int]
    failure: Final[ExchangeFailure]
    code: Final[ReplyCode]
    def start(self, work: object, registry: dict[Any, None], signal: Signal, /) -> bool:
        """Put `work` into `registry`, and start. Return False if the link's queue is full."""

class EngineLink:
    """A connection to another engine."""

    state: Final[LinkState]
    def control(self, message: bytes, /) -> Exchange: ...
    def transfer(
        self, writes: bool, blocks: Blocks, local: Window, gate: Gate, token: int, entry: Entry, /
    ) -> Exchange: ...
    def num_waiting(self) -> int: ...
    def is_writing(self, exchange_id: int, /) -> bool:
        """Whether a write of that exchange may still reach the remote region."""
    def close(self) -> None: ...

class EngineClient:
    def __init__(self, signal: Signal, /) -> None: ...
    def connect(self, transport: Transport, ip: str, port: int, /) -> EngineLink: ...
    def close(self) -> None: ...

class EngineServer:
    """Serves remote reads and writes without Python. See `engine/server.hpp`."""

    def __init__(self, transport: Transport, listener: Listener, signal: Signal, /) -> None: ...
    def add(self, token: int, window: Window, writable: bool, /) -> None: ...
    def remove(self, token: int, /) -> None: ...
    def take_controls(self) -> list[tuple[int, int, bytes]]:
        """Take the queued control messages, each with its connection and its serial number."""
    def reply(self, connection: int, serial: int, message: bytes, /) -> None: ...
    def close(self, linger_s: float, /) -> None: ...

class Launches:
    """Kernel launches and copies. Calling it runs them in order, without the GIL."""

    MAX_BLOCKS: int
    @staticmethod
    def of_kernel(entry: int, num_blocks: int, words: bytes, holder: object, /) -> Launches: ...
    @staticmethod
    def of_tiled_kernel(
        tiling: int, variants: Sequence[int], num_blocks: int, words: bytes, holder: object, /
    ) -> Launches: ...
    @staticmethod
    def of_copy(target: _Bytes, source: _Bytes, /) -> Launches: ...
    @staticmethod
    def join(parts: tuple[Launches, ...], /) -> Launches: ...
    def __call__(self) -> None: ...

class Fold:
    """A user-defined reduction. `entry` is a compiled kernel's address, or a Python function."""

    def __init__(self, itemsize: int, entry: int | Callable[[int, int, int], None], /) -> None: ...
    def kernel(self) -> Kernel: ...

class Counter:
    """A number in shared memory that one process increases and others wait for."""

    value: int
    def __init__(self, cell: _Bytes, /) -> None: ...
    def wait_for(self, wanted: int, /) -> bool:
        """Sleep for one check interval at most. Return whether the value has reached `wanted`."""

def copy_rows(target: Any, source: Any) -> None:
    """Copy between two matrices of bytes whose rows are contiguous. They must not overlap."""

def cast_rows(
    target: Any, target_type: int, source: Any, source_type: int, instructions: str = ""
) -> None:
    """Like `copy_rows`, between float32, bfloat16 and float16 as `kernels.hpp` numbers them."""

class PoolEntry:
    """One value of a pool's tier. Only a `PoolIndex` changes it."""

    key: Final[bytes]
    nbytes: Final[int]
    offset: Final[int]
    version: Final[bytes]
    tenant: Final[str]
    pins: Final[int]
    def __init__(
        self, key: bytes, nbytes: int, offset: int, version: bytes, tenant: str, pins: int = 0, /
    ) -> None: ...

class PoolTable:
    """The entries of a `PoolIndex`, by key. It may change during an iteration over its keys."""

    def __len__(self) -> int: ...
    def __contains__(self, key: bytes, /) -> bool: ...
    def __iter__(self) -> Iterator[bytes]: ...
    def get(self, key: bytes, /) -> PoolEntry | None: ...
    def get_each(self, keys: Iterable[bytes], /) -> list[PoolEntry | None]: ...
    def has_each(self, keys: Iterable[bytes], /) -> list[bool]: ...

class PoolIndex:
    entries: Final[PoolTable]
    pinned_bytes: int
    def __init__(self, is_adaptive: bool, /) -> None: ...
    def pin(self, chain: list[PoolEntry], /) -> None:
        """Protect entries from eviction. They need not have been added yet."""
    def unpin(self, chain: list[PoolEntry], /) -> list[PoolEntry]:
        """Return the entries that are now neither pinned nor in the index, and can be freed."""
    def use(self, pinned: list[PoolEntry], /) -> None:
        """Count a hit on each entry."""
    def add(self, pinned: list[PoolEntry], /) -> None:
        """Add the entries whose keys are not in the index yet."""
    def remove(self, entry: PoolEntry, /) -> None: ...
    def least_useful(self, tenant: str, /) -> PoolEntry | None:
        """Return the tenant's entry that should be evicted first, or None if all are pinned."""
    def evict(self, entry: PoolEntry, /) -> None:
        """Like `remove`, but the policy remembers the key."""
    def evict_of_size(
        self, tenant: str, min_bytes: int, max_bytes: int, count: int, /
    ) -> list[PoolEntry]:
        """Evict up to `count` of the tenant's least useful entries, until one has another size."""
    def first_from(self, offset: int, /) -> PoolEntry | None:
        """Return the entry with the lowest offset that is at least `offset`."""

class FileReader:
    def read(self, path: bytes, header: _Bytes, value: _Bytes, /) -> bool:
        """Fill both from the file's start, without the GIL. Return False if it is too short."""
