"""lm-evaluation-harness must score a model through `hixl serve` as it does in its own process.

pip install 'lm-eval[api]' accelerate
python benchmarks/lm_eval_check.py [MODEL]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3  # of a sum of log probabilities
FACTS = [  # a text, its right ending, and two wrong ones
    ("The capital of France is", "Paris", "Madrid", "a large river"),
    ("Bees live in a hive and make", "honey", "cheese", "wooden chairs"),
    ("Seven times eight equals", "56", "54", "sixty-four"),
    ("In German, one says goodbye with", "Tschüß", "こんにちは", "🦜"),
    ("Water freezes at zero degrees and becomes", "ice", "steam", "sand"),
    ("The planet closest to the sun is", "Mercury", "Venus", "the Moon"),
]
TASKS = {  # one for each kind of request that the harness makes
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{text}} {{choices[0]}}.",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    lines = (json.dumps({"text": text, "choices": choices}) for text, *choices in FACTS)
    (data := Path(folder, "facts.jsonl")).write_text("\n".join(lines))
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    common["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": folder}
    for name, task in TASKS.items():
        Path(folder, f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def evaluate(folder, kind, **arguments):
    """Return the scores, and what the model replied to each request."""
    tasks = TaskManager(include_path=folder, include_defaults=False)
    options = {"batch_size": 4, "bootstrap_iters": 0, "device": "cpu"}
    found = lm_eval.simple_evaluate(kind, arguments, list(TASKS), task_manager=tasks, **options)
    replies = {name: [each["resps"] for each in found["samples"][name]] for name in TASKS}
    metrics = {name: task["metric_list"][0]["metric"] for name, task in TASKS.items()}
    return {key: found["results"][name][f"{key},none"] for name, key in metrics.items()}, replies


def main(folder):
    write_tasks(folder)
    expected_scores, expected = evaluate(folder, "hf", pretrained=MODEL, dtype="float32")
    command = [sys.executable, "-m", "launcher", "serve", "--model", MODEL, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+/v1", server.stdout.readline())[0] + "/completions"
            scores, replies = evaluate(folder, "local-completions", model=MODEL, base_url=url)
        finally:
            server.terminate()
    # A reply to "choose" is a log probability, and whether greedy decoding gives that ending.
    difference = max(
        np.abs(np.array(replies[name], float) - np.array(expected[name], float)).max()
        for name in ("choose", "perplexity")
    )
    has_same_texts = replies["generate"] == expected["generate"]
    print(f"in process: {expected_scores}\nserved:     {scores}")
    print(f"largest difference: {difference:.1e}; the same generated texts: {has_same_texts}")
    return int(not (difference < TOLERANCE and has_same_texts))


with tempfile.TemporaryDirectory() as temporary:
    sys.exit(main(temporary))
