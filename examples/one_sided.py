"""Read scattered blocks from a process that makes no call, then write back with a notification.

python examples/one_sided.py
"""

import subprocess
import sys
import time

import numpy as np

import hixl

SHAPE = (4096, 8192)  # blocks of 32 KiB

if sys.argv[1:] == ["target"]:
    engine, cache = hixl.Engine("target"), hixl.current_device().empty(SHAPE, "float32")
    cache.numpy()[:] = np.arange(SHAPE[0])[:, None]
    print(engine.register(cache).descriptor.hex(), flush=True)
    sender, message, _ = engine.receive()
    print(f"target: {sender!r} sent {message!r}, and block 0 now holds {cache.numpy()[0, 0]}")
    sys.exit()

with subprocess.Popen([sys.executable, __file__, "target"], stdout=subprocess.PIPE) as target:
    engine, blocks = hixl.Engine("initiator"), np.ones((1024, SHAPE[1]), "float32")
    remote = engine.open(bytes.fromhex(target.stdout.readline().decode()))
    local, size = engine.register(blocks), blocks[0].nbytes
    wanted = np.random.default_rng(0).permutation(SHAPE[0])[: len(blocks)]
    for turn in ("first", "second"):  # the first also maps the pages
        start = time.perf_counter()
        engine.read(local, np.arange(len(blocks)) * size, remote, wanted * size, size).wait()
        rate = blocks.nbytes / (time.perf_counter() - start) / 1e9
        print(f"{turn} read of {len(blocks)} scattered blocks, {remote.path}: {rate:.1f} GB/s")
    assert (blocks == wanted[:, None]).all()

    blocks[0] = -1
    engine.write(local, 0, remote, 0, size, notify="written").wait()
    print(target.stdout.read().decode(), end="")
