"""Everything at once, between two network namespaces, with the secret and encryption on."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np

import collectives
import hixl
import kvpool
from collectives.ranktable import generate
from tests.collectives.diagnosis.support import culprits
from tests.launcher.test_clusters import start_all
from tests.support import HIXL, HOST_IPS, ROOT, eventually, needs

MARK = b"a mark that must not be seen on the cable. "
HEARTBEAT_S = 4


def rank():
    comm, payload = collectives.init(), np.frombuffer(MARK * 3000, np.uint8)
    is_first, is_last = comm.rank == 0, comm.rank == comm.size - 1
    assert (comm.broadcast(payload * is_first) == payload).all()
    assert comm.all_reduce(np.full(300_000, comm.rank))[-1] == 3

    moe, tokens = collectives.ExpertParallel(comm, 6), np.full((6, 32), comm.rank + 1, "float32")
    routed = moe.dispatch(tokens, np.arange(6)[:, None])
    assert np.array_equal(
        moe.combine(routed.tokens * (1 + comm.rank), routed)[:, 0],
        tokens[:, 0] * [1, 1, 2, 2, 3, 3],
    )

    publisher = is_first and hixl.weights.Publisher("policy", listen=f"{HOST_IPS[0]}:0")
    if publisher:
        publisher.publish({"w": payload})
    source = comm.broadcast_value(publisher and publisher.address)
    assert (hixl.weights.attach("policy", source=source)["w"] == payload).all()

    cache = kvpool.PagedCache(kvpool.CacheSpec(1, 1, len(MARK), "uint8"), num_blocks=4)
    blocks, courier, kv = (
        cache.allocate(2),
        kvpool.Courier(cache),
        payload[: 32 * len(MARK)].reshape(32, 1, -1),
    )
    cache.write(0, blocks, 0, kv * is_first, kv * is_first)
    ticket = comm.broadcast_value(is_first and courier.lend(blocks, 32).ticket)
    if is_last:
        with courier.claim(ticket) as claim:
            claim.pull(blocks)
        assert np.array_equal(cache.read(0, blocks, 32), [kv, kv])

    if is_first or is_last:
        where = {"listen": f"{HOST_IPS[is_last]}:0", "directory": f"redis://:word@{HOST_IPS[0]}"}
        client, out = kvpool.connect(kvpool.Pool(8 << 20, **where).address), np.zeros_like(payload)
        client.put([f"from {comm.rank}"], [payload])
        eventually(lambda: client.get([f"from {2 - comm.rank}"], [out])[0])
        assert (out == payload).all()

    comm.barrier()
    print("all checks passed")
    while True:
        time.sleep(0.01)
        comm.barrier()


def capture_packets():
    """Capture until stdin ends. Then print the number of bytes, and whether MARK was in them."""
    import select

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
        tap.bind(("cable", 0))
        print(flush=True)
        packets = []
        while tap in select.select([tap, sys.stdin], [], [])[0]:
            packets.append(tap.recv(1 << 17))
    print(sum(map(len, packets)), any(MARK in each for each in packets))


def test_all_features_are_encrypted_and_a_cut_link_names_the_peer(hosts, tmp_path):
    needs(shutil.which("redis-server"), "this needs redis-server")
    (tmp_path / "table.json").write_text(generate([2, 1]))

    def python(function):
        return [sys.executable, "-c", f"from {__name__} import {function} as f; f()"]

    def launcher(host, **env):
        command = [*hosts[host], HIXL, "run", "--rank-table", tmp_path / "table.json", "--trace"]
        command += [tmp_path / "out", "--rendezvous", f"{HOST_IPS[0]}:29400", "--server-id"]
        env = {"HIXL_HEARTBEAT_TIMEOUT": str(HEARTBEAT_S), **env}
        return [*command, f"server{host}", *python("rank")], env

    redis = f"redis-server --bind {HOST_IPS[0]} --requirepass word --dir {tmp_path}".split()
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        tap = stack.enter_context(
            subprocess.Popen([*hosts[1], *python("capture_packets")], cwd=ROOT, **pipes)
        )
        tap.stdout.readline()
        wrong = launcher(1, HIXL_SECRET="not the secret of this job")
        _, first, refused = start_all(stack, [([*hosts[0], *redis], {}), launcher(0), wrong])
        assert refused.communicate(timeout=60)[0] == "" and refused.returncode == 2
        (second,) = start_all(stack, [launcher(1)])
        for each in (first, second):
            assert "all checks passed" in each.stdout.readline(), each.stderr.read()
        nbytes, was_seen = tap.communicate()[0].split()
        assert int(nbytes) > 1 << 20 and was_seen == "False"

        subprocess.run([*hosts[1], "ip", "link", "set", "cable", "down"], check=True)
        since = time.monotonic()
        error = next(line for line in first.stderr if "PeerLostError" in line)
        assert "rank 2" in error and time.monotonic() - since < 3 * HEARTBEAT_S
        assert (first.wait(60), second.wait(60)) == (1, 1)
    assert ("missing_rank", 2) in culprits(tmp_path / "out")
