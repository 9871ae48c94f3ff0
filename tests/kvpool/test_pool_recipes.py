"""The systemd unit and the container recipe in the manual, as far as they run without either."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests.kvpool.test_tenants import folder  # noqa: F401
from tests.support import HIXL, ROOT, needs

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/pool-deployment.md").read_text()
CONTAINER = ["unshare", "--net", "--pid", "--ipc", "--mount", "--mount-proc", "--kill-child"]


def find(pattern, text):
    return re.search(pattern, text, re.DOTALL)[1]


@pytest.mark.parametrize("recipe", ["systemd", "container"])
def test_the_pool_starts_serves_an_engine_and_stops(folder, start_process, recipe):  # noqa: F811
    has_namespaces = os.geteuid() == 0 and subprocess.run([*CONTAINER, "true"]).returncode == 0
    needs(has_namespaces and shutil.which("systemd-analyze"), "this needs root and systemd-analyze")
    changes = {"/opt/hixl/bin/hixl": HIXL, "/run/hixl": folder, "/var/cache/hixl": folder / "disk"}
    page = PAGE
    for old, new in {**changes, "32G": "8M", "--user vllm": "--user 1000", "\\\n": ""}.items():
        page = page.replace(old, str(new))

    if recipe == "systemd":
        (unit := folder / "hixl-pool.service").write_text(find("```ini\n(.*?)```", page))
        checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True)
        assert checked.returncode == 0 and b"hixl-pool" not in checked.stderr, checked.stderr
        serve = shlex.split(find("ExecStart=(.*?)\n", page))
        check = shlex.split(find("ExecStartPost=(.*?)\n", page))
    else:
        serve = (
            json.loads(find("ENTRYPOINT (.*?)\n", page)) + find("command: (.*?)\n", page).split()
        )
        serve[0], check = HIXL, [HIXL, *find("test: hixl (.*?)\n", page).split()]

    with ExitStack() as stack:
        with_loopback = [*CONTAINER, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        server = subprocess.Popen([*with_loopback, *serve], stdout=subprocess.PIPE)
        stack.enter_context(server), stack.callback(server.kill)
        assert b"pool at" in server.stdout.readline()
        assert b"8 MiB" in subprocess.check_output(check, timeout=60)
        engine = start_process(*CONTAINER)
        engine.run(f"""
            from tests.kvpool.test_pool import get, put
            from kvpool import connect
            assert os.system("mount --bind -o ro {folder} {folder}") == 0
            os.setuid(1000)
            client = connect("{folder}/pool.sock")
        """)
        assert engine("put(client, ['a']) + get(client, ['a'])") == [True, True]
        psutil.Process(server.pid).children()[0].send_signal(signal.SIGTERM)
        assert server.wait(60) == 0 and engine("get(client, ['a'])") == [False]
