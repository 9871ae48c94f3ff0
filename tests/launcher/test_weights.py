"""`hixl weights`."""

import json
import os
import secrets
import signal
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import save_file

from hixl.weights import attach
from tests.support import HIXL, HOST_IPS, MODEL, fetch_model, hixl


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*arguments, within=()):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = stack.enter_context(
                subprocess.Popen([*within, HIXL, "weights", *arguments], **pipes)
            )
            stack.callback(process.kill)
            return process

        yield start


def listed(name):
    listings = json.loads(hixl("weights", "list", "--json").stdout)["weights"]
    return [(each["version"], each["has_publisher"]) for each in listings if each["name"] == name]


def test_a_file_is_served_listed_and_reloaded(start, tmp_path):
    name = f"[red]{secrets.token_hex(4)}"
    save_file({"a": np.ones(3)}, path := tmp_path / f"{name}.safetensors")
    server = start("serve", path)
    assert f"serving {name!r}, version 1 (1 tensors" in server.stdout.readline()
    assert listed(name) == [(1, True)]
    assert name in hixl("weights", "list", env={**os.environ, "COLUMNS": "200"}).stdout

    os.truncate(path, path.stat().st_size - 1)
    server.send_signal(signal.SIGUSR1)
    assert "is truncated or not a safetensors file" in server.stdout.readline()
    assert "version 1" in server.stdout.readline()
    save_file({"a": np.zeros(3)}, path)
    server.send_signal(signal.SIGUSR1)
    assert "version 2" in server.stdout.readline()
    weights = attach(name)
    server.terminate()
    assert server.wait() == 0 and not weights["a"].any() and listed(name) == [(2, False)]


@pytest.mark.slow
def test_a_model_of_the_hub_is_served(start):
    fetch_model()
    name = secrets.token_hex(4)
    server = start("serve", MODEL, "--name", name)
    assert any(line.startswith("serving") for line in server.stdout)
    embedding = attach(name)["model.embed_tokens.weight"]
    assert (embedding.shape, str(embedding.dtype)) == ((49152, 576), "bfloat16")


def test_a_mirror_follows_another_host(start, hosts, start_process, tmp_path):
    save_file({"a": np.ones(3)}, tmp_path / "x.safetensors")
    address = f"{HOST_IPS[0]}:7000"
    mirror = start("mirror", "policy", address, within=hosts[1])
    server = start("serve", tmp_path, "--name", "policy", "--listen", address, within=hosts[0])
    assert any("version 1" in line for line in mirror.stdout)
    server.send_signal(signal.SIGUSR1)
    assert "version 2" in mirror.stdout.readline()
    assert start_process(*hosts[1])("hixl.weights.attach('policy').version") == 2


def test_a_missing_checkpoint_is_one_line(tmp_path):
    done = hixl("weights", "serve", tmp_path / "absent.safetensors")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "No such file" in done.stderr
