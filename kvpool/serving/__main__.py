"""The process of one of a `Cluster`'s workers.

It reads its arguments from stdin as JSON, and exits when stdin closes. After a `HixlError`, it
writes the message to stdout and exits with status 2.
"""

import json
import os
import sys
import threading

from hixl.errors import HixlError
from kvpool.serving import Worker, load_model


def exit_with_cluster() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


setup = json.loads(input())
threading.Thread(target=exit_with_cluster, daemon=True).start()
sys.path[:] = setup.pop("path")
error_fd = os.dup(1)
os.dup2(2, 1)  # what the model prints goes to stderr
try:
    router = bytes.fromhex(setup.pop("router"))
    Worker(load_model(setup.pop("model")), **setup).run(router)
except HixlError as error:
    os.write(error_fd, str(error).encode(errors="replace")[:4096])
    sys.exit(2)
