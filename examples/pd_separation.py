"""Serve the same requests twice: with separate prefill and decode workers, and with combined ones.

python examples/pd_separation.py
python examples/pd_separation.py --model HuggingFaceTB/SmolLM2-135M-Instruct  # needs hixl[models]
"""

import argparse
import sys
import time

import numpy as np

from kvpool.serving import Cluster
from kvpool.serving.text import load_tokenizer

NOTES = [
    "The library opens at nine and closes at six. It lends books for three weeks. "
    "The reading room is on the second floor, and the children's books are on the first. ",
    "The ferry leaves the harbour every hour, and the crossing takes forty minutes. "
    "A ticket costs twelve euros. Bicycles travel free, but cars must be booked. ",
]
QUESTIONS = [
    ["When does the library close?", "Where is the reading room?", "How long can I keep a book?"],
    ["How long is the crossing?", "What does a ticket cost?", "Can I bring a bicycle?"],
]


def serve(options, prompts, **workers):
    with Cluster(options.model, hand_over=options.hand_over, **workers) as cluster:
        router = cluster.router
        for worker in router.workers():  # warm up, on a prompt that shares nothing
            router.submit([1, 2, 3], 2, worker=worker.name).result()
        start, requests = time.perf_counter(), []
        for prompt in prompts:
            requests.append(router.submit(prompt, options.max_tokens))
            time.sleep(options.gap)
        answers = [request.result() for request in requests]
        seconds = time.perf_counter() - start

    gaps_ms = 1000 * np.concatenate([np.diff(request.times_s) for request in requests])
    return answers, {
        "time to first token, median, ms": 1000 * np.median([r.times_s[0] for r in requests]),
        "between tokens, median, ms": np.median(gaps_ms),
        "between tokens, 99th percentile, ms": np.percentile(gaps_ms, 99),
        "prompt tokens found cached, %": 100
        * sum(r.cached_tokens for r in requests)
        / sum(map(len, prompts)),
        "KV handed over, MiB": sum(request.moved_bytes for request in requests) / 2**20,
        "all requests, ms": 1000 * seconds,
    }


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="toy")
parser.add_argument("--prefill", type=int, default=1)
parser.add_argument("--decode", type=int, default=1)
parser.add_argument("--hand-over", choices=["pull", "push"], default="pull")
parser.add_argument("--max-tokens", type=int, default=32)
parser.add_argument("--gap", type=float, help="seconds between requests")
options = parser.parse_args()
options.gap = (0.03 if options.model == "toy" else 1.0) if options.gap is None else options.gap

tokenizer = load_tokenizer(options.model)
asked = [(NOTES[topic] * 6, QUESTIONS[topic][turn]) for turn in range(3) for topic in range(2)]
prompts = [tokenizer.encode_chat([{"role": "user", "content": notes + q}]) for notes, q in asked]
answers, separated = serve(options, prompts, prefill=options.prefill, decode=options.decode)
expected, together = serve(options, prompts, both=options.prefill + options.decode)
if answers != expected:
    sys.exit("the two ways of serving gave different tokens")

if options.model != "toy":
    for (_, question), answer in zip(asked, answers, strict=True):
        print(f"{question} {tokenizer.decode(answer)!r}")
print(f"{len(prompts)} prompts of about {len(prompts[0])} tokens; the same answers both ways")
print(f"{'':38}{'separated':>11}{'together':>11}")
for figure in separated:
    print(f"{figure:38}{separated[figure]:11.1f}{together[figure]:11.1f}")
