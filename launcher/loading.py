"""Errors while the `hixl` command is still importing its modules. This imports none of them."""

import signal
import sys
from pathlib import Path
from types import TracebackType
from typing import NoReturn

NOT_DONE_STATUS = 125  # as in `timeout`, `env` and `docker run`: the command itself has failed


def is_command() -> bool:
    """Whether this process is the `hixl` command, and not a program that imports `launcher`."""
    program = Path(sys.argv[0]).name  # "-m" while Python imports the package of `python -m`
    return program == "hixl" or (program == "-m" and "launcher" in sys.orig_argv)


def report_load_error(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> NoReturn:
    """A `sys.excepthook`. Python's own would exit with status 1, which some commands use."""
    if isinstance(error, KeyboardInterrupt):  # also OpenBLAS's way to stop if it gets no thread
        sys.exit(128 + signal.SIGINT)
    try:
        cause = str(error).strip().rpartition("\n")[2] or kind.__name__
        print(f"hixl: cannot load its libraries: {cause}", file=sys.stderr)
    finally:
        sys.exit(NOT_DONE_STATUS)
