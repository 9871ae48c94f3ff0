import os
import shutil
import subprocess
import sys

from tests.assumptions import confine
from tests.support import needs

UNSHARE = ["unshare", "--mount", "--propagation", "private"]


def test_all_works_for_an_ordinary_user_with_a_small_dev_shm_and_no_process_vm(tmp_path):
    may = os.geteuid() == 0 and shutil.which("unshare") and not subprocess.call([*UNSHARE, "true"])
    needs(may, "this needs root, unshare and the right to make a mount namespace")
    (home := tmp_path / "home").mkdir()
    program = [sys.executable, "-m", "tests.assumptions.confined"]
    command = [*UNSHARE, sys.executable, confine.__file__, home, *program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "[('slow_rank', 1)]" in done.stdout
    assert "over ZeroMQ, which is slower (process_vm_readv: Operation not" in done.stderr
