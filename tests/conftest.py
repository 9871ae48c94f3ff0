import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support import HOST_IPS, OtherProcess, needs

# Before NumPy loads. Two tests run at once, and their threads would only spin against each other.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_collection_modifyitems(items):
    """The longest tests go early, or one worker would be left with them at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_project.py", "test_docs.py"))


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """No test sees the user's settings or secret, and no wait in one lasts long."""
    for name in [name for name in os.environ if name.startswith(("HIXL_", "HCCL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HIXL_TIMEOUT", "60")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HIXL_TUNING", "off")
    monkeypatch.setenv("HIXL_KERNEL_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))


@pytest.fixture
def start_process():
    with ExitStack() as stack:

        def start(*within, **env):
            process = stack.enter_context(OtherProcess(within, **env))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and to nothing else, as prefixes of commands."""
    names = [f"hixl-{secrets.token_hex(4)}" for _ in range(2)]

    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    with ExitStack() as stack:
        for name in names:
            made = (
                shutil.which("ip") and subprocess.run(["ip", "netns", "add", name]).returncode == 0
            )
            needs(made, "network namespaces need root and iproute2")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer cable netns {names[1]}")
        for name, address in zip(names, HOST_IPS, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
