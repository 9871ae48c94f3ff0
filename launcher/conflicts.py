"""Detect another package that is also imported as `hixl`, such as Huawei's HIXL from CANN.

Huawei's package is a folder `hixl` that holds `hixl.so`, or only a file `hixl.so`. Its distribution
has the same name as ours, so the check looks at files and not at package metadata. It imports
neither package: `import hixl` could load the wrong one.
"""

import os
import sys
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from launcher.loading import is_command

_OWN_FOLDER = Path(__file__).resolve().parents[1] / "hixl"
_OTHER = "another package named hixl (probably Huawei's, from CANN)"
_SEPARATE = (
    "keep the two packages in separate virtual environments, and do not put CANN's folders on "
    "PYTHONPATH in this one (CANN's set_env.sh does that)"
)
_REINSTALL = "create a new virtual environment, and install only one of the two packages in it"


class Conflict(NamedTuple):
    problem: str
    fix: str


def require_own_hixl() -> None:
    """Stop with an explanation if `import hixl` would load another package.

    Raises:
        SystemExit: In the `hixl` command, so that it prints the message without a traceback.
        ImportError: In any other program.
    """
    spec = find_spec("hixl")
    if spec is None or spec.origin is None or _is_own(path := Path(spec.origin).resolve()):
        return
    if path.parent == _OWN_FOLDER:
        problem, fix = f"{_OTHER} has overwritten this project's files in {_OWN_FOLDER}", _REINSTALL
    else:
        problem, fix = f"{_OTHER} hides this project's: `import hixl` loads {path}", _SEPARATE
    if is_command():
        raise SystemExit(f"hixl: {problem}\nfix: {fix}")
    raise ImportError(f"{problem}; {fix}", name="hixl", path=str(path))


def find_hidden_package() -> Conflict | None:
    """Look for another `hixl` that cannot be imported, because this project's comes first."""
    for path in _modules_in(_OWN_FOLDER):
        problem = f"this project's files have overwritten {_OTHER}, and {path} is left of it"
        return Conflict(problem, _REINSTALL)
    for folder in map(Path, sys.path):
        for path in (*_modules_in(folder / "hixl", "__init__"), *_modules_in(folder)):
            if not _is_own(path):
                return Conflict(f"this project's package hides {_OTHER}: {path}", _SEPARATE)
    return None


def _modules_in(folder: Path, name: str = "hixl") -> list[Path]:
    paths = (folder / f"{name}{suffix}" for suffix in all_suffixes())
    return [path for path in paths if os.path.isfile(path)]


def _is_own(path: Path) -> bool:
    """Whether this file starts any copy of this project's package, such as another checkout."""
    try:
        return path.name == "__init__.py" and b"from hixl.errors import" in path.read_bytes()
    except OSError:  # for example in a zip file, where it cannot be checked
        return True
