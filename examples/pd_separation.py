"""Long prompts arrive among running chats. Where does separating prefill from decode pay off?

python examples/pd_separation.py  # needs hixl[serve]
python examples/pd_separation.py --model HuggingFaceTB/SmolLM2-135M-Instruct --plot pd.png

`hixl bench serve` sends the same requests, at several rates, to servers with two workers each, and
so with the same cores. In the separated server, one worker computes prompts and the other answers.
In a colocated one, both do both, and cut prompts into chunks so that running answers go on.
"""

import argparse
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from launcher.bench.serve import HEADING, Objectives, format_row, plot

HIXL = [sys.executable, "-m", "launcher"]
# Four chats for each long prompt, as PROMPT:ANSWER:SHARE in tokens. The toy model is much faster.
TOY = {"mix": ["64:24:4", "2000:8:1"], "rates": [10, 30], "objectives": [2, 0.05]}
REAL = {"mix": ["48:40:4", "640:8:1"], "rates": [0.6, 1.2, 2.4], "objectives": [4, 0.25]}


@contextmanager
def serving(model, prefill, decode, chunk_tokens):
    options = f"--port 0 --prefill {prefill} --decode {decode} --chunk-tokens {chunk_tokens}"
    command = [*HIXL, "serve", "--model", model, *options.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+/v1", server.stdout.readline())
            yield url[0] if url else sys.exit("the server did not start")
        finally:
            server.terminate()


def measure(url, options):
    command = [*HIXL, "bench", "serve", "--url", url, "--json", "--seed", str(options.seed)]
    command += [f"--mix={each}" for each in options.mix] + [f"--rate={r}" for r in options.rates]
    command += [f"--requests={options.requests}", f"--first-token={options.objectives[0]}"]
    command += [f"--inter-token={options.objectives[1]}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"the benchmark failed: {done.stdout}")
    return json.loads(done.stdout)["rows"]


def compare(rows):
    """Say which server is best at one rate, by each figure."""

    def best(title, cost):
        first, second, *_ = sorted(rows, key=lambda name: cost(rows[name]))
        if cost(rows[second]) <= 1.05 * cost(rows[first]):
            return f"{title}: {first} and {second} are within 5%"
        return f"{title}: {first}, by {cost(rows[second]) / cost(rows[first]):.2f}x"

    return [
        best("p99 between tokens", lambda row: row["inter_token_s"]["p99"]),
        best("median first token", lambda row: row["first_token_s"]["p50"]),
        best("p99 first token", lambda row: row["first_token_s"]["p99"]),
        "within both objectives: "
        + ", ".join(f"{name} {row['within_objectives']:.0%}" for name, row in rows.items()),
    ]


def report(results, options):
    for rows in zip(*results.values(), strict=True):
        print(f"\nAt {rows[0]['rate']:.3g} requests a second:")
        print(*(f"  {line}" for line in compare(dict(zip(results, rows, strict=True)))), sep="\n")

    # Batching changes the rounding, so a near tie between two tokens may rarely go the other way.
    checksums = [[each for row in rows for each in row["checksums"]] for rows in results.values()]
    num_same = sum(len(set(each)) == 1 for each in zip(*checksums, strict=True))
    print(f"\n{num_same} of {len(checksums[0])} requests got the same answer from every server")
    if options.json:
        options.json.write_text(json.dumps(results))
    if options.plot:
        plot(results, Objectives(*options.objectives), options.plot)
    if num_same < 0.9 * len(checksums[0]):
        sys.exit("the servers gave different answers")


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="toy")
    parser.add_argument("--rates", type=float, nargs="+", help="requests a second")
    parser.add_argument("--requests", type=int, default=15, help="for each rate")
    parser.add_argument("--mix", nargs="+", help="as for hixl bench serve")
    parser.add_argument(
        "--objectives", type=float, nargs=2, help="first token, between tokens; in s"
    )
    parser.add_argument(
        "--chunks", type=int, nargs="+", default=[256], help="of the colocated servers"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="a PNG file; needs hixl[plots]")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    parser.set_defaults(**TOY if parser.parse_known_args()[0].model == "toy" else REAL)
    return parser.parse_args()


def main():
    options = parse_options()
    servers = {"separated": (1, 1, 256)} | {f"colocated/{n}": (0, 2, n) for n in options.chunks}
    results = {}
    for name, layout in servers.items():
        with serving(options.model, *layout) as url:
            results[name] = measure(url, options)
        print(f"{name}\n{HEADING}", *map(format_row, results[name]), sep="\n", flush=True)
    report(results, options)


if __name__ == "__main__":
    main()
