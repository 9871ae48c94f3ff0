"""Compiles C source and loads the library, with a cache on disk."""

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from hixl.base.settings import Settings
from hixl.errors import CompileError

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
    cached = _cache_folder(settings) / f"{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.so"
    with suppress(OSError):
        if _is_intact(cached.read_bytes()):
            return ctypes.CDLL(str(cached))

    with tempfile.TemporaryDirectory(prefix="hixl-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8", "replace")
        _run(command, folder)
        built = Path(folder, "out.so")
        try:
            _store(built.read_bytes(), cached)
            return ctypes.CDLL(str(cached))
        except OSError:  # without a cache, each process compiles for itself
            return ctypes.CDLL(str(built))


def find_compiler(settings: Settings) -> list[str]:
    program, *arguments = shlex.split(settings.compiler) or ["cc"]
    if (found := shutil.which(program)) is None:
        raise CompileError(f"a kernel needs a C compiler, and there is no {program!r}; set CC")
    return [os.path.abspath(found), *arguments]


def _run(command: list[str], folder: str) -> None:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"the compiler did not finish within {_TIMEOUT_S} s") from None
    if done.returncode != 0:
        raise CompileError(f"the kernel does not compile:\n{done.stdout}")


def _cache_folder(settings: Settings) -> Path:
    caches = settings.cache_home or os.path.expanduser("~/.cache")
    return Path(settings.kernel_cache or Path(caches, "hixl/kernels")).absolute()


def _store(library: bytes, path: Path) -> None:
    """Append a digest, because loading a truncated library would crash the process."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(library + hashlib.sha256(library).digest())
        draft.replace(path)


def _is_intact(stored: bytes) -> bool:
    return hashlib.sha256(stored[:-32]).digest() == stored[-32:]


@cache
def _processor() -> str:
    """This CPU's features. They are in the cache key, since different hosts may share the cache."""
    found = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[0] if found else ""
