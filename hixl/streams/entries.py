"""The functions through which the native core calls a C kernel, or its tiling function.

An *entry* takes the kernel's arguments as an array of 64-bit words, and calls the kernel as C code
would. One entry is compiled for each set of macros and list of argument types. So the compiler
converts the numbers, and refuses an array of the wrong dtype.
"""

import ctypes

from hixl.errors import CompileError
from hixl.streams import compiler

# `hixl_tiling` is `Tiling` in native/streams/launch.hpp.
_ENTRY = """\
typedef struct {{ int64_t num_blocks, key; }} hixl_tiling;
union hixl_word {{ void* hixl_pointer; int64_t hixl_integer; double hixl_real; }};
{macros}#include "{file}"
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wdiscarded-qualifiers"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wpointer-sign"
__attribute__((visibility("default")))
void hixl_entry({parameters}, const union hixl_word* hixl_words) {{
  {statement};
}}
"""
_STRICT = '#pragma GCC diagnostic error "-Wfloat-conversion"\n  '

# The parameters that come before the arguments of a launch, each with its C type.
KERNEL_PARAMETERS = {"block": "int64_t", "num_blocks": "int64_t"}
TILING_PARAMETERS = {"tiling": "hixl_tiling*"}


class Entries(dict[tuple[str, tuple[str, ...]], int]):
    """Maps macros and the arguments' C types to the address of an entry, compiled on first use."""

    def __init__(
        self, source: str, name: str, flags: tuple[str, ...], leading: dict[str, str]
    ) -> None:
        self.source, self._name, self.flags, self._leading = source, name, flags, leading

    def check(self, macros: str) -> None:
        """Report an error in the source now, before the arguments are known."""
        self._compile(macros, f"void* volatile hixl_function = (void*)&{self._name}")

    def __missing__(self, wanted: tuple[str, tuple[str, ...]]) -> int:
        macros, c_types = wanted
        members = {"int64_t": "integer", "double": "real"}
        words = [f"hixl_the_{name}" for name in self._leading] + [
            f"({c_type})hixl_words[{index}].hixl_{members.get(c_type, 'pointer')}"
            for index, c_type in enumerate(c_types)
        ]
        # A second call, which never runs, passes 0.5 for each float. That is exact in every
        # floating-point type, but a compile error if the parameter is an integer.
        halves = ["0.5f" if word.startswith("(double)") else word for word in words]
        call, trial = (f"{self._name}(" + ",\n      ".join(each) + ")" for each in (words, halves))
        statement = call if words == halves else f"{call};\n{_STRICT}if (0) {trial}"
        try:
            entry = self[wanted] = self._compile(macros, statement)
        except CompileError as error:
            given = ", ".join([*self._leading, *c_types])
            raise CompileError(f"called as {self._name}({given}), {error}") from None
        return entry

    def _compile(self, macros: str, statement: str) -> int:
        """Returns the entry's address, which stays valid because libraries are never unloaded."""
        file = f"{self._name}.c"
        parameters = ", ".join(f"{kind} hixl_the_{name}" for name, kind in self._leading.items())
        entry = _ENTRY.format(macros=macros, file=file, parameters=parameters, statement=statement)
        files = {file: self.source, "hixl-entry.c": entry}
        library = compiler.load(files, "hixl-entry.c", self.flags)
        return ctypes.cast(library.hixl_entry, ctypes.c_void_p).value or 0
