"""Updates 1 GiB of weights: from 4 trainer ranks to 2 engine ranks, and to 4 other hosts."""

import os
import statistics
import subprocess
import sys
import time
import zlib
from contextlib import ExitStack

import numpy as np
import psutil

from benchmarks.tables import table
from hixl.base.arrays import as_dtype
from hixl.base.units import GiB
from hixl.weights import Concat, Publisher, Slice, attach
from launcher import spawn

NUM_TRAINERS, NUM_ENGINES, NUM_HOSTS, NUM_LAYERS = 4, 2, 4, 32
LINK_RATE = "1gbit"
CASES = {
    "1 host": "1 host, all of it",
    "4 hosts": "4 hosts, all of it",
    "changes": "4 hosts, 2% of the elements changed",
}
SHAPES = {  # 32 MiB of bfloat16
    **dict.fromkeys(["q", "k", "v", "o"], (1024, 1024)),
    **dict.fromkeys(["gate", "up"], (4096, 1024)),
    "down": (1024, 4096),
}
# The engine's tensors, with their parts and the dimension in which its ranks divide those.
ENGINE = {"qkv": ("qkv", 0), "gate_up": (["gate", "up"], 0), "o": ("o", 1), "down": (["down"], 1)}
MAPPING = {
    f"{{n}}.{name}": Concat(*(f"{{n}}.{part}" for part in parts), interleave=NUM_ENGINES)
    for name, (parts, _) in ENGINE.items()
    if len(parts) > 1
}


