"""Builds C++ sources against the installed PyTorch on first use, and imports the result.

The cache is keyed by the sources, PyTorch and Python. Paths and the compiler are not in the key, so
a cache that was filled on one host also serves hosts that have no compiler.
"""

import fcntl
import hashlib
import importlib.util
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import IO

import torch

from hixl.base.clock import wait_in_steps
from hixl.base.compiling import find_program, is_stored, run_compiler, store_library
from hixl.base.settings import Settings
from hixl.errors import CompileError

_TIMEOUT_S = 900
_TORCH = Path(torch.__file__).parent
_FLAGS = ("-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s")
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python")  # `import torch` has loaded them


def load_extension(
    name: str, files: Sequence[Path] | Mapping[str, Path], flags: Sequence[str] = ()
) -> ModuleType:
    """Import the module `name` from the cache, and build it first if it is not there.

    Args:
        name: The module's name. The sources define `PyInit_<name>`.
        files: All sources and headers. They are copied into one folder, under their file names or
            their keys. The `.cpp` files are compiled as one unit, so that PyTorch's headers are
            parsed only once.
        flags: More arguments for the compiler.

    Raises:
        CompileError: There is no C++ compiler, or it failed, or the cache is not writable.
    """
    named = files if isinstance(files, Mapping) else {path.name: path for path in files}
    return _load(name, tuple(named.items()), tuple(flags))


@cache
def _load(name: str, files: tuple[tuple[str, Path], ...], flags: tuple[str, ...]) -> ModuleType:
    settings = Settings.from_environment()
    sources = {key: path.read_bytes() for key, path in files}
    inputs = repr((list(sources.items()), _FLAGS, flags, _identify_torch_and_python()))
    key = hashlib.sha256(inputs.encode()).hexdigest()[:32]
    library = Path(settings.torch_cache or settings.cache_folder / "torch", f"{name}-{key}.so")
    if not is_stored(library := library.absolute()):
        try:
            _build_once(library, sources, flags, _find_compiler(settings))
        except OSError as error:
            cause = f"{error}; set HIXL_TORCH_CACHE to a writable folder"
            raise CompileError(f"cannot build the PyTorch extension {name}: {cause}") from None
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _identify_torch_and_python() -> tuple[object, ...]:
    """Two builds of PyTorch can have the same version, but hardly the same size as well."""
    nbytes = (_TORCH / "lib/libtorch_cpu.so").stat().st_size
    python = EXTENSION_SUFFIXES[0]
    return str(torch.__version__), torch.version.git_version, nbytes, python


def _find_compiler(settings: Settings) -> list[str]:
    missing = "hixl's PyTorch extension needs a C++ compiler, and there is no {}; set CXX"
    compiler = find_program(settings.cxx_compiler.strip() or "c++", missing)
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        raise CompileError(f"hixl's PyTorch extension needs {header}; install Python's headers")
    return compiler


def _build_once(
    library: Path, sources: dict[str, bytes], flags: Sequence[str], compiler: list[str]
) -> None:
    """One process builds while the others wait. The kernel frees the lock of a killed builder."""
    library.parent.mkdir(0o700, parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("a+") as lock:
        num_logged = lock.tell()
        if not wait_in_steps(partial(_try_lock, lock), _TIMEOUT_S):
            raise CompileError(f"another process has held {lock.name} for {_TIMEOUT_S} s")
        if is_stored(library):
            return
        # The lock file is also the log of errors. A build that has just failed is not repeated.
        lock.seek(num_logged)
        if error := lock.read():
            raise CompileError(error)
        try:
            _build(library, sources, flags, compiler)
        except CompileError as error:
            lock.write(str(error))
            raise


def _try_lock(file: IO[str], sleep_s: float) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(sleep_s)
        return False
    return True


def _build(
    library: Path, sources: dict[str, bytes], flags: Sequence[str], compiler: list[str]
) -> None:
    prefix = f"{library.stem}-build-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as folder:
        for name, text in sources.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(text)
        units = (f'#include "{name}"\n' for name in sources if name.endswith(".cpp"))
        Path(folder, "all.cc").write_text("".join(units))
        command = [*compiler, *_FLAGS, "all.cc", "-o", "out.so", f"-L{_TORCH / 'lib'}", *_LIBRARIES]
        for headers in (_TORCH / "include", _TORCH / "include/torch/csrc/api/include"):
            command += ["-isystem", str(headers)]
        command += ["-isystem", sysconfig.get_path("include"), *flags]
        run_compiler(command, folder, "hixl's PyTorch extension", _TIMEOUT_S)
        store_library(Path(folder, "out.so").read_bytes(), library)
