"""The process of one of a `Cluster`'s workers.

It reads its arguments from stdin as JSON, and exits when stdin closes. After a `HixlError`, it
writes the message to stdout and exits with status 2. A shortage has a status of its own.
"""

import json
import os
import sys
import threading

from hixl.base.shortage import find_shortage
from hixl.errors import DeviceMemoryError, HixlError
from kvpool.serving import Worker, load_model
from kvpool.serving.processes import SHORTAGE_STATUS


def exit_with_cluster() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


setup = json.loads(input())
sys.path[:] = setup.pop("path")
error_fd = os.dup(1)
os.dup2(2, 1)  # what the model prints goes to stderr
try:
    threading.Thread(target=exit_with_cluster, daemon=True).start()
    router = bytes.fromhex(setup.pop("router"))
    Worker(load_model(setup.pop("model")), **setup).run(router)
except Exception as error:
    shortage = None if isinstance(error, DeviceMemoryError) else find_shortage(error)
    if not shortage and not isinstance(error, HixlError):
        raise
    os.write(error_fd, (shortage or str(error)).encode(errors="replace")[:4096])
    sys.exit(SHORTAGE_STATUS if shortage else 2)
