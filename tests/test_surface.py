"""The public surface is a promise, so it changes only on purpose."""

import difflib
import re

from tests.support import ROOT
from tests.surface import KEPT, PACKAGES, describe


def test_the_public_surface_is_the_kept_one():
    kept, now = KEPT.read_text().splitlines(), describe().splitlines()
    change = "\n".join(difflib.unified_diff(kept, now, "kept", "now", lineterm=""))
    assert not change, f"{change}\nIf this is meant, run `python -m tests.surface`."


def test_only_the_settings_read_a_variable():
    """Or the surface would lack it. A spawned rank reads its number before it has loaded hixl."""
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    reading = re.compile(r"os\.(environ\[|environ\.get|getenv)")
    readers = [str(path.relative_to(ROOT)) for path in sources if reading.search(path.read_text())]
    assert readers == ["launcher/spawned.py"]
