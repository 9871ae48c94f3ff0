"""Parses and formats sizes in bytes."""

import re

from hixl.errors import UsageError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {None: 1, "K": KiB, "M": MiB, "G": GiB, "T": 1024 * GiB}


def parse_bytes(text: str) -> int:
    """Read `4096`, `64K`, `1.5GB` or `2 GiB`. Every suffix is a power of 1,024."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise UsageError(f"{text!r} is not a size such as 4096, 64K or 2G")
    number, prefix = match.groups()
    return int(float(number) * _UNITS[prefix])


def format_bytes(nbytes: int) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.4g} {name}"
    return f"{nbytes} B"
