"""Installs the libraries that cannot share this environment, each into its own folder."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "peers"
RELEASE = "f0c5294"
RELEASE_FOLDER = FOLDER / RELEASE  # the last release, with its own benchmarks and environment
MPI_PACKAGES = {"mpich": "mpich", "intel": "impi-rt"}  # each has a libmpi.so and an mpiexec


def install():
    for name, package in MPI_PACKAGES.items():
        if not (FOLDER / name).exists():
            options = "--quiet", "--no-deps", "--ignore-installed", "--prefix", FOLDER / name
            subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
    if not (RELEASE_FOLDER / ".venv" / "bin" / "hixl").exists():
        RELEASE_FOLDER.mkdir(exist_ok=True)
        files = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", RELEASE_FOLDER], input=files, check=True)
        subprocess.run(["make", "-s", "-C", RELEASE_FOLDER, ".venv/.hixl"], check=True)


def versions():
    found = (next((FOLDER / name).glob("lib/*/*/*.dist-info")) for name in MPI_PACKAGES)
    return [" ".join(each.stem.rsplit("-", 1)) for each in found]
