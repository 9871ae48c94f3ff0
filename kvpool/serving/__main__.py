"""One worker of a `Cluster`, which sends its set-up and reads its refusal, if there is one."""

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
refusals = os.dup(1)
os.dup2(2, 1)  # whatever the model prints
try:
    router = bytes.fromhex(setup.pop("router"))
    Worker(load_model(setup.pop("model")), **setup).run(router)
except HixlError as error:
    os.write(refusals, str(error).encode(errors="replace")[:4096])
    sys.exit(2)
