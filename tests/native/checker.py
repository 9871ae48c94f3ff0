"""Runs a model's threads in every interleaving, with C++'s weak memory ordering.

A thread is a generator that yields the operations below, and is sent their results. All memory
starts as 0. An atomic word keeps every value that was stored in it, as a *message*. A load may
return any message that its thread does not know to be outdated. A thread's *view* is the set of
events that it knows of, as a bit mask. A release store puts the thread's view into the message, and
an acquire load adds the message's view to the thread's. A plain memory cell has one value. An
access to it is a race if the thread's view lacks an earlier, conflicting access.
"""

import gc
from collections import deque
from collections.abc import Callable
from enum import Flag, auto
from operator import length_hint
from typing import Any, NamedTuple


class Order(Flag):
    RELAXED = auto()
    ACQUIRE = auto()
    RELEASE = auto()
    TOTAL = auto()
    ACQ_REL = ACQUIRE | RELEASE
    SEQ_CST = ACQ_REL | TOTAL


RELAXED, ACQUIRE, RELEASE, TOTAL = Order
ACQ_REL, SEQ_CST = Order.ACQ_REL, Order.SEQ_CST


class Load(NamedTuple):
    word: Any
    order: Order
    until: Callable[[Any], Any] = lambda value: True  # blocks until true, like a polling loop


class Store(NamedTuple):
    word: Any
    value: Any
    order: Order


class Update(NamedTuple):
    """A read-modify-write, which gives the old value. If `change` returns None, it only reads."""

    word: Any
    change: Callable[[Any], Any]
    order: Order
    until: Callable[[Any], Any] = lambda value: True


class Fence(NamedTuple):
    order: Order


class Read(NamedTuple):
    cell: Any


class Write(NamedTuple):
    cell: Any
    value: Any


class Choose(NamedTuple):
    options: Any = (False, True)


def lock(name):
    return Update(name, lambda _: 1, ACQUIRE, until=lambda is_held: not is_held)


def unlock(name):
    return Store(name, 0, RELEASE)


class Violation(Exception):
    """A fault in a model. The exception's note lists a shortest run that leads to the fault."""


class Race(Violation):
    pass


class Hang(Violation):
    pass


class Wrong(Violation):
    """An assertion in the model failed."""


class Result(NamedTuple):
    outcomes: set[tuple]  # what the threads may return
    num_states: int


def check(*threads, total_order=False):
    """Explore every run of the `threads`, which are functions that return generators.

    By default, seq_cst counts only as acq_rel. With `total_order`, seq_cst accesses take effect in
    the order of execution. That is stronger than C++ where they are mixed with relaxed accesses.
    """
    memory = _Memory(total_order)
    first = _State(tuple(_Thread(_Point.first(start)) for start in threads), (), 0)
    came_from, queue, outcomes = {first: None}, deque([first]), set()
    while queue:
        state = queue.popleft()
        running = [n for n, thread in enumerate(state.threads) if thread.point.operation]
        # Other threads cannot observe when a private operation runs, so one order is enough.
        private = [n for n in running if memory.is_private(state.threads[n].point.operation)]
        try:
            moves = [move for n in private[:1] or running for move in memory.moves(state, n)]
            if running and not moves:
                raise Hang(f"threads {running} wait forever")
        except Violation as violation:
            violation.add_note(_describe_run(state, came_from))
            raise
        if not running:
            outcomes.add(tuple(thread.point.returned for thread in state.threads))
        for after, *how in moves:
            if after not in came_from:
                came_from[after] = state, *how
                queue.append(after)
    return Result(outcomes, len(came_from))


def _describe_run(state, came_from):
    lines = []
    while came_from[state]:
        state, n, result = came_from[state]
        operation = state.threads[n].point.operation
        shown = ", ".join(str(field) for field in operation if not callable(field))
        lines.append(f"thread {n}: {type(operation).__name__}({shown}) -> {result}")
    return "\n".join(reversed(lines))


class _Point:
    """A thread's position. Generators cannot be copied, so each new point replays the thread."""

    @classmethod
    def first(cls, start):
        return cls(start, (None,), {})

    def __init__(self, start, results, known):
        self._start, self._results, self._known, self._next = start, results, known, {}
        self.operation = self.returned = None
        generator = start()
        try:
            for result in results:
                self.operation = generator.send(result)
        except StopIteration as stop:
            self.operation, self.returned = None, stop.value
        except AssertionError as error:
            raise Wrong(str(error)) from error
        self._variables = self.returned, _variables(generator)

    def after(self, result):
        if result not in self._next:
            point = _Point(self._start, (*self._results, result), self._known)
            self._next[result] = self._known.setdefault(point._variables, point)
        return self._next[result]


