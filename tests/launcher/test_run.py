import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from collectives.ranktable import generate
from tests.support import HIXL, eventually, hixl, is_gone, script


@contextmanager
def running(*arguments, **options):
    with subprocess.Popen([HIXL, "run", *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_rank_gets_its_variables(tmp_path):
    (tmp_path / "table.json").write_text(generate([2, 1]))
    script(tmp_path, "import os, sys, json; print(json.dumps([dict(os.environ), sys.argv[1:]]))")
    done = hixl("run", "--rank-table", "table.json", "-m", "job", "-n", "$(x) y", cwd=tmp_path)
    lines = sorted(done.stdout.splitlines())
    assert [line[:4] for line in lines] == ["[0] ", "[1] ", "[2] "]
    environments, arguments = zip(*(json.loads(line[4:]) for line in lines), strict=True)
    names = ("RANK", "RANK_ID", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "HIXL_DEVICE_ID")
    assert ["".join(env[name] for name in names) for env in environments] == [
        "003020",
        "113121",
        "223010",
    ]
    [(host, _, table)] = {
        (e["MASTER_ADDR"], e["MASTER_PORT"], e["RANK_TABLE_FILE"]) for e in environments
    }
    assert (host, table) == ("127.0.0.1", str(tmp_path / "table.json"))
    assert arguments == (["-n", "$(x) y"],) * 3


def test_any_program_runs_and_finds_a_table():
    done = hixl("run", "-n", 2, "sh", "-c", f'{HIXL} ranktable check "$RANK_TABLE_FILE" | head -1')
    assert done.stdout.count("2 ranks on 1 server") == 2


def test_a_count_of_ranks_after_the_program_is_pointed_out():
    assert "running one rank" in hixl("run", "true", "-n", 2).stderr
    assert not hixl("run", "-n", 1, "true", "-n", 2).stderr


@pytest.mark.slow
def test_pytorch_can_connect_to_the_master_port(tmp_path):
    job = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); print('met')"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    assert hixl("run", "-n", 2, script(tmp_path, job), env=env).stdout.count("met") == 2


def test_ranks_get_their_own_cores_where_there_are_enough(tmp_path):
    cores = sorted(os.sched_getaffinity(0))[:2]
    job = script(tmp_path, "import os; print(sorted(os.sched_getaffinity(0)))")

    def affinities(*options):
        done = hixl("run", *options, job, preexec_fn=lambda: os.sched_setaffinity(0, cores))
        return [json.loads(line[4:]) for line in sorted(done.stdout.splitlines())]

    assert affinities("-n", len(cores)) == [[core] for core in cores]
    assert affinities("-n", 3) == [cores] * 3
    assert affinities("-n", 2, "--no-pin") == [cores] * 2


def test_lines_are_never_split_and_logs_have_them_all(tmp_path):
    job = """
        import os
        for _ in range(40):
            for _ in range(100):
                os.write(1, os.environ["RANK"].encode() * 1000)
            os.write(1, b"\\n")
        os.write(1, b"unfinished")
    """
    done = hixl("run", "-n", 3, "--log-dir", tmp_path / "logs", script(tmp_path, job))
    for rank in "012":
        expected = [rank * 100_000] * 40 + ["unfinished"]
        assert [line[4:] for line in done.stdout.splitlines() if line[1] == rank] == expected
        assert (tmp_path / f"logs/rank{rank}.log").read_text().splitlines() == expected


def test_the_cause_comes_last_even_if_it_exits_last(tmp_path):
    job = """
        import atexit, os, time
        if os.environ["RANK"] == "2":
            atexit.register(time.sleep, 3)
        import collectives
        with collectives.init() as comm:
            if comm.rank == 2:
                raise KeyError("the real cause")
            comm.barrier()
    """
    done = hixl("run", "-n", 4, script(tmp_path, job))
    before, report = done.stderr.split("=" * 72)
    assert done.returncode == 1 and before.count("PeerLostError: ") == 3
    assert "the first to fail was rank 2" in report and "PeerLostError" not in report
    assert "Traceback" in report and report.endswith("KeyError: 'the real cause'\n")


@pytest.mark.slow
def test_a_rank_that_raises_but_cannot_exit_is_still_the_cause(tmp_path):
    job = """
        import collectives, sys, threading, time
        def print_noise():
            threading.main_thread().join()
            print("noise\\n" * 500, file=sys.stderr)
            time.sleep(500)
        comm = collectives.init()
        if comm.rank == 1:
            threading.Thread(target=print_noise).start()
            raise KeyError("the real cause")
        comm.barrier()
    """
    done = hixl("run", "-n", 2, "--wait-timeout", "inf", script(tmp_path, job))
    before, report = done.stderr.split("=" * 72)
    assert done.returncode == 1 and "failed: rank 1 raised KeyError" in before
    assert "rank 1, which raised KeyError" in report and "'the real cause'" in report


def test_the_job_stops_when_the_reader_of_its_output_exits():
    with running("-n", 2, "yes", stdout=subprocess.PIPE) as launcher:
        launcher.stdout.close()
        assert launcher.wait(60) == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("how", "status", "words"),
    [("exit 7", 7, "exited with status 7"), ("kill -KILL $$", 137, "was killed by SIGKILL")],
)
@pytest.mark.slow
def test_a_failure_gives_its_status_and_stops_even_ranks_that_ignore_sigterm(how, status, words):
    done = hixl("run", "-n", 2, "sh", "-c", f'trap "" TERM; [ $RANK = 1 ] && {how}; sleep 500')
    assert done.returncode == status and done.stderr.endswith(f"rank 1, which {words}\n")


