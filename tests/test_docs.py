"""The docs' programs and commands run, and their links point to existing files and headings."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import HIXL, MODEL, ROOT, fetch_model, hixl, isolated, needs, script

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

# Commands that this test skips, by their first words, and what runs them instead.
ELSEWHERE = {
    "make ": "whoever runs the tests",
    "source .venv": "whoever runs the tests",
    "pip install": "test_project.py",
    "hixl run -n 4 --ray": "launcher/test_ray.py",
    ".venv/bin/python -m soak": "test_soak.py",
    "hixl tune": "collectives/test_tuning.py",
    "HIXL_VLLM=1 vllm serve": "`make vllm`",
    "vllm serve": "`make vllm`, since vLLM is no dependency",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """An indented line continues the one before."""
    typed = [each for block in blocks(page, "sh") for each in re.split(r"\n(?=\S)", block.strip())]
    return [command for command in typed if not command.startswith(tuple(ELSEWHERE))]


PROGRAMS = {
    f"{name}-{number}": code
    for name, page in PAGES.items()
    for number, code in enumerate(blocks(page, "python"))
}


def slow_unless_readme(names):
    return [pytest.param(n, marks=[] if "README" in n else [pytest.mark.slow]) for n in names]


@pytest.mark.parametrize("name", slow_unless_readme(PROGRAMS))
def test_a_program_runs(name, tmp_path):
    code = PROGRAMS[name]
    options = ["-n", 4 if "\ncomm = " in code else 1]
    if re.search(r"^import (torch_npu|torchair|acl)$", code, re.MULTILINE):
        options.append("--npu")
    done = hixl("run", *options, script(tmp_path, code), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def create_example_files(folder, typed):
    job = PROGRAMS["README.md-0"]
    script(folder, job)
    script(folder, f"#!{sys.executable}\n{job}", "app").chmod(0o755)
    for name in ("package", "checkpoint"):
        (folder / name).mkdir()
    script(folder / "package", job, "module.py")
    save_file({"bias": np.ones(4)}, folder / "checkpoint/model.safetensors")
    requests = "\n".join(json.dumps({"hash_ids": [0, 1 + n % 7]}) for n in range(100))
    (folder / "conversation_trace.jsonl").write_text(requests)
    (folder / "trace.jsonl.gz").write_bytes(gzip.compress(requests.encode()))
    if "ranktable generate" not in "".join(typed):
        hixl("ranktable", "generate", "--servers", 2, "--devices", 1, "-o", folder / "table.json")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", slow_unless_readme(n for n in PAGES if commands(PAGES[n])))
def test_a_pages_commands_run(name, tmp_path, monkeypatch):
    typed = commands(PAGES[name])
    if name == "README.md":  # serving a model starts slowly, and serving.md already tests it
        typed = [each for each in typed if each not in commands(PAGES["serving.md"])]
    if MODEL in "".join(typed):
        fetch_model()
    for mention, program in (("curl ", "curl"), ("redis://", "redis-server")):
        needs(mention not in "".join(typed) or shutil.which(program), f"this needs {program}")
    create_example_files(tmp_path, typed)
    monkeypatch.setenv("PATH", f"{Path(HIXL).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HIXL_SECRET", "a secret that all the hosts share")
    monkeypatch.setenv("no_proxy", "*")
    command = [*isolated(), sys.executable, "-m", "tests.console", *typed]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert '"error"' not in done.stdout  # curl exits with 0 even after an HTTP error
    assert name != "README.md" or "Rank 5 " in done.stdout  # the README injects this slow rank


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
