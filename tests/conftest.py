import os

import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """No test sees the user's settings or secret, and no wait in one lasts long."""
    for name in [name for name in os.environ if name.startswith("HIXL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HIXL_TIMEOUT", "60")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
