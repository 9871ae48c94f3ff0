"""Load a pickle of plain data with the standard unpickler, without running any code from it.

Refusing `find_class`, as Python's documentation advises, stops a pickle from running code. It does
not limit memory or time. `_rewrite` and `_measure` guard against what small files can still do:

- One large memo index makes the unpickler fill a table of that length: gigabytes from 9 bytes.
- Dict keys and set items are hashed while loading. A deeply nested tuple crashes the interpreter,
  a 127-byte tuple of shared tuples needs 2**60 steps, and very large integers can all collide.
- Shared lists and dicts load quickly, but the code that reads them follows every reference.

False lengths need no guard, because the unpickler only sees opcodes whose data is complete.
"""

import io
import pickle
import pickletools
import re
from collections import Counter
from typing import Any, NoReturn

from hixl.errors import UsageError

MAX_DEPTH = 200  # the same as for JSON
MAX_VALUES_PER_BYTE = 100

_PLAIN_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "MEMOIZE", "BINPUT", "LONG_BINPUT", "BINGET"),
    *("LONG_BINGET", "NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1"),
    *("BINFLOAT", "BINBYTES", "SHORT_BINBYTES", "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING"),
    *("SHORT_BINSTRING", "EMPTY_LIST", "APPEND", "APPENDS", "EMPTY_DICT", "SETITEM", "SETITEMS"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
}
# Nearly all opcodes of a dump need no check and have a fixed length, so runs of them are copied at
# once: marks, None, booleans, lists and dicts, BINGET, BINPUT, LONG_BINGET, integers and floats.
_HARMLESS_RUN = re.compile(rb"(?:[hqK].|[(N\x88\x89\]ae}su]|M..|[jJ].{4}|G.{8})*+", re.DOTALL)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("classes and functions are not loaded")

    def persistent_load(self, items: tuple[Any, ...]) -> list[Any]:
        """Convert a tuple to a list. `_rewrite` adds these calls, and refuses the file's own."""
        return list(items)


def load_plain_data(data: bytes) -> tuple[Any, bool]:
    """Return the value, with lists in place of tuples, and whether the pickle was complete."""
    try:
        rewritten, is_whole = _rewrite(data)
        document = _load(rewritten + pickle.STOP) if is_whole else _load_truncated(rewritten)
    except UsageError:
        raise
    except (pickle.UnpicklingError, LookupError, TypeError, AttributeError, ValueError):
        raise UsageError("the file is a damaged pickle") from None
    if _measure([document], MAX_DEPTH + 1, {})[0] > MAX_VALUES_PER_BYTE * len(data):
        raise UsageError(f"the pickle expands to more than {MAX_VALUES_PER_BYTE} times its size")
    return document, is_whole


def _load(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data), encoding="latin-1").load()


def _rewrite(data: bytes) -> tuple[bytes, bool]:
    """Check the opcodes, and copy the complete ones except STOP. Say whether STOP was reached."""
    source, copy = io.BytesIO(data), bytearray()
    try:
        for opcode, argument, start in pickletools.genops(source):
            if (name := opcode.name) not in _PLAIN_OPCODES:
                raise UsageError(
                    f"the pickle holds more than plain data ({name}); it is not loaded"
                )
            if name == "LONG_BINPUT" and int(argument or 0) > len(data):
                raise UsageError("the pickle has a memo index that is larger than the file")
            if name == "LONG1" and int(argument or 0).bit_length() > 64:
                raise UsageError("the pickle has an integer of more than 64 bits")
            if name not in ("FRAME", "STOP"):  # frames are optional, and a truncated one fails
                copy += data[start : source.tell()]
            if "TUPLE" in name:
                copy += pickle.BINPERSID  # makes it a list, which cannot be hashed
            if name != "STOP" and (run := _HARMLESS_RUN.match(data, source.tell())):
                copy += run[0]
                source.seek(run.end())
    except ValueError as error:
        if isinstance(error, UsageError) or "unknown" in str(error):  # an unknown opcode
            raise
        return bytes(copy), False
    return bytes(copy), True


def _load_truncated(data: bytes) -> Any:
    """Recover the start of a dump whose writer was killed. The unpickler alone returns nothing."""
    names = Counter(opcode.name for opcode, _, _ in pickletools.genops(data + pickle.STOP))
    num_open_marks = names["MARK"] - names["APPENDS"] - names["SETITEMS"] - names["TUPLE"]
    # LIST collects the items since the last mark. Each such list ends with the next inner one.
    levels = [_load(pickle.MARK + data + pickle.LIST * (num_open_marks + 1) + pickle.STOP)]
    for _ in range(num_open_marks):
        levels.append(levels[-1].pop())
    while len(levels) > 1:
        items = levels.pop()
        container = levels[-1][-1] if levels[-1] else None
        if isinstance(container, dict):
            container.update(zip(items[::2], items[1::2], strict=False))
        elif isinstance(container, list):
            container.extend(items)
    stack = levels[0]
    while len(stack) > 2 and isinstance(stack[-3], dict):  # a dict of one item is set with no mark
        value, key = stack.pop(), stack.pop()
        stack[-1][key] = value
    return stack[0]


def _measure(container: Any, depth_left: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return the number of values, counting every reference, and the depth.

    64 characters count as one value. `known` caches the results by `id`.
    """
    if id(container) not in known and depth_left > 0:
        items = [*container, *container.values()] if type(container) is dict else container
        count, depth = len(items), 0
        for item in items:
            if (kind := type(item)) is str or kind is bytes:
                count += len(item) >> 6
            elif kind is list or kind is dict:
                item_count, item_depth = _measure(item, depth_left - 1, known)
                count, depth = count + item_count, max(depth, item_depth)
        known[id(container)] = count, depth + 1
    if depth_left == 0 or known[id(container)][1] > depth_left:
        raise UsageError(f"the pickle nests more than {MAX_DEPTH} deep")
    return known[id(container)]
