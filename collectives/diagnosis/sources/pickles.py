"""Reading a pickle of plain data. Its opcodes are only listed, so nothing in it can ever run."""

import pickletools
from typing import Any

from hixl.errors import UsageError

MAX_DEPTH = 200  # as for JSON
MAX_VALUES_PER_BYTE = 100

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINBYTES", "SHORT_BINBYTES"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_TUPLE": list, "EMPTY_DICT": dict}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def load_plain_data(data: bytes) -> tuple[Any, bool]:
    """Tuples become lists, as in JSON. Also says whether the pickle was whole."""
    document, is_whole = _load(data)
    # A pickle can refer to one value from many places, and a reader visits it from each.
    if _measure([document], MAX_DEPTH + 1, {})[0] > MAX_VALUES_PER_BYTE * len(data):
        raise UsageError(f"this pickle unfolds to more than {MAX_VALUES_PER_BYTE} times its size")
    return document, is_whole


def _measure(container: Any, room: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Its number of values, where 64 characters count as one, and its depth."""
    if id(container) not in known and room > 0:
        items = [*container, *container.values()] if type(container) is dict else container
        count, depth = len(items), 0
        for item in items:
            if (kind := type(item)) is str or kind is bytes:
                count += len(item) >> 6
            elif kind is list or kind is dict:
                its_count, its_depth = _measure(item, room - 1, known)
                count, depth = count + its_count, max(depth, its_depth)
        known[id(container)] = count, depth + 1
    if room == 0 or known[id(container)][1] > room:
        raise UsageError(f"it is a pickle that nests more than {MAX_DEPTH} deep")
    return known[id(container)]


def _load(data: bytes) -> tuple[Any, bool]:
    stacks: list[list[Any]] = [[]]  # one more for each open mark
    memo: dict[int, Any] = {}
    try:
        try:
            for opcode, argument, _ in pickletools.genops(data):
                _obey(opcode.name, argument, stacks, memo)
        except ValueError as error:
            if isinstance(error, UsageError) or "unknown" in str(error):
                raise
            return _salvage(stacks), False
        return stacks[0][0], True
    except UsageError:
        raise
    except (IndexError, KeyError, TypeError, AttributeError, ValueError):
        raise UsageError("it is a damaged pickle") from None


def _obey(name: str, argument: Any, stacks: list[list[Any]], memo: dict[int, Any]) -> None:
    stack = stacks[-1]
    if name in ("BINGET", "LONG_BINGET"):
        stack.append(memo[argument])
    elif name in _LITERALS:
        stack.append(argument)
    elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
        memo[len(memo) if argument is None else argument] = stack[-1]
    elif name == "MARK":
        stacks.append([])
    elif name in _EMPTY:
        stack.append(_EMPTY[name]())
    elif name in _CONSTANTS:
        stack.append(_CONSTANTS[name])
    elif name in ("APPENDS", "SETITEMS"):
        _fill(stacks[-2][-1], stacks.pop())
    elif name in ("APPEND", "SETITEM"):
        items = [stack.pop() for _ in range(1 + (name == "SETITEM"))]
        _fill(stack[-1], items[::-1])
    elif name in _TUPLES:
        stack[-_TUPLES[name] :] = [stack[-_TUPLES[name] :]]
    elif name == "TUPLE":
        stacks[-2].append(stacks.pop())
    elif name not in ("PROTO", "FRAME", "STOP"):
        raise UsageError(f"it is a pickle of more than plain data ({name}), which is not loaded")


def _fill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        container.update(zip(items[::2], items[1::2], strict=False))
    else:
        container.extend(items)


def _salvage(stacks: list[list[Any]]) -> Any:
    """Give each container that was still open what had been read for it."""
    while len(stacks) > 1:
        items = stacks.pop()
        if stacks[-1] and isinstance(stacks[-1][-1], list | dict):
            _fill(stacks[-1][-1], items)
    stack = stacks[0]
    while len(stack) > 2 and isinstance(stack[-3], dict):  # of one item, which takes no mark
        _fill(stack[-3], [stack.pop(), stack.pop()][::-1])
    return stack[0]
