"""Run a command as a strict container would: `python confine.py HOME COMMAND...`.

It gets an ordinary user, a small /dev/shm, and no process_vm_readv or process_vm_writev. Start this
as root, in a mount namespace of its own.
"""

import ctypes
import errno
import os
import platform
import stat
import struct
import sys
from pathlib import Path

USER = 54321
SHM_BYTES = 64 << 20
PROCESS_VM_CALLS = {"x86_64": (310, 311), "aarch64": (270, 271)}[platform.machine()]

MS_BIND, MS_REC = 0x1000, 0x4000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000


def libc(function, *arguments):
    values = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*values) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def mount_tmpfs(folder, options="mode=755"):
    libc("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, options.encode())


def make_reachable(paths):
    """Mount a tmpfs over each parent that others may not enter, and bind the paths back in."""
    for path, fd in [(path, os.open(path, os.O_PATH)) for path in paths]:
        for folder in reversed(path.parents):
            if folder.exists() and not folder.stat().st_mode & stat.S_IXOTH:
                mount_tmpfs(folder)
        if not path.exists():
            source = Path(f"/proc/self/fd/{fd}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if source.is_dir() else path.touch()
            libc("mount", bytes(source), bytes(path), None, MS_BIND | MS_REC, None)


def deny(calls):
    program = [(LOAD_WORD, 0, 0, 0)]  # the call's number
    for number in calls:
        program += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL_WITH | errno.EPERM)]
    program.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0)


def main(home, *command):
    needed = Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix)
    os.umask(0o022)
    os.chown(home, USER, USER)
    mount_tmpfs(Path("/dev/shm"), f"mode=1777,size={SHM_BYTES}")
    make_reachable(
        [Path(home), *(path for each in needed for path in each.iterdir() if path.exists())]
    )
    deny(PROCESS_VM_CALLS)
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
    os.chdir(home)
    os.execve(
        command[0], command, {"HOME": home, "PYTHONPATH": str(needed[0]), "HIXL_TIMEOUT": "60"}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
