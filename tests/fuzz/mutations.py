"""Small random changes to bytes, and to the tree of values that they encode."""

import copy
import math
import re
from random import Random

EDGES = [0, 1, -1, 2, 255, 65_536, 10**6, 2**31 - 1, 2**31, 2**62 - 1, 2**63, -(2**63), 2**64 - 1]
ODD_VALUES = {
    bool: [False, True],
    int: [*EDGES, 10**400],
    float: [0.0, -1.0, 1e-300, 1e18, 3e38, 1e308, math.inf, -math.inf, math.nan],
    str: ["", " ", "-1", "a\0b", "\ud800", "\N{SUPERSCRIPT TWO}", "..", "9" * 5000, "_" * 30_000],
    bytes: [b"", bytes(8), b"\xff" * 16],
    list: [[], [[]], [None], [0] * 100],
    dict: [{}, {"": {}}],
    type(None): [None],
}
_PUNCTUATION = b"\0\n\r\t \"',-.09:;=[\\]_e{}\x7f\x80\x91\xc1\xdd\xff"


def mutate_bytes(data, rng):
    start = rng.randrange(len(data) + 1)
    stop, new = start + 1, b""
    match rng.choice(["flip", "flip", "set", "set", "number", "drop", "cut", "echo", "run"]):
        case "flip":
            new = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:stop])
        case "set":
            stop, new = start + rng.randrange(2), bytes([rng.choice(_PUNCTUATION)])
        case "number" if numbers := list(re.finditer(rb"\d+", data)):
            start, stop = rng.choice(numbers).span()
            new = str(rng.choice(ODD_VALUES[rng.choice([int, float])])).encode()
        case "drop":
            stop = start + rng.randrange(1, 20)
        case "cut":
            stop = len(data)
        case "echo":
            new = data[rng.randrange(start + 1) : stop]
        case "run":  # finds recursion, and regular expressions that go back over their input
            new = data[start : start + rng.randint(1, 4)] * rng.choice([3, 300, 30_000])
    return data[:start] + new + data[stop:]


def mutate_tree(value, rng):
    """A copy, with one change somewhere. Most keep a value's type, to get past the first check."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        value = copy.copy(value)
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key, other = rng.choice(keys), rng.choice(keys)
        match rng.randrange(20):
            case 0:
                del value[key]
            case 1:
                value[key] = value[other]
            case 2 if isinstance(value, dict):
                value[rng.choice(ODD_VALUES[str])] = value.pop(key)
            case 2:
                value.insert(other, value[key])
            case 3 | 4 | 5:  # the same change to each, as a faulty writer would make it
                seed = rng.random()
                for each in keys:
                    value[each] = mutate_tree(value[each], Random(seed))
            case _:
                value[key] = mutate_tree(value[key], rng)
        return value
    match value, rng.randrange(4):
        case _, 0:
            return rng.choice(rng.choice(list(ODD_VALUES.values())))
        case int() | float(), 1:
            return rng.choice([value + 1, value - 1, -value, value * 1000])
        case bytes(), 1 | 2:
            return mutate_bytes(value, rng)
        case str(), 1 | 2:
            return mutate_bytes(value.encode(errors="replace"), rng).decode("latin-1")
    return rng.choice(ODD_VALUES[type(value)])
