"""Recover a profiler trace that is not valid JSON.

Kineto writes names without escaping them, so one quote, backslash or control character in the name
of a Python frame spoils the whole file. Only the few events that diagnosis uses are parsed here.
"""

import json
import re
from typing import Any

from hixl.errors import UsageError

_EVENT = re.compile(r'\{\s*+"ph":\s*+"(\w)"(?:,\s*+"cat":\s*+"\w*+",\s*+"name":\s*+"([^"\n]*+))?')
_NO_VALUE = re.compile(r'(?<=": )(?:undefined)?(?=\s*+[,}])')  # as for a group's description
_RANKS = re.compile(r'"distributedInfo":\s*+(\{.{0,500})', re.DOTALL)
_NUMBER = r'"{}":\s*+(\d{{1,19}})'
_END = re.compile(r'"traceName"|\]\s*+\}\s*+$')


def recover(text: str, wanted: re.Pattern[str]) -> tuple[dict[str, Any], bool]:
    """Return a document of the events whose names match, and whether the file has its end."""
    decoder, events = json.JSONDecoder(strict=False), []
    starts = _EVENT.finditer(text)
    this, is_whole = next(starts, None), False
    while this is not None:
        following = next(starts, None)
        if following is None:
            is_whole = bool(_END.search(text, this.start()))
        if this[1] == "X" and wanted.match(this[2] or "") and (following or is_whole):
            piece = text[this.start() : following.start() if following else None]
            try:
                events.append(decoder.raw_decode(_NO_VALUE.sub("null", piece))[0])
            except (ValueError, RecursionError):
                line = text.count("\n", 0, this.start()) + 1
                raise UsageError(f"line {line}: the event {this[2][:50]!r} is damaged") from None
        this = following
    about = match[1] if (match := _RANKS.search(text)) else ""
    document = {"traceEvents": events, "distributedInfo": _numbers(about, "rank", "world_size")}
    return document | _numbers(text, "baseTimeNanoseconds"), is_whole


def _numbers(text: str, *keys: str) -> dict[str, int]:
    return {key: int(x[1]) for key in keys if (x := re.search(_NUMBER.format(key), text))}
