"""Runs the commands of a page of the docs, as a reader with several terminals and hosts would.

It must run in its own namespaces: it adds the docs' IP addresses, and leaves servers running.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

from tests.support import eventually

ADDRESSES = ("10.0.0.5", "10.0.0.6", "10.0.0.7", "10.0.0.9")
SERVES = re.compile(r"hixl (?!bench)(\w+ )?(serve|mirror)|--watch")


def start_server(command, log):
    with log.open("w") as output:
        server = subprocess.Popen(["sh", "-c", f"exec {command}"], stdout=output)
    eventually(lambda: log.stat().st_size or server.poll() is not None, timeout_s=150)
    return server


def main(commands):
    for address in ADDRESSES:
        subprocess.run(["ip", "address", "add", f"{address}/32", "dev", "lo"], check=True)
    if any("redis://" in command for command in commands):
        subprocess.Popen(["redis-server", "--bind", ADDRESSES[-1], "--protected-mode", "no"])
        ping = ["redis-cli", "-h", ADDRESSES[-1], "ping"]
        eventually(lambda: subprocess.run(ping, capture_output=True).returncode == 0)

    servers, launchers = [], []
    for number, command in enumerate(commands):
        print(f"$ {command}", flush=True)
        # All hosts of the docs are one host here, so each pool needs a different address.
        command = command.replace("pool serve --listen", f"pool serve --address {number} --listen")
        if SERVES.search(command):
            servers.append(start_server(command, Path(f"{number}.log")))
        elif "--rendezvous" in command:  # the launchers wait for each other
            launchers.append(subprocess.Popen(command, shell=True))
        else:
            subprocess.run(command, shell=True, check=True)
    time.sleep(0.2)  # to notice a server that prints its first line and then fails
    failed = [each.args for each in launchers if each.wait() != 0]
    failed += [each.args for each in servers if each.poll() is not None]
    sys.exit(f"these failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
