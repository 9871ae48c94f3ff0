import pytest

import hixl
from hixl.weights.manifest import Manifest

SOUND = Manifest("weights", 1, 1, 256, ("a",), ("<f4",), ((2,),), (0,))


@pytest.mark.parametrize(
    "damage", [{"dtypes": ("9f4",)}, {"shapes": ((-1,),)}, {"offsets": (2**64 - 1,)}], ids=str
)
def test_a_damaged_manifest_gives_no_view(damage):
    assert SOUND.views(bytes(256), 0)["a"].shape == (2,)
    with pytest.raises(hixl.HixlError, match="damaged"):
        SOUND._replace(**damage).views(bytes(256), 0)
