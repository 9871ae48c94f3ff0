"""An RL rollout with a long tail, with and without moving running requests between workers.

python examples/rollout_rebalance.py

As in most RL frameworks, all samples of a prompt start on one worker. A hard prompt has long
answers, so its worker is still busy when the others have finished.
"""

import argparse
import statistics
import sys
import time

import numpy as np

from kvpool.serving import Cluster

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="toy")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--lengths", type=int, nargs="+", default=[30, 400, 20, 50], help="of answers")
parser.add_argument("--samples", type=int, default=12, help="number of samples for each prompt")
parser.add_argument("--repeats", type=int, default=3)
options = parser.parse_args()

rng = np.random.default_rng(0)
prompts = rng.integers(32, 127, (len(options.lengths), 200)).tolist()
lengths = (np.array(options.lengths)[:, None] * rng.uniform(0.6, 1.4, options.samples) + 1).astype(
    int
)


def roll_out(router):
    names, start = [worker.name for worker in router.workers()], time.perf_counter()
    requests = [
        router.submit(
            prompts[number],
            int(length),
            temperature=1,
            seed=sample,
            stop_tokens=[],
            worker=names[number % len(names)],
        )
        for (number, sample), length in np.ndenumerate(lengths)
    ]
    answers = [request.result() for request in requests]
    return time.perf_counter() - start, answers, sum(request.num_moves for request in requests)


with Cluster(options.model, both=options.workers) as cluster:
    runs = {False: [], True: []}
    for _ in range(options.repeats):
        for cluster.router.rebalance, results in runs.items():
            results.append(roll_out(cluster.router))

if any(answers != runs[False][0][1] for results in runs.values() for _, answers, _ in results):
    sys.exit("moving requests changed their tokens")
fixed_s, moved_s = (statistics.median(seconds for seconds, _, _ in each) for each in runs.values())
print(f"{lengths.size} samples, {lengths.sum()} tokens, the same in every run")
print(f"without moves:  {fixed_s:.2f} s")
print(f"with {runs[True][-1][2]:3} moves: {moved_s:.2f} s, {fixed_s / moved_s:.2f}x as fast")
