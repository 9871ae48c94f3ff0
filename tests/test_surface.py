"""The public surface is a promise, so it changes only on purpose."""

import difflib

from tests.surface import KEPT, describe


def test_the_public_surface_is_the_kept_one():
    kept, now = KEPT.read_text().splitlines(), describe().splitlines()
    change = "\n".join(difflib.unified_diff(kept, now, "kept", "now", lineterm=""))
    assert not change, f"{change}\nIf this is meant, run `python -m tests.surface`."
