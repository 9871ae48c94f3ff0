"""Monitoring a running job. Other tests' jobs run too, so each test selects its job by name."""

import json
import subprocess
from contextlib import contextmanager

import pytest

import hixl.trace
from tests.collectives.diagnosis.support import culprits
from tests.hixl.test_trace import scrape
from tests.support import HIXL, eventually, script
from tests.support import hixl as command

JOB = """
    import os, time, collectives, hixl
    comm, held = collectives.init(), hixl.current_device().zeros(1 << 20, "uint8")
    print(os.environ["HIXL_JOB"])
    while True:
        time.sleep(0.01)
        comm.all_reduce(held)
"""


@contextmanager
def running(folder, *options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = [HIXL, "run", "-n", "2", "--no-prefix", *map(str, options), script(folder, JOB)]
    with subprocess.Popen(arguments, **pipes) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()


@pytest.mark.slow
def test_a_hung_job_can_be_listed_scraped_dumped_and_diagnosed(tmp_path):
    with running(tmp_path, "--inject", "hang=1:4", "--metrics", 0) as (process, job):
        url = process.stderr.readline().split()[-1]
        eventually(
            lambda: any(d.job == job and d.is_running and d.for_s > 2 for d in hixl.trace.devices())
        )
        listed = json.loads(command("smi", "--json").stdout)["devices"]
        waiting, hung = (each for each in listed if each["job"] == job)
        assert (waiting["operation"], waiting["sequence"], waiting["waiting_for"]) == (
            "all_reduce",
            4,
            1,
        )
        assert (hung["rank"], hung["sequence"], hung["is_running"]) == (1, 3, False)
        assert (hung["device_used_bytes"], hung["traffic_bytes"]) == (1 << 20, 3 << 20)
        assert any(
            job in line and "waiting for rank 1" in line
            for line in command("smi").stdout.splitlines()
        )

        moved = [s for s in scrape(url) if s.name == "hixl_operation_bytes_total" and s.value]
        assert sorted((s.labels["rank"], s.value) for s in moved) == [
            ("0", 3 << 20),
            ("1", 3 << 20),
        ]

        assert "wrote 2 dumps" in command("trace", "dump", "--job", job, tmp_path / "out").stdout
        assert culprits(tmp_path / "out") == {("missing_rank", 1)}
        assert command("diagnose", "--job", job).stdout.startswith("Rank 1 never entered")
    done = command("diagnose", "--job", job)
    assert (done.returncode, done.stderr) == (2, f"hixl: no job {job!r} is running on this host\n")


@pytest.mark.slow
def test_watching_sees_a_fault_begin_and_ends_with_the_job(tmp_path):
    out, watch = tmp_path / "out", ["diagnose", "--watch", "--json", "--interval", 0.2]
    with running(tmp_path, "--trace", out, "--inject", "slow-rank=0:60ms:from=100"):
        done = command(*watch, "--check", out)
        (finding,) = json.loads(done.stdout.splitlines()[-1])["findings"]
        assert (done.returncode, finding["kind"], finding["rank"]) == (1, "slow_rank", 0)
        assert not list(out.iterdir())  # it needed no dump
    assert json.loads(command(*watch, out).stdout)["findings"][0]["rank"] == 0
