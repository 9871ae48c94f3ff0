"""Prepares stacks for a dump. They show the program and its libraries, but not hixl itself."""

import traceback
from pathlib import Path

import numpy as np

from hixl.base.arrays import Array
from hixl.trace.records import SAMPLE, Frame

_OWN_FOLDERS = tuple(
    f"{Path(__file__).parents[2] / package}/"
    for package in ("hixl", "collectives", "kvpool", "launcher")
)


def stack_of(error: BaseException) -> list[Frame]:
    """Return the frames of the traceback, the innermost first, and as many as a sample holds."""
    stack = [
        Frame(frame.f_code.co_qualname, frame.f_code.co_filename, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(_OWN_FOLDERS)
    ]
    return stack[::-1][: SAMPLE["stack"].shape[0]]


def without_own_frames(
    samples: Array, frames: Array, symbols: list[str]
) -> tuple[Array, Array, tuple[str, ...]]:
    """Remove hixl's frames, and all that no sample refers to. Changes `samples` in place."""
    is_own = np.array([each.startswith(_OWN_FOLDERS) for each in symbols], bool)
    is_kept = np.bincount(samples["stack"].ravel(), minlength=len(frames) + 1) > 0
    is_kept &= np.append(False, ~is_own[frames["file"]])
    stacks = (np.cumsum(is_kept) * is_kept)[samples["stack"]]
    samples["stack"] = np.take_along_axis(stacks, np.argsort(stacks == 0, kind="stable"), axis=1)

    frames = frames[is_kept[1:]]
    used = np.union1d(frames["function"], frames["file"])
    for name in ("function", "file"):
        frames[name] = np.searchsorted(used, frames[name])
    return samples, frames, tuple(symbols[index] for index in used)