def _variables(iterator):
    """The state that decides a generator's run. `gi_yieldfrom` is unreliable in Python 3.11."""
    if not (frame := getattr(iterator, "gi_frame", None)):
        return length_hint(iterator)
    inner = [each for each in gc.get_referents(iterator) if hasattr(each, "__next__")]
    return frame.f_code, frame.f_lasti, *frame.f_locals.items(), *map(_variables, inner)


class _Thread(NamedTuple):
    point: _Point
    view: int = 0
    on_acquire: int = 0  # what an acquire fence would add to the view
    released: int = 0  # the view at the last release fence, which even a relaxed store carries


class _State(NamedTuple):
    threads: tuple[_Thread, ...]
    contents: tuple  # by place: a word's messages (event, value, view), or a cell's single entry
    in_total_order: int  # the stores that no seq_cst load may miss


class _Memory:
    def __init__(self, total_order):
        self._total = TOTAL if total_order else Order(0)
        self._places, self._events, self._stores = {}, {}, 0

    def is_private(self, operation):
        if isinstance(operation, Fence):
            return not operation.order & self._total
        return isinstance(operation, Read | Write | Choose)

    def moves(self, state, n):
        """Yield each state that thread `n` can lead to, with `n` and its operation's result."""
        thread = state.threads[n]
        operation = thread.point.operation
        perform = getattr(self, f"_{type(operation).__name__.lower()}")
        for result, views, contents, total in perform(state, thread, *operation):
            point = thread.point.after(result)
            moved = _Thread(point, *views) if point.operation else _Thread(point)
            threads = (*state.threads[:n], moved, *state.threads[n + 1 :])
            yield _State(threads, contents, total), n, result

    def _choose(self, state, thread, options):
        for option in options:
            yield option, thread[1:], *state[1:]

    def _fence(self, state, thread, order):
        (_, view, on_acquire, released), total = thread, state.in_total_order
        if order & ACQUIRE:
            view |= on_acquire
        if order & self._total:
            view |= total
            total |= view & self._stores
        views = view, on_acquire | view, view if order & RELEASE else released
        yield None, views, state.contents, total

    def _load(self, state, thread, word, order, until):
        known = thread.view | (state.in_total_order if order & self._total else 0)
        for message in reversed(self._get(state, word)):
            if until(message[1]):
                yield message[1], self._receive(thread, message, order), *state[1:]
            if known & message[0]:
                break

    def _store(self, state, thread, word, value, order):
        yield None, *self._send(state, thread[1:], word, value, order, 0)

    def _update(self, state, thread, word, change, order, until):
        _, old, carried = latest = self._get(state, word)[-1]
        if not until(old):
            return
        views = self._receive(thread, latest, order)
        if (new := change(old)) is None:
            yield old, views, *state[1:]
        else:
            yield old, *self._send(state, views, word, new, order, carried)

    def _read(self, state, thread, cell):
        [(written, value, reads)] = self._get(state, cell)
        if written & ~thread.view:
            raise Race(f"a read of {cell} races with a write")
        event = self._event(written, thread.point)
        yield (
            value,
            self._learn(thread, event),
            *self._set(state, cell, written, value, reads | event),
        )

    def _write(self, state, thread, cell, value):
        [(written, _, reads)] = self._get(state, cell)
        if (written | reads) & ~thread.view:
            raise Race(f"a write to {cell} races with a {'read' if reads else 'write'}")
        event = self._event(written, cell)
        yield None, self._learn(thread, event), *self._set(state, cell, event, value, 0)

    def _receive(self, thread, message, order):
        event, _, carried = message
        view = thread.view | event | (carried if order & ACQUIRE else 0)
        return view, thread.on_acquire | event | carried, thread.released

    def _send(self, state, views, word, value, order, carried):
        view, on_acquire, released = views
        messages = self._get(state, word)
        event = self._event(messages[-1][0], word)
        self._stores |= event
        message = event, value, carried | (view if order & RELEASE else released)
        contents = self._replace(state, word, (*messages, message))
        total = state.in_total_order | (event if order & self._total else 0)
        return (view | event, on_acquire | event, released), contents, total

    def _learn(self, thread, event):
        return thread.view | event, thread.on_acquire | event, thread.released

    def _event(self, *name):
        return self._events.setdefault(name, 1 << len(self._events))

    def _get(self, state, place):
        index = self._places.setdefault(place, len(self._places))
        return (index < len(state.contents) and state.contents[index]) or ((0, 0, 0),)

    def _set(self, state, cell, *content):
        return self._replace(state, cell, (content,)), state.in_total_order

    def _replace(self, state, place, content):
        index, old = self._places[place], state.contents
        return *old[:index], *[None] * (index - len(old)), content, *old[index + 1 :]
