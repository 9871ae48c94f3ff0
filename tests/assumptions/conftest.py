import re
import sys
from unittest.mock import MagicMock

import pytest

from tests.support import ROOT

VLLM_USERS = "kvpool.vllm", "hixl.weights.vllm"


@pytest.fixture
def vllm(monkeypatch):
    """One mock in place of each module of vLLM that hixl imports."""
    mock, folders = MagicMock(), (ROOT / name.replace(".", "/") for name in VLLM_USERS)
    mock.WeightTransferEngine = object
    source = "".join(path.read_text() for folder in folders for path in folder.glob("*.py"))
    for name in "vllm", *re.findall(r"^from (vllm\S*) import", source, re.MULTILINE):
        monkeypatch.setitem(sys.modules, name, mock)
    yield mock
    for name in [name for name in sys.modules if name.startswith(VLLM_USERS)]:
        del sys.modules[name]
