"""Run hixl beside its peers. Each part rewrites its figures in docs/."""

import argparse
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import (
    accuracy,
    cluster,
    footprint,
    kv,
    moe,
    plots,
    pytorch,
    report,
    speed,
    stores,
    streams,
    tracing,
    transfers,
    weights,
)
from hixl._native import instruction_sets

DOCS = Path(__file__).parents[1] / "docs"
_ISOLATED = "HIXL_BENCHMARK_ISOLATED"


def isolate():
    """The peers' launchers listen on every interface; where allowed, leave them only loopback."""
    command = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    ]
    try:
        if _ISOLATED not in os.environ and subprocess.run([*command, "true"]).returncode == 0:
            os.execvpe("unshare", [*command, *sys.orig_argv], {**os.environ, _ISOLATED: "1"})
    except FileNotFoundError:
        pass


def machine(*peers):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'unknown model'}"
    versions = ", ".join(f"{peer} {version(peer)}" for peer in peers)
    return f"Measured on {cores} ({instruction_sets()[0]}), with {versions}."


def run_collectives(repeats):
    results = {
        "speed": {
            suite: {str(ranks): speed.measure(suite, ranks, repeats) for ranks in (2, 4, 8)}
            for suite in speed.SUITES
        },
        "footprint": footprint.measure(repeats),
    }
    plots.all_reduce(results["speed"], DOCS / "all_reduce.png")
    plots.against_open_mpi(results["speed"], DOCS / "collectives.png")
    return machine("openmpi", "mpi4py", "torch"), report.collectives(results)


def run_moe(repeats):
    return machine("openmpi", "mpi4py", "numpy", "torch"), report.moe(moe.measure(repeats))


def need_isolation():
    if _ISOLATED not in os.environ:
        sys.exit("Mooncake listens on every interface, and `unshare --net` is not allowed here")


def run_pool(repeats):
    need_isolation()
    peers = machine("mooncake-transfer-engine-non-cuda", "redis", "hiredis", "transformers")
    return peers, report.stores(stores.measure(repeats)), report.kv(kv.measure(repeats))


def run_transfers(repeats):
    need_isolation()
    peers = machine("nixl-cu12", "mooncake-transfer-engine-non-cuda")
    results = transfers.measure(repeats)
    plots.transfers(results["read"], DOCS / "transfers.png")
    return peers, report.transfers(results)


def run_weights(repeats):
    return machine("numpy", "safetensors"), report.weights(weights.measure(repeats))


def run_streams(repeats):
    return (report.streams(streams.measure(repeats)),)


def run_tracing(repeats):
    return machine("numpy"), report.tracing(*tracing.measure(repeats))


def run_accuracy(_):
    return (report.accuracy(accuracy.measure()),)


def run_pytorch(repeats):
    return machine("torch", "transformers"), report.pytorch(pytorch.measure(repeats))


def run_cluster(_):
    return (report.cluster(cluster.model()),)


PARTS = {
    "collectives": run_collectives,
    "moe": run_moe,
    "transfers": run_transfers,
    "weights": run_weights,
    "streams": run_streams,
    "pool": run_pool,
    "tracing": run_tracing,
    "accuracy": run_accuracy,
    "pytorch": run_pytorch,
    "cluster": run_cluster,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    for part, model in {"pool": kv.MODEL, "pytorch": pytorch.MODEL}.items():
        if part in options.only and _ISOLATED not in os.environ:
            patterns = ["*.safetensors", "*.json", "*.txt"]
            snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*")
    os.environ["HF_HUB_OFFLINE"] = "1"
    isolate()

    for part in options.only:
        page = DOCS / ("clusters.md" if part == "cluster" else "performance.md")
        figures, marker = "\n\n".join(PARTS[part](options.repeats)), f"<!-- {part} -->"
        before, _, after = page.read_text().split(marker)
        page.write_text(f"{before}{marker}\n{figures}\n{marker}{after}")
        print(f"\n{figures}")


main()
