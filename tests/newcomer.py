"""`make installs`: install from a wheel, an sdist and a git URL, each into a new environment."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT, script

JOB = """
    import time, collectives, numpy as np
    comm = collectives.init()
    for step in range(20):
        time.sleep(0.005)
        total = comm.all_reduce(np.ones(1))
    print(total, collectives.__file__)
"""
CLIENT = """
    import sys, kvpool, numpy as np
    client = kvpool.connect(sys.argv[1])
    print(client.put(["key"], [np.arange(3)]), client.get(["key"], [out := np.zeros(3, int)]), out)
"""


def build(folder):
    """Return the sdist and the manylinux wheel that `make wheel` would build."""
    subprocess.run([sys.executable, ROOT / "packaging/build_wheel.py", folder], check=True)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def without_compiler(environment):
    """Return variables with which only the programs and packages of `environment` are found."""
    kept = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    return kept | {"PATH": str(environment / "bin"), "PYTHONPATH": ""}


def install(source, environment):
    """Make a virtual environment, and install `source` there. A wheel gets no compiler."""
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    variables = without_compiler(environment) if str(source).endswith(".whl") else None
    subprocess.run(
        [environment / "bin/pip", "install", "--quiet", source], env=variables, check=True
    )


def try_out(environment):
    """Run a job, a diagnosis and a pool with what is installed there, and with no compiler."""
    hixl, python = environment / "bin/hixl", environment / "bin/python"
    options = {"cwd": environment, "env": without_compiler(environment), "text": True}

    def output_of(*command):
        return subprocess.check_output(command, timeout=120, **options)

    fault = "--trace", "out", "--inject", "slow-rank=1:30ms"
    printed = output_of(hixl, "run", "-n", "2", *fault, script(environment, JOB))
    assert printed.count(f"[2.] {environment}/") == 2, printed
    printed = output_of(hixl, "diagnose", "--json", "--html", "report.html", "out")
    worst = json.loads(printed)["findings"][0]
    assert (worst["kind"], worst["rank"]) == ("slow_rank", 1), worst
    assert "Timeline" in (environment / "report.html").read_text()

    name = f"newcomer-{os.getpid()}"
    command = hixl, "pool", "serve", "--address", name, "--capacity", "16M"
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as pool:
        try:
            pool.stdout.readline()
            printed = output_of(python, script(environment, CLIENT), name)
        finally:
            pool.terminate()
    assert printed == "[True] [True] [0 1 2]\n", printed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for number, source in enumerate([*build(Path(folder)), f"git+{ROOT.as_uri()}"]):
            environment = Path(folder, f"env{number}")
            install(source, environment)
            try_out(environment)
            print(f"{source} works")
