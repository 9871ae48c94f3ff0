"""How a command ends after an error: one line on stderr, and an exit status that is no result."""

import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import click

from hixl.base.shortage import find_shortage
from hixl.errors import DeviceMemoryError, HixlError, UsageError
from launcher.loading import NOT_DONE_STATUS
from launcher.output import describe_write_error

# Code that writes a file turns these into a `UsageError` that names it.
_WRITE_ERRORS = errno.EBADF, errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def exit_after(command: Callable[[], int | None]) -> NoReturn:
    """Run `command`, and exit with the status that it returns, or with that of its error."""
    try:
        _fill_closed_streams()
        try:
            status = command()
        finally:
            sys.stdout.flush()
    except BaseException as error:
        status = _report(error)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                stream.close()  # or Python would try again, and exit with status 120
    sys.exit(status)


def _fill_closed_streams() -> None:
    """Otherwise the next socket would get the number of stdout or stderr, and their output."""
    for fd, name, mode in (0, "stdin", "r"), (1, "stdout", "w"), (2, "stderr", "w"):
        if getattr(sys, name) is None:
            # A write to stdout must fail, so that nobody takes the missing output for a result.
            opened = os.open(os.devnull, os.O_RDONLY if fd == 1 else os.O_RDWR)
            os.set_inheritable(opened, True)
            stream = open(opened, mode)  # noqa: SIM115
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)


def _report(error: BaseException) -> int | None:
    original = error.__context__ if isinstance(error, SystemExit) else error  # as rich exits
    if isinstance(original, BrokenPipeError):
        return 128 + signal.SIGPIPE  # the reader has all that it wants, as with `| head`
    if isinstance(error, SystemExit):
        raise error
    if isinstance(error, click.Abort | KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, click.ClickException):
        with suppress(OSError):
            error.show()
        return error.exit_code
    message, status = explain(error)
    with suppress(OSError):
        click.echo(f"hixl: {message}", err=True)
    return status


def explain(error: BaseException) -> tuple[str, int]:
    """Return the message for an error, and the exit status."""
    shortage, text = find_shortage(error), str(error).strip()
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS and error.filename is None:
        return describe_write_error("the output", error), NOT_DONE_STATUS
    if isinstance(error, DeviceMemoryError):
        return text, NOT_DONE_STATUS
    if shortage is not None:
        what_failed, colon, _ = text.partition("\n")[0].partition(": ")
        is_ours = colon and isinstance(error, HixlError)
        return f"{what_failed}: {shortage}" if is_ours else shortage, NOT_DONE_STATUS
    if isinstance(error, HixlError):
        return text, 2 if isinstance(error, UsageError) else 1
    trace = "".join(traceback.format_exception(error)).strip()
    return f"unexpected error\n{trace}", NOT_DONE_STATUS
