"""A trainer publishes weights; three independent readers run on them, and follow an update.

python examples/share_weights.py
python examples/share_weights.py --model HuggingFaceTB/SmolLM2-135M-Instruct  # needs hixl[models]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import psutil

import hixl

NUM_READERS = 3


class Perceptron:
    """Eight layers of 16 MiB. Its answer is the three highest outputs for a fixed input."""

    def __init__(self, empty=False):
        rng, shape = np.random.default_rng(0), (2048, 2048)
        self.state = {
            f"layer{n}": rng.random(shape, "float32") - 0.5 for n in range(8 * (not empty))
        }

    def use(self, weights):
        self.state = weights

    def answer(self):
        signal = np.ones(2048, "float32")
        for matrix in self.state.values():
            signal = np.tanh(matrix @ signal / 16)
        return str(np.argsort(-signal)[:3].tolist())

    def train(self):
        self.state["layer7"] *= -1


class LanguageModel:
    PROMPT = "The capital of France is"

    def __init__(self, model_id, empty=False):
        import torch
        import transformers
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
        from transformers.initialization import no_init_weights

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(1)
        self.torch, self.tokenizer = torch, AutoTokenizer.from_pretrained(model_id)
        if empty:
            with no_init_weights():  # memory that is never touched costs nothing
                config = AutoConfig.from_pretrained(model_id)
                self.state = AutoModelForCausalLM.from_config(config, dtype="float32").eval()
        else:
            self.state = AutoModelForCausalLM.from_pretrained(model_id, dtype="float32")

    def use(self, weights):
        weights.load_into(self.state)

    def answer(self):
        prompt = self.tokenizer(self.PROMPT, return_tensors="pt")
        tokens = self.state.generate(**prompt, max_new_tokens=8, do_sample=False)
        return self.tokenizer.decode(tokens[0])

    def train(self):
        batch = self.tokenizer(f"{self.PROMPT} wherever you left it.", return_tensors="pt")
        self.state.requires_grad_(False)
        trained = [each.requires_grad_() for each in list(self.state.parameters())[-12:]]
        optimizer = self.torch.optim.Adam(trained, lr=1e-3)
        for _ in range(12):
            self.state(**batch, labels=batch.input_ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def build(model_id, empty=False):
    return LanguageModel(model_id, empty) if model_id else Perceptron(empty)


def read(model_id, name):
    """A reader: answers once for each version. Without `name`, it loads a private copy."""
    model, weights = build(model_id, empty=bool(name)), None
    for _ in sys.stdin:
        if name:
            weights = weights.wait_for_newer() if weights else hixl.weights.attach(name)
            model.use(weights)
        print(json.dumps(model.answer()), flush=True)


def start_readers(stack, model_id, name):
    command = [sys.executable, __file__, f"--model={model_id}", f"--read={name}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(NUM_READERS)]


def check(readers, expected, what):
    for reader in readers:
        print(file=reader.stdin, flush=True)
    answers = [json.loads(reader.stdout.readline()) for reader in readers]
    if answers != [expected] * NUM_READERS:
        sys.exit(f"{what}: expected {expected!r}, but the readers say {answers}")
    print(f"{what}: all {NUM_READERS} readers say {expected!r}, as the trainer does")


def pss_mib(readers):
    return sum(psutil.Process(reader.pid).memory_full_info().pss for reader in readers) / 2**20


def train(model_id):
    model, name = build(model_id), f"example-{os.getpid()}"
    with ExitStack() as stack:
        readers = start_readers(stack, model_id, "")
        check(readers, model.answer(), "plain loads")
        unshared_mib = pss_mib(readers)

    with hixl.weights.Publisher(name) as publisher, ExitStack() as stack:
        readers = start_readers(stack, model_id, name)
        for version in (1, 2):
            if version > 1:
                model.train()
            start = time.perf_counter()
            publisher.publish(model.state)
            took_ms = (time.perf_counter() - start) * 1000
            check(readers, model.answer(), f"version {version}, published in {took_ms:.0f} ms")
        size_mib = hixl.weights.attach(name).nbytes / 2**20
        publisher.close()  # so that the readers' PSS counts all of the shared memory
        shared_mib = pss_mib(readers)
    print(f"the weights take {size_mib:.0f} MiB; the readers' total PSS is")
    print(f"  {unshared_mib:6.0f} MiB without sharing\n  {shared_mib:6.0f} MiB with it")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="", help="a Hugging Face model; by default, a NumPy one")
parser.add_argument("--read", help=argparse.SUPPRESS)
options = parser.parse_args()
if options.read is None:
    train(options.model)
else:
    read(options.model, options.read)
