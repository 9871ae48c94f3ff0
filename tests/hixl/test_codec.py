from typing import NamedTuple

import msgpack
import numpy as np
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
    [7, [], [1, "Sample", ["a", []]], [2, "Other", ["a", []]], [2, "Sample", ["a"]],
     [2, "Sample", [b"a", []]], [2, "Sample", ["a", [True]]], [2, "Sample", [[], []]], {"a": 1}],
)  # fmt: skip
def test_a_message_off_its_schema_is_refused(value):
    with pytest.raises(DecodeError):
        CODEC.decode(msgpack.packb(value))


def test_a_value_keeps_its_type_and_subclasses_of_str_count_as_text():
    assert CODEC.decode(msgpack.packb([2, "Sample", ["a", [1]]])) == Sample("a", (1,))
    assert type(CODEC.decode(CODEC.encode(Sample(np.str_("a"), ()))).name) is str


def test_settings_survive_the_environment():
    settings = Settings(device_memory=3 << 29, strict_order=True, rank=3, secret="s")
    assert Settings.from_environment(settings.to_environment()) == settings
    assert Settings.from_environment({"HIXL_DEVICE_MEMORY": "1.5 GiB"}).device_memory == 3 << 29


@pytest.mark.parametrize("name", ["HIXL_TIMEOUT", "HIXL_DEVICE_MEMORY", "HIXL_TRANSPORT", "RANK"])
def test_a_bad_setting_is_named(name):
    with pytest.raises(UsageError, match=f"{name}: '-1'"):
        Settings.from_environment({name: "-1"})
