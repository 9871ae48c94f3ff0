"""Measures `hixl serve`: separated against colocated, its scheduling, and its throughput."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from benchmarks.kv import MODEL
from benchmarks.tables import table
from kvpool.serving import Cluster
from kvpool.serving.worker import DEFAULT_CHUNK_TOKENS

ROOT = Path(__file__).parents[1]
HIXL = [sys.executable, "-m", "launcher"]
VLLM = Path(os.environ.get("VLLM", ROOT / ".venv-vllm"))  # as `make vllm` builds it
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "no_proxy": "*",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
}
# `vllm serve` looks up a package named vllm, and the CPU build has another name.
VLLM_SERVE = "from vllm.entrypoints.launchers.api_server.entry import main; main()"
BATCH = "--requests 16 --mix 128:32 --rate inf"


def sweep(plot_path):
    """The rows of examples/pd_separation.py, by server."""
    with tempfile.NamedTemporaryFile() as figures:
        options = ["--model", MODEL, "--chunks", "256", "32", "--requests", "30"]
        command = [sys.executable, ROOT / "examples/pd_separation.py", *options]
        subprocess.run([*command, "--plot", plot_path, "--json", figures.name], check=True)
        return json.load(figures)


def report_sweep(servers, targets):
    rows = []
    for at_rate in zip(*servers.values(), strict=True):
        rate = f"{at_rate[0]['rate']:.2g}"
        for name, row in zip(servers, at_rate, strict=True):
            times_s = [
                row[key][p] for key in ("first_token_s", "inter_token_s") for p in ("p50", "p99")
            ]
            good = f"{row['goodput']:.2f}", f"{row['within_objectives']:.0%}"
            rows.append([rate, name, *(f"{1e3 * each:,.0f}" for each in times_s), *good])
        separated, colocated, _ = at_rate
        gain = colocated["inter_token_s"]["p99"] / separated["inter_token_s"]["p99"]
        targets.at_least(f"p99 between tokens, colocated / separated, {rate}/s", gain, 3)
        loss = separated["first_token_s"]["p50"] / colocated["first_token_s"]["p50"]
        targets.under(f"Median first token, separated / colocated, {rate}/s", loss, 1.25)
    times = "First token, median ms", "p99", "Between tokens, median ms", "p99"
    return table(["Requests/s", "Server", *times, "Goodput", "Within both objectives"], rows)


def scheduling(router, repeats):
    """Seconds to the first and second token of each sample, by case. All use the same workers."""
    random, samples, ways = np.random.default_rng(0), {}, ["none", "pull", "push"]

    def prompt(length):
        return random.integers(100, 40_000, length).tolist()

    def run(case, tokens, **options):
        time.sleep(0.05)  # for the previous prompt's copy to the pool
        request = router.submit(tokens, 2, salt=case, stop_tokens=(), **options)
        samples.setdefault(case, []).append(request.times_s)
        return tuple(request.result())

    def hand_over(way, tokens):
        router.hand_over = "push" if way == "push" else "pull"
        return run(way, tokens, worker="prefill0" if way == "none" else None)

    for turn in range(3 * repeats):
        tokens = prompt(DEFAULT_CHUNK_TOKENS)
        if len({hand_over(way, tokens) for way in np.roll(ways, turn)}) > 1:
            raise SystemExit("a hand-over changed the answer")
    router.hand_over = "pull"
    for _ in range(repeats):
        run("short", prompt(16))
        long = router.submit(prompt(4096), 1)
        run("short behind long", prompt(16))  # a chunk has just begun
        long.cancel()
        router.submit(prompt(1), 1, worker="prefill0").result()  # until the last chunk has ended
    return {case: np.array(times_s) for case, times_s in samples.items()}


def report_scheduling(samples, targets):
    times_s = {case: np.median(each, axis=0) for case, each in samples.items()}

    def row(title, case, remark=""):
        return [title, *(f"{1e3 * each:,.0f} ms" for each in times_s[case]), remark]

    def added(case):
        share = np.median(samples[case][:, 0] / samples["none"][:, 0]) - 1
        return targets.under(f"A {case} adds to the first token", share, 0.05, "{:+.1%}")

    wait_s = times_s["short behind long"][0] - times_s["short"][0]
    chunks = targets.under("Chunks that a short prompt waits", wait_s / times_s["none"][0], 2)
    rows = [
        row("One chunk of 256 tokens, with no hand-over", "none"),
        *(row(f"With a {case}", case, f"{added(case)} to the first") for case in ("pull", "push")),
        row("16 tokens", "short"),
        row("The same, just behind 4,096 tokens", "short behind long", f"It waits {chunks} chunks"),
    ]
    return table(["Prompt", "First token", "Second token", ""], rows)


def vllm_version():
    code = "from importlib.metadata import version; print(version('vllm-cpu'))"
    if not (VLLM / "bin/python").exists():
        raise SystemExit(f"there is no vLLM in {VLLM}: run `make vllm` first")
    return subprocess.check_output([VLLM / "bin/python", "-c", code], text=True).strip()


@contextmanager
def servers():
    """A router for `scheduling`, and the URLs of the HTTP servers. All have run a first request."""
    vllm = "--dtype float32 --max-model-len 1024 --kv-cache-memory-bytes 536870912 --enforce-eager"
    commands = {
        "hixl, colocated": [*HIXL, "serve", "--model", MODEL, "--prefill", "0", "--decode", "2"],
        "hixl, separated": [*HIXL, "serve", "--model", MODEL],
        "vLLM": [VLLM / "bin/python", "-P", "-c", VLLM_SERVE, "--model", MODEL, *vllm.split()],
    }
    with ExitStack() as stack:
        started = [_start(stack, command, 8000 + n) for n, command in enumerate(commands.values())]
        urls = dict(zip(commands, (_wait_for(*each) for each in started), strict=True))
        router = stack.enter_context(Cluster(MODEL, prefill=1, decode=1)).router
        router.submit(range(2 * DEFAULT_CHUNK_TOKENS), 2).result()
        for url in urls.values():
            _bench(url, "--requests 2 --mix 128:2 --rate inf")
        yield router, urls


def throughput(urls, repeats):
    """Generated tokens a second, and the share of answers that equal vLLM's."""
    rows = {name: [] for name in urls}
    for seed in range(repeats):
        for name, url in urls.items():
            rows[name] += _bench(url, f"--seed {seed} {BATCH}")
    checksums = {name: np.array([row["checksums"] for row in rows[name]]) for name in rows}
    return {
        name: (
            statistics.median(row["tokens_per_s"] for row in rows[name]),
            np.mean(checksums[name] == checksums["vLLM"]),
        )
        for name in rows
    }


def report_throughput(results):
    rows = [
        [name, f"{rate:.0f}", f"{rate / results['vLLM'][0]:.2f}", f"{same:.0%}"]
        for name, (rate, same) in results.items()
    ]
    return table(["", "Generated tokens a second", "Against vLLM", "Answers equal to vLLM's"], rows)


def _bench(url, options):
    command = [*HIXL, "bench", "serve", "--url", url, "--json", *options.split()]
    return json.loads(subprocess.check_output(command))["rows"]


def _start(stack, command, port):
    """The benchmarks have a network namespace of their own, so every port is free."""
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, env=os.environ | VLLM_ENV, stdout=log, stderr=log)
    stack.enter_context(server)
    stack.callback(server.terminate)
    return server, log, f"http://127.0.0.1:{port}/v1"


def _wait_for(server, log, url):
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"{url}/models", timeout=5):
            return url
        time.sleep(0.5)
    log.seek(0)
    raise SystemExit(f"{server.args} did not start:\n{log.read()[-3000:]}")
