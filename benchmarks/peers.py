"""The contenders that cannot share this environment. Each is installed into a folder of its own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "peers"
RELEASE = "f0c5294"
MPI_PACKAGES = {"mpich": "mpich", "intel": "impi-rt"}  # each has a libmpi.so and an mpiexec


def install():
    for name, package in MPI_PACKAGES.items():
        if not (FOLDER / name).exists():
            _pip(
                sys.executable,
                "--no-deps",
                "--ignore-installed",
                "--prefix",
                FOLDER / name,
                package,
            )
    if not (release_folder() / ".venv" / "bin" / "hixl").exists():
        release_folder().mkdir(exist_ok=True)
        files = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release_folder()], input=files, check=True)
        subprocess.run(["make", "-s", "-C", release_folder(), ".venv/.hixl"], check=True)


def release_folder():
    """The last release of hixl, with its own benchmarks and environment."""
    return FOLDER / RELEASE


def versions():
    found = (next((FOLDER / name).glob("lib/*/*/*.dist-info")) for name in MPI_PACKAGES)
    return [" ".join(each.stem.rsplit("-", 1)) for each in found]


def _pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
