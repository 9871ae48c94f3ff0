"""The folders of the native core include each other in one direction only."""

import re

from tests.support import ROOT

NATIVE = ROOT / "hixl/native"
# A file may include from its own folder, and from the folders of earlier layers.
LAYERS = ["base", "kernels trace", "transport", "streams engine collectives weights", "moe pool"]
LAYER_OF = {folder: index for index, layer in enumerate(LAYERS) for folder in layer.split()}


def test_includes_run_one_way():
    files = list(NATIVE.glob("*/*.?pp"))
    assert {file.parent.name for file in files} == LAYER_OF.keys()
    for file in files:
        own = file.parent.name
        for folder in re.findall(r'^#include "([^/"]*)', file.read_text(), re.MULTILINE):
            assert folder == own or LAYER_OF[folder] < LAYER_OF[own], f"{file} includes {folder}"
