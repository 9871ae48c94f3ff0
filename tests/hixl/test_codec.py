from typing import NamedTuple

import msgpack
import pytest

from hixl import UsageError
from hixl.base.codec import Codec, DecodeError
from hixl.base.settings import Settings


class Sample(NamedTuple):
    name: str
    ranks: tuple[int, ...]


CODEC = Codec(Sample)


@pytest.mark.parametrize(
    "value",
    [7, [], [2, 0, "a", []], [1, 1, "a", []], [1, -1, "a", []], [1, 0, "a"], [1, 0, b"a", []],
     [1, 0, "a", [True]], [1, 0, [], []], {"a": 1, "b": 2}],
)  # fmt: skip
def test_a_message_off_its_schema_is_refused(value):
    with pytest.raises(DecodeError):
        CODEC.decode(msgpack.packb(value))


def test_settings_survive_the_environment():
    settings = Settings(device_memory=3 << 29, strict_order=True, rank=3, secret="s")
    assert Settings.from_environment(settings.to_environment()) == settings
    assert Settings.from_environment({"HIXL_DEVICE_MEMORY": "1.5 GiB"}).device_memory == 3 << 29


@pytest.mark.parametrize("name", ["HIXL_TIMEOUT", "HIXL_DEVICE_MEMORY", "HIXL_TRANSPORT", "RANK"])
def test_a_bad_setting_is_named(name):
    with pytest.raises(UsageError, match=f"{name}: '-1'"):
        Settings.from_environment({name: "-1"})
