"""Build an sdist, and from it a manylinux wheel for this Python version and this architecture.

A wheel needs at least the glibc that it was compiled against. If `micromamba` is on the PATH of an
x86-64 machine, the script therefore uses conda-forge's GCC with glibc 2.28, which it installs
under build/. Otherwise it uses this machine's compiler and glibc. In both cases `auditwheel` reads
the finished module and gives the wheel the oldest tag that is true.

Usage: python packaging/build_wheel.py OUTPUT_FOLDER
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXPORTS = ROOT / "packaging/exports.map"
TOOLCHAIN = ROOT / "build/toolchain"
TOOLCHAIN_PACKAGES = ["gxx_impl_linux-64=12", "sysroot_linux-64=2.28"]


def compiler_variables() -> dict[str, str]:
    """Choose the compiler and its flags. They replace those of the user's environment."""
    is_x86 = platform.machine() == "x86_64"
    # Only the kernels may use newer instructions, whatever this compiler's default is.
    variables = {"CXXFLAGS": "-march=x86-64 -mtune=generic" if is_x86 else "", "LDFLAGS": ""}
    if not (is_x86 and shutil.which("micromamba")):
        print("Compiling against this machine's glibc. For older x86-64 systems, get micromamba.")
        return variables

    compiler = TOOLCHAIN / "bin/x86_64-conda-linux-gnu-g++"
    if not compiler.exists():
        create = "micromamba", "create", "--quiet", "--yes", "--prefix", TOOLCHAIN
        channel = "--override-channels", "--channel", "conda-forge"
        subprocess.run([*create, *channel, *TOOLCHAIN_PACKAGES], check=True)
    variables["CXX"] = str(compiler)
    # Debian's Python.h includes a file from /usr/include, which lies outside the sysroot.
    variables["CXXFLAGS"] += " -idirafter /usr/include"
    # Old systems have an old libstdc++, so the module gets a private copy. libgcc stays shared:
    # glibc unwinds an exiting thread with the system's copy (see hixl/native/base/gil.hpp).
    variables["LDFLAGS"] = f"-static-libstdc++ -Wl,--version-script={shlex.quote(str(EXPORTS))}"
    return variables


def build(output: Path) -> None:
    """Put the sdist and the wheel into `output`."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for patchelf
    environment = os.environ | compiler_variables() | {"PATH": path}

    def run(*command: str | Path) -> None:
        subprocess.run(command, env=environment, check=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")

        # conda-forge's GCC adds its own folder to the module's library search path.
        shutil.unpack_archive(wheel, folder / "files", "zip")
        run("patchelf", "--remove-rpath", *folder.glob("files/hixl/_native.*.so"))
        Path(shutil.make_archive(str(folder / "patched"), "zip", folder / "files")).replace(wheel)

        # This also writes new checksums into the wheel's RECORD.
        run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", output, wheel)
        shutil.copy(sdist, output)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build(Path(sys.argv[1]))
