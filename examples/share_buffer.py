"""One process fills a buffer; another reads it in place, even after the first is dead.

python examples/share_buffer.py
"""

import subprocess
import sys
import time

import hixl

if sys.argv[1:] == ["owner"]:
    buffer = hixl.current_device().empty((64, 1024, 1024), "float32")
    buffer.numpy().fill(0.5)
    print(buffer.export().hex(), flush=True)
    sys.exit(sys.stdin.read())

pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
with subprocess.Popen([sys.executable, __file__, "owner"], text=True, **pipes) as owner:
    handle = bytes.fromhex(owner.stdout.readline())
    start = time.perf_counter()
    shared = hixl.open_buffer(handle)
    elapsed_ms = (time.perf_counter() - start) * 1000
    print(f"opened {shared.nbytes >> 20} MiB in {elapsed_ms:.1f} ms: {shared}")
    owner.kill()
print("its owner is dead, and its mean is still", shared.numpy().mean())
