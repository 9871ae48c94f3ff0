"""Records where in the program's order a callback is attached to one of PyTorch's futures.

On a rank where the future is complete, the callback runs at once. On the others it runs at the
place of `get_future()`. If the program has called a collective between the two, the ranks would
order the callback's collectives differently, so the core refuses them.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from hixl._native import Steps, call_or_sleep_at_exit

_watched: list[Steps] = []  # of each open process group


def watch(steps: Steps) -> None:
    _install()
    _watched.append(steps)


def forget(steps: Steps) -> None:
    _watched.remove(steps)


@cache
def _install() -> None:
    future_type = torch._C.Future  # noqa: SLF001  (what `get_future` returns has no public name)
    for name in ("then", "add_done_callback"):
        setattr(future_type, name, _recording_places(getattr(future_type, name)))


def _recording_places(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def attach(future: Any, callback: Callable[[Any], Any]) -> Any:
        places = [(steps, steps.place()) for steps in _watched.copy()]

        def run(completed: Any) -> Any:
            for steps, place in places:
                steps.note_attached_at(place)
            return call_or_sleep_at_exit(callback, completed)

        return original(future, run if callable(callback) else callback)

    return attach