def measure(repeats):
    name, env = f"benchmark-{os.getpid()}", {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    results = spawn(_rank, NUM_TRAINERS + NUM_ENGINES, args=[name, repeats], env=env)
    grown = results[0]["shared"] + sum(each["private"] for each in results[:NUM_TRAINERS])
    return {**results[0], "memory": grown / (2 * GiB), **_across_hosts(name)}


def report(results, targets):
    def ms(key):
        return f"{results[key] * 1000:,.0f} ms"

    hixl_s = results["hixl"]
    faster = targets.at_least("Update, against Gloo", results["gloo"] / hixl_s, 5, "{:.1f}")
    copies = targets.under("Update, in plain copies", hixl_s / results["copy"], 2)
    memory = targets.under("Trainer memory, in shards", results["memory"], 1.1, "{:.3f}")
    local = [
        ["hixl", ms("hixl")],
        ["Gathering and broadcasting with Gloo", f"{ms('gloo')} (hixl is {faster} times as fast)"],
        ["One plain copy", f"{ms('copy')} (hixl takes {copies} times as long)"],
        ["A trainer rank's memory for each version", f"{memory} times its shard"],
    ]
    remote = []
    for case, title in CASES.items():
        cells = []
        for kind in ("fresh", "reused"):
            cells.append(ms(f"{case}, {kind}"))
            if case == "4 hosts":
                ratio = results[f"{case}, {kind}"] / results[f"1 host, {kind}"]
                cells[-1] += f" ({targets.under(f'4 hosts against 1, {kind} memory', ratio, 1.5)}x)"
        sent = max(results[f"{case}, {kind} sent"] for kind in ("fresh", "reused"))
        if case == "changes":
            targets.under("Bytes sent for 2% of changes", sent, 0.1, "{:.1%}")
        remote.append([title, *cells, f"{sent:.1%}"])
    return (
        table(["1 GiB, from 4 trainer ranks to 2 engine ranks", "Measured"], local),
        table(
            ["1 GiB, to other hosts", "Fresh memory", "Reused memory", "The trainer sent"], remote
        ),
    )


def _rank(name, repeats):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, engines = dist.get_rank(), range(NUM_TRAINERS, NUM_TRAINERS + NUM_ENGINES)
    groups = dist.new_group(range(NUM_TRAINERS)), dist.new_group([0, *engines])
    if rank < NUM_TRAINERS:
        side = _Trainer(torch, name, rank, *groups)
    else:
        side = _Engine(torch, name, rank - NUM_TRAINERS, groups[1])

    def timed(update):
        dist.barrier()
        start = time.perf_counter()
        update()
        dist.barrier()
        return time.perf_counter() - start

    def memory():
        dist.barrier()
        own = psutil.Process().memory_info()
        return np.array([psutil.virtual_memory().shared, own.rss - own.shared])

    before = memory()
    timed(side.with_hixl), timed(side.with_hixl)  # these allocate the memory of two versions
    shared, private = (memory() - before).tolist()
    ways = {"hixl": side.with_hixl, "gloo": side.with_gloo, "copy": side.copy}
    samples = {way: [] for way in ways}
    for step in range(repeats):
        for number, (way, update) in enumerate(ways.items()):
            if way != "copy":
                side.train(seed := 2 * step + number + 1)
            samples[way].append(timed(update))
            side.verify(seed)
    medians = {way: statistics.median(each) for way, each in samples.items()}
    return {**medians, "shared": shared, "private": private}


class _Side:
    """The value of every element depends on its position, its tensor and the step's seed."""

    def __init__(self, torch):
        self.torch, self.dist = torch, torch.distributed
        random = torch.Generator().manual_seed(0)
        self.noise = {
            kind: torch.randint(1 << 13, shape, generator=random, dtype=torch.int16)
            for kind, shape in SHAPES.items()
        }
        self.whole = {kind: torch.zeros(x, dtype=torch.bfloat16) for kind, x in SHAPES.items()}

    def values(self, layer, kind, seed, part, num_parts, dim=0):
        noise = self.noise[kind].chunk(num_parts, dim)[part]
        return (noise + (NUM_LAYERS * seed + layer)).view(self.torch.bfloat16)

    def train(self, seed):
        pass

    def verify(self, seed):
        pass

    def copy(self):
        pass


class _Trainer(_Side):
    def __init__(self, torch, name, rank, trainers, receivers):
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        super().__init__(torch)
        self.rank, self.trainers, self.receivers = rank, trainers, receivers
        self.shards = {
            (layer, kind): self.values(layer, kind, 0, rank, NUM_TRAINERS)
            for layer in range(NUM_LAYERS)
            for kind in SHAPES
        }
        mesh = DeviceMesh.from_group(trainers, "cpu")
        self.state = {  # as FSDP2 shards them
            f"{layer}.{kind}": DTensor.from_local(shard, mesh, [Shard(0)])
            for (layer, kind), shard in self.shards.items()
        }
        self.publisher = Publisher(name, group=trainers, spare_s=600)
        self.copies = [np.ones(GiB, "u1") for _ in range(2 * (rank == 0))]

    def train(self, seed):
        for key, shard in self.shards.items():
            shard.copy_(self.values(*key, seed, self.rank, NUM_TRAINERS))

    def with_hixl(self):
        self.publisher.publish(self.state)
        if self.rank == 0:
            self.publisher.wait_for_readers(NUM_ENGINES)

    def with_gloo(self):
        """Only rank 0 gathers, into memory that it reuses, and it broadcasts in the background."""
        sending = {}
        for (_, kind), shard in self.shards.items():
            if kind in sending:
                sending[kind].wait()
            parts = list(self.whole[kind].chunk(NUM_TRAINERS)) if self.rank == 0 else None
            self.dist.gather(shard, parts, 0, self.trainers)
            if self.rank == 0:
                sending[kind] = self.dist.broadcast(self.whole[kind], 0, self.receivers, True)
        for work in sending.values():
            work.wait()

    def copy(self):
        if self.copies:
            np.copyto(*self.copies)


class _Engine(_Side):
    def __init__(self, torch, name, rank, receivers):
        super().__init__(torch)
        self.name, self.rank, self.receivers, self.weights = name, rank, receivers, None
        self.model, self.parts = {}, {}
        for layer in range(NUM_LAYERS):
            for fused, (kinds, dim) in ENGINE.items():
                parts = [self.values(layer, kind, 99, rank, NUM_ENGINES, dim) for kind in kinds]
                tensor = torch.cat(parts)
                shape, starts = list(tensor.shape), [0, 0]
                shape[dim], starts[dim] = NUM_ENGINES * shape[dim], rank * shape[dim]
                self.model[f"{layer}.{fused}"] = Slice(tensor, shape, starts)
                for kind, part in zip(kinds, tensor.chunk(len(kinds)), strict=True):
                    self.parts[layer, kind] = part, dim

    def with_hixl(self):
        self.weights = self.weights.wait_for_newer() if self.weights else attach(self.name)
        self.weights.load_into(self.model, mapping=MAPPING)
        self.weights.acknowledge(f"engine {self.rank}")

    def with_gloo(self):
        for layer in range(NUM_LAYERS):
            for kind, whole in self.whole.items():
                self.dist.broadcast(whole, 0, self.receivers)
                part, dim = self.parts[layer, kind]
                part.copy_(whole.chunk(NUM_ENGINES, dim)[self.rank])

    def verify(self, seed):
        for key, (part, dim) in self.parts.items():
            expected = self.values(*key, seed, self.rank, NUM_ENGINES, dim)
            if not self.torch.equal(part.view(self.torch.int64), expected.view(self.torch.int64)):
                raise SystemExit(f"the engine has wrong weights in {key}")


def _across_hosts(name):
    """Each host is a network namespace, with a cable of limited rate to one switch."""
    with ExitStack() as stack:
        switch, trainer, alone, *readers = (_Host(stack, name) for _ in range(NUM_HOSTS + 3))
        switch.shell("ip link add switch type bridge && ip link set switch up")
        for number, host in enumerate([trainer, alone, *readers], 1):
            limit = f"root tbf rate {LINK_RATE} burst 1mb latency 20ms"
            switch.shell(
                f"ip link add port{number} type veth peer cable netns {host.process.pid} && "
                f"ip link set port{number} master switch up && "
                f"tc qdisc add dev port{number} {limit}"
            )
            host.shell(
                f"ip address add 192.0.2.{number}/24 dev cable && ip link set cable up && "
                f"ip link set lo up && tc qdisc add dev cable {limit}"
            )

        results = {}
        for case, hosts, step in [  # a host's third pull is the first that has memory to reuse
            ("1 host, fresh", [alone], "replace"),
            ("4 hosts, fresh", readers, "replace"),
            ("changes, fresh", readers, "change"),
            ("4 hosts, reused", readers, "replace"),
            ("changes, reused", readers, "change"),
            ("1 host, reused", readers[:1], "replace"),
        ]:
            expected, sent = trainer.ask(step), trainer.ask("sent")
            start = time.perf_counter()
            for host in hosts:
                host.tell("pull")
            for host in hosts:
                host.reply()
            results[case] = time.perf_counter() - start
            results[f"{case} sent"] = (trainer.ask("sent") - sent) / GiB
            if any(host.ask("checksum") != expected for host in hosts):
                raise SystemExit("a host has wrong weights")
        return results


class _Host:
    def __init__(self, stack, name):
        command = ["unshare", "--net", sys.executable, "-m", "benchmarks.weight_updates", name]
        env = {**os.environ, "HIXL_SECRET": f"the secret of {name}", "HIXL_ENCRYPT": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
        self.reply()  # it is in its namespace now

    def shell(self, line):
        subprocess.run(["nsenter", "-t", str(self.process.pid), "-n", "sh", "-c", line], check=True)

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)

    def reply(self):
        return int(self.process.stdout.readline())

    def ask(self, command):
        self.tell(command)
        return self.reply()


def _run_host(name, source="192.0.2.1:7000"):
    """Answer each command of `_across_hosts` with a number."""
    publisher = weights = words = None
    random = np.random.default_rng(0)
    print(0, flush=True)
    for command in map(str.strip, sys.stdin):
        reply = 0
        if command in ("replace", "change"):
            if publisher is None:
                publisher = Publisher(name, listen=source)
                words = random.bit_generator.random_raw(GiB // 8).view("u2")
            if command == "replace":
                words += 1
            else:
                positions = np.cumsum(random.geometric(0.02, words.size // 45))
                words[positions[positions < words.size]] += 1
            publisher.publish({"all": words.view(as_dtype("bfloat16"))})
            reply = zlib.crc32(words)
        elif command == "pull" and weights is None:
            weights = attach(name, source=source, reuse_memory=True)
        elif command == "pull":
            weights = weights.wait_for_newer()
        elif command == "checksum":
            reply = zlib.crc32(weights["all"].view("u2"))
        elif command == "sent":
            reply = psutil.net_io_counters(pernic=True)["cable"].bytes_sent
        print(reply, flush=True)


if __name__ == "__main__":
    _run_host(sys.argv[1])
