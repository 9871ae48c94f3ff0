"""A real Ray cluster of two nodes, on a loopback of its own."""

import subprocess
import sys
import tempfile

import pytest

from tests.support import ROOT, isolated, script

DRIVER = """
    import os, psutil, re, signal, subprocess, sys, time
    import ray, hixl, launcher, collectives, numpy as np
    from ray.cluster_utils import Cluster
    from ray.util import placement_group_table
    from tests.support import HIXL, ROOT, caught, eventually

    def place(fail=False):
        comm = collectives.init()
        if fail and comm.rank == 2:
            raise OSError("the cause")
        total = comm.all_reduce(np.ones(1))[0]
        return total, "".join(comm.path_to(peer)[0] for peer in range(comm.size))

    folder = sys.argv[1]
    options = {"num_cpus": 2, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    head = {**options, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.add_node(**options)

    open(f"{folder}/job.py", "w").write(
        "import collectives, sys; c = collectives.init(); print(c.all_gather_values(c.rank))\\n"
        "c.barrier(); sys.exit(3 * (c.rank == 1))"
    )
    _, *words = re.search("hixl run .*--ray.*", (ROOT / "docs/clusters.md").read_text())[0].split()
    env = {**os.environ, "RAY_ADDRESS": cluster.address}
    done = subprocess.run([HIXL, *words], capture_output=True, text=True, cwd=folder, env=env)
    assert sorted(done.stdout.splitlines()) == [f"[{r}] [0, 1, 2, 3]" for r in range(4)], done
    assert done.returncode == 3 and done.stderr.count("the first to fail was rank 1") == 1, done
    assert sorted(os.listdir(f"{folder}/out")) == [f"rank{r}.trace" for r in range(4)]

    open(f"{folder}/slow.py", "w").write(
        "import collectives, os, time; c = collectives.init(); c.barrier(); c.timeout_s = 4\\n"
        "print(os.getpid())\\n"
        "while c.rank and not os.path.exists('go'): time.sleep(0.01)\\n"
        "c.barrier()"
    )
    command = [HIXL, "run", "-n", "2", "--ray", "auto", "--no-prefix", "slow.py"]
    with subprocess.Popen(command, stdout=-1, cwd=folder, env=env, process_group=0) as job:
        paused = [job.pid, *(int(job.stdout.readline()) for _ in range(2))]
        job.send_signal(signal.SIGTSTP)
        eventually(lambda: {psutil.Process(pid).status() for pid in paused} == {"stopped"})
        time.sleep(4)
        open(f"{folder}/go", "w").close()
        job.send_signal(signal.SIGCONT)
    assert job.returncode == 0

    ray.init(cluster.address)
    assert launcher.spawn(place, [2, 1], ray="auto") == [(3, "ssz"), (3, "ssz"), (3, "zzs")]
    assert str(caught(launcher.spawn, place, 3, args=[True], ray="auto")) == "the cause"
    full = caught(launcher.spawn, place, 5, ray="auto", env={"HIXL_CONNECT_TIMEOUT": "1"})
    assert isinstance(full, hixl.WaitTimeoutError) and "no room for 5 ranks" in str(full), full
    eventually(lambda: ray.available_resources().get("CPU") == 4)
    assert [group["state"] for group in placement_group_table().values()] == ["REMOVED"] * 5
    ray.shutdown()
    cluster.shutdown()
"""


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_ranks_are_actors_in_a_placement_group(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # makes Ray use only loopback
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with tempfile.TemporaryDirectory() as temporary:  # Ray's socket paths must be short
        monkeypatch.setenv("RAY_TMPDIR", temporary)
        monkeypatch.setenv("HOME", temporary)
        command = [*isolated(), sys.executable, script(tmp_path, DRIVER), tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