def test_a_restart_starts_a_new_job(tmp_path):
    job = """
        import collectives, os
        comm, attempt = collectives.init(), int(os.environ["HIXL_RESTART_COUNT"])
        if attempt < 2 and comm.rank == attempt:
            os._exit(3)
        print("finished", comm.all_gather_values(attempt))
    """
    done = hixl("run", "-n", 2, "--max-restarts", 2, script(tmp_path, job))
    assert done.returncode == 0 and done.stdout.count("finished [2, 2]") == 2
    assert hixl("run", "-n", 2, "--max-restarts", 1, tmp_path / "job.py").returncode == 3


@pytest.mark.slow
def test_the_time_limit_holds_even_if_nobody_reads_the_output():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running("-n", 2, "--timeout", 1, "yes", "x" * 1000, **pipes) as launcher:
        assert launcher.wait(60) == 124 and "exceeded its limit of 1 s" in launcher.stderr.read()


@pytest.mark.parametrize("moment", ["starting", "blocked"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_launcher(tmp_path, number, moment):
    job = """
        import collectives, hixl, os, subprocess, time
        if os.environ["RANK"] == "1":
            os.setpgid(0, 0)
        child = subprocess.Popen(["sleep", "500"])
        comm, buffer = collectives.init(), hixl.current_device().zeros(1 << 20)
        print("ready", buffer.export())
        comm.barrier() if comm.rank else time.sleep(500)
    """
    (scratch := tmp_path / "tmp").mkdir()
    options = {
        "stdout": subprocess.PIPE,
        "env": {**os.environ, "TMPDIR": str(scratch), "MARK": str(tmp_path)},
        "cwd": scratch,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }

    def marked():
        everyone = psutil.process_iter(["environ"])
        return [p.pid for p in everyone if (p.info["environ"] or {}).get("MARK") == str(tmp_path)]

    with running("-n", 3, script(tmp_path, job), **options) as launcher:
        eventually(lambda: len(psutil.Process(launcher.pid).children()) > 1)
        for _ in range(3 * (moment == "blocked")):
            assert "ready" in launcher.stdout.readline()
        assert len(marked()) > 2
        launcher.send_signal(number)
        assert launcher.wait(30) == (-9 if number == signal.SIGKILL else 128 + number)
        eventually(lambda: all(map(is_gone, marked())))
    assert not any(scratch.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run missing.py", "no script"),
        ("run no-such-program", "neither"),
        ("run -n 0 true", "range"),
        ("run --rank-table missing.json true", "cannot read"),
        ("run --timeout soon true", "seconds"),
        ("run --server-id a true", "needs both"),
        ("run --server-id a --rendezvous 127.0.0.1:1 true", "it has 'server0'"),
        ("run --server-id server0 --rendezvous 127.0.0.1 true", "HOST:PORT"),
        ("run --log-dir /dev/null/x true", "cannot write logs"),
        ("bench all_reduce -b 2M -e 1M", "more than"),
        ("bench all_reduce -o band", "no meaning"),
        ("bench broadcast -r 2", "root is 2"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(arguments, cause):
    done = hixl(*arguments.split())
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_rank_loads_no_heavy_library():
    code = "import collectives, sys; collectives.init().barrier(); print(*sys.modules)"
    modules = hixl("run", sys.executable, "-c", code).stdout.split()
    assert "zmq" in modules and not {"click", "rich", "torch", "ml_dtypes"} & set(modules)
