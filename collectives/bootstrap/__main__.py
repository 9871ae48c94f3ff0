"""A coordinator in a process of its own, for ranks that no hixl launcher started.

It outlives the rank that started it, so that the others can still be told what became of that one,
and ends with the last of them.
"""

import select
import signal
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.discovery import DOOR, Admission, Trouble, door_name
from collectives.bootstrap.messages import InUseError
from hixl.base.settings import Settings
from hixl.errors import UsageError
from hixl.transport import unix
from hixl.transport.addresses import Address

_POLL_S = 0.02


def main() -> None:
    """Standard input is a socket, which brings the terms and takes the answer."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the ranks will want to tell each other
    with socket.socket(fileno=0) as starter, ExitStack() as stack:
        starter.setblocking(True)  # the starter's default timeout may have made it otherwise
        terms: Admission = DOOR.decode(starter.recv(4096))
        settings = replace(Settings.from_environment(), secret=terms.secret)
        doors = []
        try:
            coordinator = Coordinator(Address(terms.ip, terms.port), settings)
            stack.enter_context(closing(coordinator))
            if terms.num_visitors:
                doors.append(stack.enter_context(_open_door(terms.door)))
        except UsageError as error:
            starter.send(DOOR.encode(Trouble(str(error), isinstance(error, InUseError))))
            return
        admission = DOOR.encode(terms._replace(port=coordinator.address.port))
        starter.send(admission)

        watched, num_awaited = [starter, *doors], terms.num_visitors
        while starter in watched or not coordinator.all_have_left():
            for ready in select.select(watched, [], [], None if starter in watched else _POLL_S)[0]:
                if ready is starter:
                    watched.remove(starter)
                    continue
                with suppress(OSError):
                    if visitor := unix.accept(ready):
                        with visitor:
                            if not (num_awaited := num_awaited - 1):
                                watched.remove(ready)
                                ready.close()
                            visitor.send(admission)


def _open_door(job: str) -> socket.socket:
    try:
        return unix.listen(door_name(job))
    except OSError as error:
        raise InUseError(
            f"another job here has the same name or MASTER_PORT ({error.strerror})"
        ) from None


main()
