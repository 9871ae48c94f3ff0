"""Runs a compiler, and keeps the libraries that it builds in a cache on disk."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from hixl.errors import CompileError


def find_program(command: str, missing: str) -> list[str]:
    """Split a command such as `ccache cc`. `missing` is the error, with `{}` for the program."""
    program, *arguments = shlex.split(command)
    if (found := shutil.which(program)) is None:
        raise CompileError(missing.format(repr(program)))
    return [os.path.abspath(found), *arguments]


def run_compiler(command: list[str], folder: str, subject: str, timeout_s: float) -> None:
    """Raises `CompileError` with the compiler's output. `subject` names what is compiled."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"the compiler did not finish within {timeout_s:g} s") from None
    if done.returncode != 0:
        raise CompileError(f"{subject} does not compile:\n{done.stdout}")


def store_library(library: bytes, path: Path) -> None:
    """Append a digest, because loading a truncated library would crash the process."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(library + hashlib.sha256(library).digest())
        draft.replace(path)


def is_stored(path: Path) -> bool:
    """Whether `path` holds all that `store_library` wrote there."""
    try:
        stored = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(stored[:-32]).digest() == stored[-32:]
