"""The functions through which the native core calls a C kernel.

An *entry* takes the kernel's arguments as an array of 64-bit words, and calls the kernel as C code
would. One entry is compiled for each list of argument types. So the compiler converts the numbers,
and refuses an array of the wrong dtype.
"""

import ctypes

from hixl.errors import CompileError
from hixl.streams import compiler

_ENTRY = """\
#include "{name}.c"
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wdiscarded-qualifiers"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wpointer-sign"
union hixl_word {{ void* pointer; int64_t integer; double real; }};
__attribute__((visibility("default")))
void hixl_entry(int64_t hixl_block, int64_t hixl_num_blocks, const union hixl_word* hixl_words) {{
  {statement};
}}
"""
_STRICT = '#pragma GCC diagnostic error "-Wfloat-conversion"\n  '


class Entries(dict[tuple[str, ...], int]):
    """Maps the C types of the arguments to the address of an entry, compiled on first use."""

    def __init__(self, source: str, name: str, flags: tuple[str, ...]) -> None:
        self.source, self._name, self.flags = source, name, flags
        self._compile(f"void* volatile hixl_kernel = (void*)&{name}")  # reports errors early

    def __missing__(self, c_types: tuple[str, ...]) -> int:
        members = {"int64_t": "integer", "double": "real"}
        words = [
            f"({c_type})hixl_words[{index}].{members.get(c_type, 'pointer')}"
            for index, c_type in enumerate(c_types)
        ]
        # A second call, which never runs, passes 0.5 for each float. That is exact in every
        # floating-point type, but a compile error if the parameter is an integer.
        halves = ["0.5f" if word.startswith("(double)") else word for word in words]
        call, trial = (
            ",\n      ".join([f"{self._name}(hixl_block, hixl_num_blocks", *each]) + ")"
            for each in (words, halves)
        )
        statement = call if words == halves else f"{call};\n{_STRICT}if (0) {trial}"
        try:
            entry = self[c_types] = self._compile(statement)
        except CompileError as error:
            given = ", ".join(["block", "num_blocks", *c_types])
            raise CompileError(f"called as {self._name}({given}), {error}") from None
        return entry

    def _compile(self, statement: str) -> int:
        """Returns the entry's address, which stays valid because libraries are never unloaded."""
        entry = _ENTRY.format(name=self._name, statement=statement)
        files = {f"{self._name}.c": self.source, "hixl-entry.c": entry}
        library = compiler.load(files, "hixl-entry.c", self.flags)
        return ctypes.cast(library.hixl_entry, ctypes.c_void_p).value or 0
