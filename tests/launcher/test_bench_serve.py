"""The parts of `hixl bench serve`. tests/kvpool/test_api.py runs it against a server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from click.testing import CliRunner

from hixl import UsageError
from launcher.bench.arrivals import Arrival, at_rate, parse_shape, poisson, read_arrivals
from launcher.bench.openai_client import OpenAiClient, Timing
from launcher.bench.serve import Objectives, plot, summarize
from launcher.commands.bench_serve import serve


def test_poisson_arrivals_have_the_rate_and_the_mix():
    arrivals = at_rate(poisson([parse_shape("8:4:3"), parse_shape("99:2")], 2000, 0), 5)
    gaps_s = np.diff([each.at_s for each in arrivals])
    assert gaps_s.mean() == pytest.approx(0.2) and gaps_s.std() == pytest.approx(0.2, rel=0.1)
    assert sum(each.prompt_tokens == 99 for each in arrivals) == 500


def test_prompts_share_exactly_the_blocks_that_the_trace_says(tmp_path):
    requests = [(900, 1100, [1, 2, 3]), (400, 700, [1, 2]), (1400, 1024, [1, 4])]
    lines = (
        json.dumps({"timestamp": ms, "input_length": n, "output_length": 0, "hash_ids": ids})
        for ms, n, ids in requests
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    arrivals = read_arrivals(path, 9, 4)
    assert [each[:3] for each in arrivals] == [(0, 175, 1), (0.5, 275, 1), (1, 256, 1)]
    short, long, other = (each.prompt([0], number) for number, each in enumerate(arrivals))
    assert long[:175] == short and long[:128] == other[:128] and long[128:144] != other[128:144]
    assert arrivals[0].prompt([1], 0)[:16] != short[:16]

    path.write_text('\n{"timestamp": 1, "input_length": -1, "output_length": 1}')
    with pytest.raises(UsageError, match=r"line 2: .*input_length"):
        read_arrivals(path, 9, 1)


def test_goodput_counts_the_requests_within_both_objectives(tmp_path):
    timings = [
        Timing(0, [0.5, 0.6, 0.7], num_tokens=3),
        Timing(1, [3, 3.1], num_tokens=2),  # a late first token
        Timing(2, [2.5, 2.6, 5], num_tokens=3),  # a pause
        Timing(3, [3.25], num_tokens=1),
        Timing(4, [4.1], error="lost"),
    ]
    row = summarize([Arrival(n, 1, 1) for n in range(5)], timings, objectives := Objectives(1, 0.2))
    figures = "rate", "done", "failed", "goodput", "tokens_per_s"
    assert [row[name] for name in figures] == [1, 4, 1, 2 / 5, 9 / 5]
    assert (row["first_token_s"]["p50"], row["inter_token_s"]["p50"]) == pytest.approx((0.5, 0.1))
    plot({"a $model": [row]}, objectives, tmp_path / "load.svg")
    assert "Goodput" in (tmp_path / "load.svg").read_text()


@pytest.mark.parametrize(
    ("events", "error"),
    [
        (
            [{"choices": [{"text": "a"}]}, {"choices": [{"text": "b", "finish_reason": "stop"}]}],
            None,
        ),
        ([{"choices": [{"text": "a"}]}], "without a finish reason"),
        ([{"error": {"message": "overloaded"}}], "overloaded"),
        ([[1]], "does not follow"),
    ],
)
def test_only_a_complete_stream_counts(events, error):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            lines = [": a comment", *(f"data:{json.dumps(each)}" for each in events)]
            self.wfile.write("\r\n\r\n".join(["HTTP/1.0 200 OK", *lines]).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        (thread := threading.Thread(target=server.handle_request)).start()
        client = OpenAiClient(f"http://127.0.0.1:{server.server_port}/v1", "m", None, False, 20)
        timing = client.complete([1], 2, 0)
        thread.join()
    if error is None:
        assert (timing.error, timing.text, timing.num_tokens) == (None, "ab", 2)
    else:
        assert error in timing.error


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--mix 0:5", "PROMPT:ANSWER"),
        ("--rate nan", "must be a number"),
        ("--shrink 2", "only for a --trace"),
        ("--trace absent.jsonl", "cannot read absent.jsonl"),
        ("--plot load.txt", ".png, .svg or .pdf"),
        ("", "must begin with http"),
    ],
)
def test_bad_options_are_refused_before_any_request(options, cause):
    error = CliRunner().invoke(serve, ["--url", "no-url", *options.split()]).exception
    assert isinstance(error, UsageError) and cause in str(error)
