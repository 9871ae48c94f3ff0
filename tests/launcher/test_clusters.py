"""Ranks that other launchers start, and HCCL's environment variables."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from hixl import UsageError
from hixl.base.settings import Settings
from hixl.transport.addresses import host_ip
from launcher import spawn
from tests.support import (
    HIXL,
    HOST_IPS,
    ROOT,
    eventually,
    hixl,
    is_gone,
    isolated,
    needs,
    reserved_port,
    script,
)

BIN = Path(sys.executable).parent
JOB = """
    import collectives, hixl, json, numpy as np, os, psutil, sys, time
    comm = collectives.init()
    total = comm.all_reduce(np.full(100_000, comm.rank + 1))[-1].item()
    paths = "".join(comm.path_to(peer)[0] for peer in range(comm.size))
    children = [child.pid for child in psutil.Process().children()]
    if comm.rank:  # the other ranks keep running after rank 0 has ended
        time.sleep(0.5)
        comm.subgroup(range(1, comm.size)).barrier()
    report = json.dumps([comm.rank, hixl.current_device().id, total, paths, children])
    os.write(1, report.encode() + b"\\n")
"""


def reports(*outputs):
    lines = [line for each in outputs for line in each.splitlines() if line.startswith("[")]
    return sorted(map(json.loads, lines))


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun", "mpiexec.hydra"])
def test_a_job_runs_unchanged_and_leaves_dumps(tmp_path, launcher):
    job = script(tmp_path, JOB)
    command = {
        "torchrun": [
            "--nproc-per-node=3",
            "--master-addr=127.0.0.1",
            "--local-addr=127.0.0.1",
            job,
        ],
        "mpirun": ["-n", "3", "--allow-run-as-root", "--oversubscribe", sys.executable, job],
        "mpiexec.hydra": ["-n", "3", sys.executable, job],
    }[launcher]
    needs(program := shutil.which(launcher, path=f"{BIN}:{os.defpath}"), f"this needs {launcher}")
    env = {**os.environ, "HIXL_TRACE": str(tmp_path / "out")}
    done = subprocess.run([*isolated(), program, *command], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ranks, devices, totals, paths, _ = zip(*reports(done.stdout), strict=True)
    assert (ranks, {*devices}, {*totals}, {*paths}) == ((0, 1, 2), {0, 1, 2}, {6}, {"sss"})
    assert "3 ranks" in hixl("diagnose", tmp_path / "out").stdout
    assert not (tmp_path / "config").exists()  # a job on one host creates no secret file


@pytest.mark.slow
def test_two_jobs_of_mpich_on_one_host_stay_apart(tmp_path):
    needs(shutil.which("mpiexec.hydra"), "this needs MPICH")
    source = """
        import collectives, os, sys, time
        time.sleep(2 * (os.environ["PMI_RANK"] == sys.argv[1]))  # each job has one rank waiting
        assert collectives.init().all_gather_values(sys.argv[1]) == [sys.argv[1]] * 2
    """
    job = f"mpiexec.hydra -n 2 {sys.executable} {script(tmp_path, source)}"
    subprocess.run([*isolated(), "sh", "-c", f"{job} 0 & {job} 1 && wait $!"], check=True)


def start_all(stack, commands_and_settings, stdin=None):
    processes = []
    for command, env in commands_and_settings:
        options = {"env": {**os.environ, **env}, "stdout": -1, "stderr": -1, "text": True}
        processes.append(
            stack.enter_context(subprocess.Popen(command, stdin=stdin, cwd=ROOT, **options))
        )
        stack.callback(processes[-1].kill)
    return processes


def outputs(processes):
    printed = [each.communicate(timeout=150) for each in processes]
    assert [each.returncode for each in processes] == [0] * len(processes), printed
    return [out for out, _ in printed]


def slurm(rank, nodes="n[07-08]", **more):
    return {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank % 2),
        "SLURM_STEP_NODELIST": nodes,
        **more,
    }


def test_slurms_variables_on_one_node_and_the_coordinator_ends_with_the_job(tmp_path):
    command = [sys.executable, script(tmp_path, JOB)]
    with ExitStack() as stack:
        env = {"SLURM_STEP_NUM_NODES": "1", "WORLD_SIZE": "3"}  # as batch scripts export it
        ranks = start_all(stack, [(command, slurm(r, **env)) for r in range(3)])
        found = reports(*outputs(ranks))
    assert [each[:4] for each in found] == [[0, 0, 6, "sss"], [1, 1, 6, "sss"], [2, 0, 6, "sss"]]
    (coordinator,) = found[0][4]
    eventually(lambda: is_gone(coordinator))


@pytest.mark.parametrize("is_one_host", [True, False])
@pytest.mark.slow
def test_ranks_may_run_one_program_after_another_and_a_ranks_exit_is_seen_despite_its_child(
    tmp_path, is_one_host
):
    source = """
        import collectives, hixl, os, sys, time
        comm = collectives.init()
        if sys.argv[1] == "first":
            time.sleep(comm.rank == 0)
        elif comm.rank == 0:
            if os.fork() == 0:
                os.close(1), os.close(2), sys.stdin.read()
            os._exit(0)
        else:
            try:
                comm.barrier()
            except hixl.PeerLostError as error:
                print(error.ranks)
    """
    job = f"{sys.executable} {script(tmp_path, source)}"
    with ExitStack() as stack:
        port = stack.enter_context(reserved_port()).getsockname()[1]
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(port)}
        env |= {} if is_one_host else {"HIXL_RENDEZVOUS": f"127.0.0.1:{port}"}
        command = ["sh", "-c", f"{job} first && {job} second"]
        ranks = start_all(stack, [(command, {**env, "RANK": str(rank)}) for rank in range(2)], -1)
        assert outputs(ranks[1:]) == ["(0,)\n"]


def named(hosts, index):
    return [*hosts[index], "unshare", "--uts", "sh", "-c", f'hostname host{index}; exec "$@"', "sh"]


def test_slurms_ranks_on_two_nodes_are_grouped_by_host(hosts, tmp_path):
    command, env = [sys.executable, script(tmp_path, JOB)], {"SLURM_STEP_NUM_NODES": "2"}
    env["HCCL_SOCKET_IFNAME"], nodes = "=cable", "192.0.2.[1-2]"
    with ExitStack() as stack:
        ranks = [([*named(hosts, r // 2), *command], slurm(r, nodes, **env)) for r in range(3)]
        found = reports(*outputs(start_all(stack, ranks)))
    assert [each[2:4] for each in found] == [[6, "ssz"], [6, "ssz"], [6, "zzs"]]


def test_an_interface_that_one_host_lacks_fails_all_ranks_with_the_reason(hosts, tmp_path):
    command, names = [sys.executable, script(tmp_path, JOB)], ["cable", "cable", "absent"]
    with ExitStack() as stack:
        ranks = [
            ([*named(hosts, r // 2), *command], slurm(r, HOST_IPS[0], HIXL_INTERFACE=names[r]))
            for r in range(3)
        ]
        for rank in start_all(stack, ranks):
            assert (
                "no interface that has an address matches 'absent'"
                in rank.communicate(timeout=60)[1]
            )


@pytest.mark.slow
def test_pytorchs_ranks_on_two_hosts(hosts, tmp_path):
    source = """
        import torch, torch.distributed as dist
        from collectives.torch import communicator_of
        dist.init_process_group("hixl")
        dist.all_reduce(total := torch.ones(1))
        print(total.item(), communicator_of().path_to(1 - dist.get_rank()))
    """
    command = [sys.executable, script(tmp_path, source)]
    env = {"MASTER_ADDR": HOST_IPS[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        ranks = [([*named(hosts, r), *command], {**env, "RANK": str(r)}) for r in range(2)]
        assert outputs(start_all(stack, ranks)) == ["2.0 zmq\n"] * 2


def test_other_launchers_variables_are_read_innermost_first():
    def place(**environment):
        settings = Settings.from_environment(environment)
        return (
            settings.launcher,
            settings.rank,
            settings.world_size,
            settings.rendezvous.split(":")[0],
        )

    two = slurm(2, "rack[1-2]-gpu[007-012,020],login", SLURM_STEP_NUM_NODES="2")
    assert place(**two) == ("Slurm", 2, 3, "rack1-gpu007")
    mpi = {"OMPI_COMM_WORLD_RANK": "4", "OMPI_COMM_WORLD_SIZE": "8", "PMIX_NAMESPACE": "x"}
    assert place(**two, **mpi) == ("mpirun", 4, 8, "rack1-gpu007")
    assert place(**two, RANK="5", WORLD_SIZE="6", MASTER_ADDR="a") == ("torchrun", 5, 6, "a")
    assert place(SLURM_PROCID="0", SLURM_NTASKS="8") == ("", 0, 1, "")  # a batch script
    assert not Settings.from_environment(mpi).job  # several hosts, and no rendezvous address

    for exported in ({"WORLD_SIZE": "16"}, {"RANK": "0"}):
        assert place(**two, **exported) == ("Slurm", 2, 3, "rack1-gpu007")
        assert place(**mpi, **exported) == ("mpirun", 4, 8, "")
    pmi = {"PMI_RANK": "2", "PMI_SIZE": "3"}
    assert place(**two, **pmi)[0] == "Slurm"  # srun --mpi=pmi2
    assert place(**pmi) == ("mpiexec", 2, 3, "")
    hydra = {"PMI_RANK": "5", "PMI_SIZE": "6", "MPI_LOCALNRANKS": "2"}
    assert place(**two, **hydra) == ("mpiexec", 5, 6, "rack1-gpu007")
    assert not Settings.from_environment(hydra | {"MASTER_ADDR": "a"}).job  # which of a's jobs?


def test_a_size_without_a_rank_is_refused(start_process):
    process = start_process(WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="29500")
    assert process("__import__('collectives').init()") == "UsageError"
    assert process("last_error") == "WORLD_SIZE is 2, but RANK is not set"


def test_a_rank_without_a_size_is_refused(start_process):
    process = start_process(PMI_ID="1", PMI_PORT="localhost:1")
    assert process("__import__('collectives').init()") == "UsageError"
    assert "-pmi-port" in process("last_error")


def test_our_variables_override_hccls():
    hccl = {"HCCL_EXEC_TIMEOUT": "7", "HCCL_CONNECT_TIMEOUT": "9", "HCCL_DETERMINISTIC": "strict"}
    hccl |= {"HCCL_IF_IP": "127.0.0.2", "HCCL_SOCKET_IFNAME": "^docker"}
    ours = {"HIXL_TIMEOUT": "3", "HIXL_STRICT_ORDER": "0", "HIXL_INTERFACE": "=lo"}
    for environment, wanted in (
        (hccl, (7, 9, True, "127.0.0.2")),
        (hccl | ours, (3, 3, False, "127.0.0.1")),
    ):
        s = Settings.from_environment(environment)
        assert (s.timeout_s, s.join_timeout_s, s.strict_order, host_ip(s, None)) == wanted
    assert Settings.from_environment({"HCCL_EXEC_TIMEOUT": "0"}).timeout_s > 1e8
    with pytest.raises(UsageError, match="HCCL_DETERMINISTIC: 'yes'"):
        Settings.from_environment({"HCCL_DETERMINISTIC": "yes"})
    with pytest.raises(UsageError, match=r"HCCL_SOCKET_IFNAME: no interface .* up: .*lo"):
        host_ip(Settings.from_environment({"HCCL_SOCKET_IFNAME": "=l"}), None)


def test_values_are_read_as_env_files_and_people_write_them():
    clean = {"HIXL_TRANSPORT": "zmq", "HIXL_ENCRYPT": "false", "HIXL_RENDEZVOUS": "a:1"}
    clean |= {"HIXL_SECRET": "sixteen characters", "HIXL_TRACE": "out", "HIXL_TUNING": "off"}
    typed = {name: f" {value}\r" for name, value in clean.items()} | {"HIXL_TRANSPORT": "ZMQ"}
    assert Settings.from_environment(typed) == Settings.from_environment(clean)
    assert host_ip(Settings(interface="=absent, lo"), None) == "127.0.0.1"


def listen_and_wait(late_for):
    import time

    import collectives

    time.sleep(30 * (os.environ["RANK"] == "1" and late_for == "set-up"))
    comm = collectives.init()
    listeners = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listeners} == {"127.0.0.2"}
    time.sleep(30 * comm.rank)
    comm.barrier()


@pytest.mark.parametrize(("late_for", "limits"), [("set-up", (1, 0)), ("barrier", (60, 1))])
@pytest.mark.slow
def test_hccls_limits_and_address_take_effect(monkeypatch, late_for, limits):
    monkeypatch.delenv("HIXL_TIMEOUT")
    env = dict(zip(("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"), map(str, limits), strict=True))
    with pytest.raises(TimeoutError, match=f"{late_for} .* after 1 s"):
        spawn(listen_and_wait, [1, 1], args=[late_for], env={**env, "HCCL_IF_IP": "127.0.0.2"})


def test_the_doctor_tries_each_path_and_gives_a_fix_for_what_fails():
    env = {
        **os.environ,
        "HCCL_EXEC_TIMEOUT": "7",
        "HIXL_SECRET": "sixteen characters",
        "CC": "absent",
    }
    del env["HIXL_TIMEOUT"]
    done = hixl("doctor", "--json", env=env)
    found = json.loads(done.stdout)
    checks = {each["name"]: each for each in found["checks"]}
    assert done.returncode == 0 and "sixteen" not in done.stdout and found["versions"]["hixl"]
    assert found["settings"]["HIXL_TIMEOUT"] == {"value": 7, "from": "HCCL_EXEC_TIMEOUT"}
    assert checks["collectives within a server"]["detail"] == "shm"
    assert not checks["kernels in C"]["works"] and "CC" in checks["kernels in C"]["fix"]

    down = subprocess.run([*isolated()[:3], HIXL, "doctor"], capture_output=True, text=True)
    assert down.returncode == 1 and "fix: ip link set lo up" in down.stdout
