"""How `hixl serve` stops, pauses, and replaces its workers."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.kvpool.conftest import is_listening
from tests.kvpool.models import ENDLESS, generate
from tests.kvpool.servers import SLOW, get, serving, workers
from tests.support import ROOT, caught, eventually

FRAGILE = "tests.kvpool.models:fragile"
ONE_WORKER = "--tokenizer", "toy", "--prefill", "0", "--pool-size", "0"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("BROKEN_IF", str(tmp_path / "broken"))
    monkeypatch.setenv("SABOTAGE_MARK", str(tmp_path / "mark"))


def stream(client, num_tokens):
    chunks = client.completions.create(model=SLOW, prompt="x", max_tokens=num_tokens, stream=True)
    next(chunks)
    return chunks


@pytest.mark.parametrize(
    "ending", ["second signal", pytest.param("deadline", marks=pytest.mark.slow)]
)
def test_sigterm_lets_streams_finish_and_then_ends_the_rest_with_an_error(ending):
    timeout = "--drain-timeout", "4" if ending == "deadline" else "100"
    with serving("--model", SLOW, *ONE_WORKER, *timeout) as client:
        short, endless = stream(client, 40), stream(client, 4000)
        client.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        eventually(lambda: not is_listening(f"127.0.0.1:{client.base_url.port}"))
        if ending == "second signal":
            client.process.terminate()
        assert "the server is shutting down" in str(caught(list, endless))
        assert client.process.wait(30) == 0


@pytest.mark.slow
def test_hung_and_dead_workers_are_replaced_until_none_can_start(tmp_path):
    options = "--model", FRAGILE, *ONE_WORKER, "--step-timeout", "4"
    with serving(*options, stderr=subprocess.PIPE) as client:
        (first,), hanging = workers(client), (ENDLESS,) * 9
        reply = client.completions.create(model=FRAGILE, prompt=hanging, temperature=0)
        assert reply.choices[0].text == bytes(generate(hanging, 16)).decode(errors="replace")
        (second,) = workers(client)
        assert second["name"] == first["name"] and not psutil.pid_exists(first["pid"])

        (tmp_path / "broken").touch()
        os.kill(second["pid"], signal.SIGKILL)
        eventually(lambda: get(client, "/health")[0] == 503)
        assert json.loads(get(client, "/health")[1])["status"] == "no worker is running"
        assert client.process.wait(90) == 1
        log = client.process.stderr.read()
    assert re.findall(r"restarting worker 'decode0' in (\S+) s", log)[:4] == ["0.5", "1", "2", "4"]
    assert "has not finished a step for 4 s" in log
    assert log.endswith("no worker is left, and none can be started: the model is broken\n")


@pytest.mark.slow
def test_ctrl_z_pauses_the_workers_and_none_outlives_a_server_that_is_killed_then():
    def pause():
        client.process.send_signal(signal.SIGTSTP)
        eventually(lambda: {each.status() for each in processes} == {psutil.STATUS_STOPPED})

    with serving("--model", SLOW, *ONE_WORKER, process_group=0) as client:
        processes = [psutil.Process(client.process.pid), psutil.Process(workers(client)[0]["pid"])]
        chunks = stream(client, 50)
        pause()
        client.process.send_signal(signal.SIGCONT)
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        pause()
        client.process.kill()
