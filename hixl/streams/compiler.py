"""Compiles C source and loads the library, with a cache on disk."""

import ctypes
import hashlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from hixl.base.compiling import find_program, is_stored, run_compiler, store_library
from hixl.base.settings import Settings

_TIMEOUT_S = 120
_FLAGS = (
    *("-O3", "-march=native", "-ffp-contract=off", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-include", "stdint.h", "-include", "stddef.h", "-include", "stdbool.h"),
)


def load(files: Mapping[str, str], main: str, flags: Sequence[str]) -> ctypes.CDLL:
    """Compile the file named `main`, which may include the other `files`."""
    settings = Settings.from_environment()
    compiler = find_compiler(settings)
    command = [*compiler, *_FLAGS, main, "-o", "out.so", *flags, "-lm", "-Wl,-z,defs"]
    inputs = repr((sorted(files.items()), command, os.stat(compiler[0]).st_mtime, _processor()))
    name = f"{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.so"
    cached = Path(settings.kernel_cache or settings.cache_folder / "kernels", name).absolute()
    with suppress(OSError):
        if is_stored(cached):
            return ctypes.CDLL(str(cached))

    with tempfile.TemporaryDirectory(prefix="hixl-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8", "replace")
        run_compiler(command, folder, "the kernel", _TIMEOUT_S)
        built = Path(folder, "out.so")
        try:
            store_library(built.read_bytes(), cached)
            return ctypes.CDLL(str(cached))
        except OSError:  # without a cache, each process compiles for itself
            return ctypes.CDLL(str(built))


def find_compiler(settings: Settings) -> list[str]:
    missing = "a kernel needs a C compiler, and there is no {}; set CC"
    return find_program(settings.compiler.strip() or "cc", missing)


@cache
def _processor() -> str:
    """This CPU's features. They are in the cache key, since different hosts may share the cache."""
    found = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[0] if found else ""
