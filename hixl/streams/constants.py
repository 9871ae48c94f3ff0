"""A kernel's compile-time constants and template parameters, as C macros."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hixl.base.arrays import DType, as_dtype, dtype_name
from hixl.errors import UsageError

MAX_VARIANTS = 256

_C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "bool",
    "float16": "_Float16",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
    "bfloat16": "uint16_t",
}


class Template:
    """Named integer parameters. Each combination of their values is one *variant* of a kernel.

    A variant's *tiling key* is its index among the combinations. The last parameter varies fastest.
    """

    def __init__(self, parameters: Mapping[str, Iterable[int]]) -> None:
        if not isinstance(parameters, Mapping):
            raise UsageError("template maps the name of each parameter to its possible values")
        self._values = {name: _as_values(name, each) for name, each in parameters.items()}
        if (count := math.prod(map(len, self._values.values()))) > MAX_VARIANTS:
            raise UsageError(f"the template has {count} variants, and the limit is {MAX_VARIANTS}")
        self._variants = [
            dict(zip(self._values, values, strict=True))
            for values in itertools.product(*self._values.values())
        ]
        self.macros_by_key = [self._key_macro() + macros_of(each) for each in self._variants]

    def key_of(self, chosen: Mapping[str, int]) -> int:
        if chosen not in self._variants:
            raise UsageError(f"no variant has {chosen}: the template is {self._values}")
        return self._variants.index(dict(chosen))

    def _key_macro(self) -> str:
        """`TILING_KEY(...)` gives the key, or a negative number if a value is not listed."""
        terms, stride = [], 1
        for name, values in reversed(self._values.items()):
            cases = [f"({name}) == {value} ? {i * stride} : " for i, value in enumerate(values)]
            terms.append(f"({''.join(cases)}-{MAX_VARIANTS})")
            stride *= len(values)
        return f"#define TILING_KEY({', '.join(self._values)}) ({' + '.join(terms) or 0})\n"


def macros_of(constants: Mapping[str, Any]) -> str:
    if not isinstance(constants, Mapping):
        raise UsageError(f"constants map names to values, and this is {type(constants).__name__}")
    return "".join(
        f"#define {c_name(name)} {_as_c(name, value)}\n" for name, value in constants.items()
    )


def c_name(name: Any) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise UsageError(f"{name!r} is not the name of a C function or macro")
    return name


def c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype_name(dtype), "uint8_t" if dtype.itemsize == 1 else "void")


def _as_values(name: str, values: Any) -> tuple[int, ...]:
    listed = list(values) if isinstance(values, Iterable) else []
    if not listed or not all(isinstance(each, int | np.integer) for each in listed):
        raise UsageError(f"template parameter {c_name(name)} needs integers, not {values!r:.60}")
    return tuple(dict.fromkeys(map(int, listed)))


def _as_c(name: str, value: Any) -> str:
    if isinstance(value, int | np.integer | np.bool_):
        if not -(2**63) < int(value) < 2**63:
            raise UsageError(f"constant {name} is {value}, which does not fit 64 bits")
        return f"({int(value)}LL)"
    if isinstance(value, float | np.floating):
        special = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
        return f"({special.get(text := float(value).hex(), text)})"
    if isinstance(value, tuple | list):
        return f"{{{', '.join(_as_c(name, each) for each in value)}}}"
    try:
        if value is not None:  # which NumPy takes for float64
            return c_type(as_dtype(value))
    except UsageError:
        pass
    raise UsageError(f"constant {name} is {value!r:.60}, but must be a number, a dtype or a tuple")
