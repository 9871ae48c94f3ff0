"""The vLLM connector against a real vLLM: `make vllm`. Each engine is a process of its own."""

import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import kvpool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_PROMPTS = 4
ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",
}


def prompt(number):
    filler = " ".join(f"Note {number}-{n}: the river runs to the sea." for n in range(55))
    return f"{filler} The capital of France is"


def engine(address, version):
    """Replies to each input line, which gives a prompt's number, a length and a fault to inject."""
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig

    from kvpool.pool.strided import StridedBlocks

    connector = address and KVTransferConfig(
        kv_connector="HixlConnector",
        kv_connector_module_path="kvpool.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"pool": address, "weight_version": version},
    )
    options = {"max_model_len": 1024, "enforce_eager": True, "enable_prefix_caching": False}
    llm = LLM(
        MODEL,
        dtype="float32",
        kv_cache_memory_bytes=256 << 20,
        kv_transfer_config=connector or None,
        **options,
    )
    load = StridedBlocks.load

    def corrupt(self, client, keys, blocks):
        are_there = load(self, client, keys, blocks)
        for array in self._arrays:
            array[blocks] = 0
        return are_there

    def evict(self, client, keys, blocks):
        client.remove(keys[2:])
        return load(self, client, keys, blocks)

    def crash(*_):
        raise SystemExit("failing in the middle of a step, on purpose")

    for line in sys.stdin:
        number, num_tokens, fault = json.loads(line)
        if fault == "reset":
            llm.reset_prefix_cache(reset_connector=True)
        if fault == "crash":
            llm.apply_model(lambda model: model.model.layers[9].register_forward_hook(crash) and 0)
        StridedBlocks.load = {"corrupt": corrupt, "evict": evict}.get(fault, load)
        sampling, since = SamplingParams(temperature=0, max_tokens=num_tokens), time.perf_counter()
        (result,) = llm.generate(prompt(number), sampling, use_tqdm=False)
        seconds = time.perf_counter() - since
        print(
            "\n=",
            json.dumps([result.outputs[0].text, seconds, len(result.prompt_token_ids)]),
            flush=True,
        )


class Engine(subprocess.Popen):
    def __init__(self, pool=None, version=""):
        command = [sys.executable, "-P", __file__, pool.address if pool else "", version]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__(command, env={**os.environ, **ENV}, **pipes)
        self._pool = pool

    def generate(self, number, num_tokens=12, fault=None):
        """The text, the seconds, the prompt's length, and the blocks that came from the pool."""
        hits = self._pool.stats()["hits"] if self._pool else 0
        print(json.dumps([number, num_tokens, fault]), file=self.stdin, flush=True)
        answer = next((line[1:] for line in self.stdout if line.startswith("= ")), None)
        if answer is None:
            raise SystemExit("an engine has ended")
        return *json.loads(answer), (self._pool.stats()["hits"] if self._pool else 0) - hits


def require(condition, what):
    print(f"{'ok    ' if condition else 'FAILED'} {what}", flush=True)
    if not condition:
        raise SystemExit(1)


def complete(server, number):
    """Request a completion over HTTP, as soon as the server listens."""
    body = {"model": MODEL, "prompt": prompt(number), "max_tokens": 12, "temperature": 0}
    url, headers = "http://127.0.0.1:8000/v1/completions", {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return json.load(direct.open(request, timeout=300))["choices"][0]["text"]
        except urllib.error.HTTPError:
            raise
        except OSError:
            time.sleep(1)
    raise SystemExit("vllm serve did not come up")


def check_the_manual(wanted):
    """Run the two commands of docs/vllm.md, with the options that a small machine needs."""
    page = (Path(__file__).parents[1] / "docs/vllm.md").read_text()
    typed = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("MODEL", MODEL)
    pool_command, vllm_command = map(shlex.split, typed.split("\n", 1))
    vllm_command += [
        *("--host=127.0.0.1", "--dtype=float32", "--max-model-len=1024", "--enforce-eager"),
        *("--no-enable-prefix-caching", f"--kv-cache-memory-bytes={256 << 20}"),
    ]
    env = {**os.environ, **ENV, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with ExitStack() as stack:
        # The command looks up a package named vllm, and this build is named vllm-cpu.
        env["PYTHONPATH"] = stack.enter_context(tempfile.TemporaryDirectory())
        (alias := Path(env["PYTHONPATH"], "vllm-0.dist-info")).mkdir()
        version = metadata.version("vllm-cpu")
        (alias / "METADATA").write_text(f"Name: vllm\nVersion: {version}+cpu\n")

        def start(command, **options):
            process = stack.enter_context(subprocess.Popen(command, env=env, **options))
            stack.callback(process.terminate)
            return process

        start(pool_command, stdout=subprocess.PIPE).stdout.readline()
        server, client = start(vllm_command), stack.enter_context(kvpool.connect("default"))
        texts = complete(server, 0), complete(server, 0)
        is_right = texts == (wanted, wanted) and client.stats()["hits"] > 0
        require(is_right, "`vllm serve` gives the same text, the second time from the pool")


def main():
    with (
        kvpool.Pool(1 << 30) as pool,
        Engine() as plain,
        Engine(pool) as first,
        Engine(pool) as second,
    ):
        wanted, _, length, _ = plain.generate(0)
        text, _, _, hits = first.generate(0)
        require(text == wanted and not hits, f"the connector changes nothing: {text!r}")
        text, _, _, hits = second.generate(0)
        require(
            text == wanted and hits == (length - 1) // 128,
            f"another process loads {128 * hits} of {length} tokens, and gives the same text",
        )
        text = second.generate(0, fault="corrupt")[0]
        require(text != wanted, f"control: with the loaded blocks zeroed the text is {text!r}")
        text, _, _, hits = second.generate(0, fault="evict")
        require(text == wanted and hits == 2, "blocks that vanish before their load are recomputed")

        times = {"without the connector": [], "on a miss, saving": [], "on a hit": []}
        for number in range(1, 1 + NUM_PROMPTS):
            answers = [each.generate(number, num_tokens=1) for each in (plain, first, second)]
            if len({text for text, *_ in answers}) > 1 or not answers[-1][-1]:
                require(False, f"prompt {number} gave {answers}")
            for samples, (_, seconds, *_) in zip(times.values(), answers, strict=True):
                samples.append(seconds)
        for label, samples in times.items():
            print(f"first token {label}: {statistics.median(samples):.2f} s")

        text, _, _, hits = second.generate(0, fault="reset")
        require(text == wanted and hits, "after a reset, the same weights find their KV again")
        with Engine(pool, "2") as other:
            require(not other.generate(0, 1)[-1], "nothing is loaded for another weight version")
            num_values = pool.stats()["num_values"]
            other.communicate(json.dumps([99, 1, "crash"]) + "\n")
            has_saved = pool.stats()["num_values"] > num_values
            require(other.returncode and not has_saved, "a step that fails saves nothing")
    check_the_manual(wanted)


if __name__ == "__main__":
    engine(*sys.argv[1:]) if sys.argv[1:] else main()
