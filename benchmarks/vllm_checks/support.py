"""What the checks against a real vLLM share. `make vllm` runs them, with only loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [7 * n % 500 for n in range(300)]
SMALL = {"max_model_len": 1024, "kv_cache_memory_bytes": 32 << 20, "enforce_eager": True}
TINY = {**SMALL, "dtype": "float32", "skip_tokenizer_init": True}

os.environ.update(
    PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_LOGGING_LEVEL="ERROR",
    LMCACHE_DISABLE_BANNER="1",
    LMCACHE_LOG_LEVEL="ERROR",
    LMCACHE_MP_TRANSFER_MODE="lmcache_driven",  # faster than its default for a CPU
    OMP_NUM_THREADS="1",
    TORCH_COMPILE_DISABLE="1",  # vLLM compiles some functions even in eager mode
    PYTHONWARNINGS="ignore::FutureWarning",
    no_proxy="*",
    HIXL_SECRET="a secret that all the hosts share",
)


def require(condition, what):
    print(f"{'ok    ' if condition else 'FAILED'} {what}", flush=True)
    if not condition:
        raise SystemExit(1)


def run_chosen(*checks):
    """Run the checks that the command line names, or all, each with an empty folder."""
    by_name = {check.__name__: check for check in checks}
    for name in sys.argv[1:] or by_name:
        since = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            by_name[name](folder)
        print(f"       {name} took {time.monotonic() - since:.0f} s", flush=True)


def save_model(folder, step=0, model_type="llama", **settings):
    """Save a tiny random model, whose tokens change if any KV or sum is wrong.

    The steps differ in one linear layer only, whose weight vLLM keeps in no tensor.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, **sizes | counts | settings, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config)
    if step:
        weight = model.model.layers[0].mlp.down_proj.weight
        weight.data = weight.data.roll(step, 0)
    model.save_pretrained(folder)


def connector(**extra):
    """The manual's `kv_transfer_config`, with other extra options."""
    page = (ROOT / "docs/vllm-kv.md").read_text()
    config = json.loads(re.search(r"--kv-transfer-config '(.*?)'", page, re.DOTALL)[1])
    return {**config, "kv_connector_extra_config": extra}


def generate(llm, prompt=PROMPT, max_tokens=8, salt=None, params=None, **options):
    """Return vLLM's result for greedy decoding. `params` are the `kv_transfer_params`."""
    from vllm import SamplingParams

    extra = params and {"kv_transfer_params": params}
    sampling = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False, extra_args=extra
    )
    request = {"prompt_token_ids": prompt, "cache_salt": salt}
    return llm.generate(request, sampling, use_tqdm=False, **options)[0]


def eventually(condition, within_s=30):
    """Return whether the condition comes true in time."""
    deadline = time.monotonic() + within_s
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_true


def tokens(result):
    return list(result.outputs[0].token_ids)


class Process(ProcessPoolExecutor):
    """A process that runs functions, one at a time. A vLLM engine needs a process of its own."""

    def __init__(self, **env):
        context = get_context("forkserver")
        context.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"])
        super().__init__(1, context, _update_environment, [env])

    def __call__(self, function, *args, **options):
        return self.submit(function, *args, **options).result()


def _update_environment(env):
    os.environ.update(env)


def in_process(function, *args, **options):
    with Process() as process:
        return process(function, *args, **options)


class Host(NamedTuple):
    ip: str
    interface: str
    enter: tuple[str, ...] = ()  # the command that runs a program there


@contextmanager
def two_hosts():
    """Yield this host and another one, which is a network namespace at the end of a cable."""
    holder = ["unshare", "--net", "sh", "-c", "echo; cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        enter = "nsenter", "--net", f"--target={other.pid}"
        hosts = Host("192.0.2.1", "cable"), Host("192.0.2.2", "cable", enter)

        def ip(host, command):
            subprocess.run([*host.enter, "ip", *command.split()], check=True)

        ip(hosts[0], f"link add cable type veth peer cable netns {other.pid}")
        for host in hosts:
            ip(host, f"address add {host.ip}/24 dev cable")
            ip(host, "link set cable up"), ip(host, "link set lo up")
        yield hosts
        ip(hosts[0], "link delete cable")


class Server(AbstractContextManager):
    """`vllm serve`. Its options are given as for the class `LLM`."""

    def __init__(self, model, env=(), host=Host("127.0.0.1", "lo"), **options):  # noqa: B008
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._ip, self._port = host.ip, free.getsockname()[1]
        self._model, self._stack = str(model), ExitStack()
        where = f"--host={host.ip}", f"--port={self._port}"
        command = [*host.enter, "vllm", "serve", self._model, *where]
        for name, value in options.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                command.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
        # The command looks up a package named vllm, and this build is named vllm-cpu.
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        (alias := Path(folder, "vllm-0.dist-info")).mkdir()
        version = metadata.version("vllm-cpu")
        (alias / "METADATA").write_text(f"Name: vllm\nVersion: {version}+cpu\n")
        env = {**os.environ, **dict(env), "PYTHONPATH": folder}
        env.update(VLLM_HOST_IP=host.ip, GLOO_SOCKET_IFNAME=host.interface)
        self._log = Path(folder, "log")
        with self._log.open("w") as log:
            command.append("--disable-uvicorn-access-log")
            self._process = psutil.Popen(command, env=env, stdout=log, stderr=log)

    def __exit__(self, failure, *_):
        if failure:
            print(self._log.read_text())
        self.kill()
        self._stack.close()

    def processes(self):
        return [self._process, *self._process.children(recursive=True)]

    def kill(self):
        if self._process.poll() is None:
            started = self.processes()
            self._process.terminate()
            for each in psutil.wait_procs(started, 10)[1]:
                each.kill()

    def open(self, path, body=None):
        """Send a request, as soon as the server listens."""
        url, headers = f"http://{self._ip}:{self._port}{path}", {"Content-Type": "application/json"}
        data = None if body is None else json.dumps({"model": self._model, **body}).encode()
        deadline = time.monotonic() + 600
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                return urllib.request.urlopen(urllib.request.Request(url, data, headers), None, 300)
            except urllib.error.HTTPError:
                raise
            except OSError:
                time.sleep(1)
        raise SystemExit("vllm serve is not running")

    def complete(self, prompt=PROMPT, max_tokens=8, **more):
        """Return the tokens of greedy decoding, and the reply's `kv_transfer_params`."""
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        body = {"prompt": prompt, "max_tokens": max_tokens, **greedy, **more}
        with self.open("/v1/completions", body) as response:
            reply = json.load(response)
        return reply["choices"][0]["token_ids"], reply.get("kv_transfer_params")

    def metric(self, name, label=""):
        with self.open("/metrics") as response:
            lines = re.findall(rf"^vllm:{name}{{(.*)}} (\S+)$", response.read().decode(), re.M)
        return sum(float(value) for labels, value in lines if label in labels)
