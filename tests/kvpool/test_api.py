"""`hixl serve`, through the real OpenAI client."""

import json
import socket
import subprocess

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvpool.serving.bodies import Chat, Completion
from kvpool.serving.text import Bytes, HuggingFace, TextStream
from tests.kvpool.models import FAULTY, all_logprobs, generate
from tests.kvpool.servers import SLOW, get, serving, workers
from tests.support import HIXL, MODEL, ROOT, eventually, fetch_model, hixl

pytestmark = [
    pytest.mark.xdist_group("api"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client deprecates completions
]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("HIXL_SECRET", "the secret of these tests")
        options = (
            "--tokenizer toy --decode 2 --max-requests 4 --api-key the-key --listen 127.0.0.1:0"
        )
        with serving("--model", SLOW, *options.split()) as connected:
            yield connected
    assert connected.process.returncode == 0


def text_after(prompt, count):
    return bytes(generate(tuple(prompt.encode()), count)).decode(errors="replace")


def test_completions_match_the_model_whether_streamed_or_not(client):
    options, expected = (
        {"model": SLOW, "temperature": 0, "max_tokens": 20},
        text_after("x" * 40, 20),
    )
    assert (
        [model.id for model in client.models.list()] == [client.models.retrieve(SLOW).id] == [SLOW]
    )
    for prompt in ("x" * 40, ["x" * 40], list(b"x" * 40)):
        whole = client.completions.create(prompt=prompt, **options)
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.total_tokens, whole.usage.prompt_tokens_details.cached_tokens) == (60, 32)
    *chunks, last = client.completions.create(
        prompt="x" * 40, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected and len(chunks) > 5
    assert last.usage.completion_tokens == 20

    stop = expected[8:10]
    (choice,) = client.completions.create(prompt="x" * 40, stop=["never", stop], **options).choices
    assert (choice.text, choice.finish_reason) == (expected.partition(stop)[0], "stop")


def test_chats_match_the_model_whether_streamed_or_not(client):
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    options = {"model": SLOW, "messages": messages, "max_completion_tokens": 12}
    expected = text_after("user: hi\nassistant: ", 12)
    assert (
        client.chat.completions.create(temperature=0, **options).choices[0].message.content
        == expected
    )
    with client.chat.completions.stream(temperature=0, **options) as stream:
        (choice,) = stream.until_done().current_completion_snapshot.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        expected,
        "length",
    )
    sampled = [
        client.chat.completions.create(seed=seed, **options).choices[0].message.content
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_a_batch_of_prompts_gets_n_answers_each(client):
    prompts, options = ["one", "the other"], {"model": SLOW, "max_tokens": 6}
    for batch in (prompts, [list(each.encode()) for each in prompts]):
        whole = client.completions.create(prompt=batch, n=2, top_p=0, **options)
        expected = [text_after(each, 6) for each in prompts for _ in range(2)]
        assert [(each.index, each.text) for each in whole.choices] == list(enumerate(expected))
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (12, 24)

    options |= {"prompt": prompts, "n": 2, "seed": 5}
    sampled, streamed = client.completions.create(**options).choices, [""] * 4
    for chunk in client.completions.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [each.text for each in sampled] and len(set(streamed)) == 4


def test_logprobs_and_echo_match_the_model(client):
    tokens, options = list(b"echo me"), {"model": SLOW, "temperature": 0}
    only_ascii = dict.fromkeys(map(str, range(128, 256)), -100)
    options |= {"prompt": "echo me", "echo": True, "logprobs": 3, "logit_bias": only_ascii}
    (choice,) = client.completions.create(max_tokens=4, **options).choices
    found, tokens = choice.logprobs, list(choice.text.encode())
    assert choice.text.startswith("echo me") and found.tokens == list(choice.text)
    assert found.text_offset == list(range(11))
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    rows = all_logprobs(tokens)[:-1]
    assert np.allclose(found.token_logprobs[1:], rows[range(10), tokens[1:]], atol=1e-3)
    for top, row in zip(found.top_logprobs[1:], rows, strict=True):
        assert np.allclose(list(top.values())[:3], np.sort(row)[:-4:-1], atol=1e-3)

    chunks = client.completions.create(max_tokens=4, stream=True, **options)
    assert [name for each in chunks for name in each.choices[0].logprobs.tokens] == found.tokens
    (scored,) = (only := client.completions.create(max_tokens=0, **options)).choices
    assert (scored.text, len(scored.logprobs.tokens)) == ("echo me", 7)
    assert only.usage.completion_tokens == 0

    messages, chat = [{"role": "user", "content": "hi"}], tuple(b"user: hi\nassistant: ")
    (choice,) = client.chat.completions.create(
        model=SLOW, messages=messages, temperature=0, max_tokens=5, logprobs=True, top_logprobs=2
    ).choices
    entries, answer = choice.logprobs.content, generate(chat, 5)
    assert [each.bytes for each in entries] == [[token] for token in answer]
    rows = np.sort(all_logprobs([*chat, *answer])[-6:-1])
    assert np.allclose([each.logprob for each in entries], rows[:, -1], atol=1e-3)
    assert np.allclose([each.top_logprobs[1].logprob for each in entries], rows[:, -2], atol=1e-3)


def test_every_optional_field_may_be_null(client):
    messages = [{"role": "assistant", "content": None}]
    for create, kind, given in (
        (client.completions.create, Completion, {"prompt": "x"}),
        (client.chat.completions.create, Chat, {"messages": messages, "max_tokens": 16}),
    ):
        optional = {*kind.model_fields, *kind.neutral, "user", "best_of"} - {"model", *given}
        reply = create(model=SLOW, extra_body=dict.fromkeys(optional), **given)
        assert reply.usage.completion_tokens == 16


def test_sampling_options_reach_the_workers(client):
    def text(**options):
        options = {"prompt": "x", "max_tokens": 5, "logit_bias": {"65": 100, "66": 100}, **options}
        return client.completions.create(model=SLOW, seed=0, **options).choices[0].text

    assert text(logit_bias={}, extra_body={"top_k": 1}) == text_after("x", 5)
    assert set(text(temperature=0, frequency_penalty=2, presence_penalty=2)) == {"A", "B"}
    assert set(text(temperature=0, logit_bias={"65": 100})) == {"A"}


@pytest.mark.parametrize(
    ("change", "status", "param", "cause"),
    [
        ({"prompt": "x" * 4090}, 400, "max_tokens", "context_length_exceeded"),
        ({"prompt": "x" * (3 << 20)}, 413, None, "2097152 bytes"),
        ({"prompt": ["x", ""]}, 400, "prompt", "at least one token"),
        ({"prompt": [999]}, 400, "prompt", "below 256"),
        ({"prompt": ["x", 1]}, 400, "prompt", "valid"),
        ({"model": "other"}, 404, "model", "no model 'other'"),
        ({"logprobs": 21}, 400, "logprobs", "20"),
        ({"extra_body": {"guided_choice": ["a"]}}, 400, "guided_choice", "is not supported"),
        ({"best_of": 2}, 400, "best_of", "best_of is not supported"),
        ({"n": 5}, 400, "n", "at most 4 can run"),
        ({"max_tokens": 0}, 400, "max_tokens", "only with echo"),
        ({"logit_bias": {"256": 1}}, 400, "logit_bias", "has token 256"),
        ({"presence_penalty": 3}, 400, "presence_penalty", "from -2 to 2"),
        ({"temperature": -1}, 400, "temperature", "greater than or equal to 0"),
        ({"extra_headers": {"Authorization": "Bearer the-ke"}}, 401, None, "invalid_api_key"),
        ({"prompt": [[1], [FAULTY] * 9]}, 500, None, "the cause"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_proper_error(client, change, status, param, cause):
    with pytest.raises(openai.APIStatusError) as raised:
        client.completions.create(**{"model": SLOW, "prompt": "x", "max_tokens": 9, **change})
    error = raised.value
    assert (error.status_code, error.param) == (status, param) and cause in error.response.text


def test_only_health_and_metrics_need_no_key_and_they_count_what_happens(client):
    def metrics():
        families = text_string_to_metric_families(get(client, "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {
            (it.name.removeprefix("hixl_serve_"), *it.labels.values()): it.value for it in samples
        }

    assert [get(client, path)[0] for path in ("/v1/models", f"/v1/models/{SLOW}")] == [401, 401]
    eventually(lambda: not any(each["num_requests"] for each in workers(client)))
    before = metrics()
    for _ in range(2):
        client.completions.create(model=SLOW, prompt="m" * 40, max_tokens=5)
    after, expected = (
        metrics(),
        {
            ("prompt_tokens_total",): 80,
            ("cached_tokens_total",): 32,
            ("generated_tokens_total",): 10,
            ("moved_bytes_total",): 80 * 2048,
            ("finished_requests_total", "length"): 2,
            ("first_token_seconds_count",): 2,
            ("inter_token_seconds_bucket", "+Inf"): 8,
        },
    )
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert after["worker_blocks", "prefill", "prefill0"] == 1024
    assert json.loads(get(client, "/health")[1])["first_token_s"]["p50"] > 0.01


@pytest.mark.slow
def test_bench_serve_drives_the_server(client, tmp_path):
    def bench(*options):
        url = ["--url", client.base_url, "--api-key", "the-key"]
        return hixl("bench", "serve", *url, "--requests", 3, *options)

    def cached_tokens():
        return json.loads(get(client, "/health")[1])["totals"]["cached_tokens"]

    line = {"input_length": 1024, "output_length": 64}
    lines = [{**line, "timestamp": 2000 * n, "hash_ids": [7, n]} for n in range(9)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    before = cached_tokens()
    done = bench(
        "--trace", trace, "--shrink", 16, "--first-token", 60, "--inter-token", 60, "--json"
    )
    (row,) = json.loads(done.stdout)["rows"]
    assert (row["rate"], row["done"], row["within_objectives"]) == (0.5, 3, 1)
    assert row["tokens_per_s"] == pytest.approx(4 * row["goodput"])
    assert row["first_token_s"]["p50"] > 0.01 and cached_tokens() - before in (32, 64)

    done = bench("--chat", "--mix", "9:3:2", "--mix", "4000:3", "--rate", "inf")
    assert done.returncode == 1 and "maximum context length" in done.stdout
    assert done.stdout.splitlines()[3].split()[:3] == ["inf", "2", "1"]


def test_a_full_queue_is_a_429_and_clients_that_disconnect_free_their_blocks(client):
    def num_held():
        decoders = [each for each in workers(client) if each["role"] == "decode"]
        return [sum(each[key] for each in decoders) for key in ("num_requests", "used_blocks")]

    eventually(lambda: num_held() == [0, 0])
    options = {"model": SLOW, "prompt": "x", "max_tokens": 4000}
    stream = client.completions.create(stream=True, n=2, **options)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as silent:
        headers = (
            f"Authorization: Bearer the-key\r\nContent-Length: {len(body := json.dumps(options))}"
        )
        silent.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n{body}".encode()
        )
        eventually(lambda: (held := num_held())[0] == 3 and held[1])
        with pytest.raises(openai.RateLimitError):
            client.completions.create(n=2, **options)  # there is room for one of the two
        assert num_held()[0] == 3
    stream.close()
    eventually(lambda: num_held() == [0, 0])


def test_a_worker_joins_from_the_shell(client, monkeypatch):
    monkeypatch.setenv("HIXL_SECRET", "the secret of these tests")
    with subprocess.Popen(
        [HIXL, "worker", client.banner.split()[-1], "--model", "toy", "--cache", "32M"]
    ) as joined:
        try:
            eventually(lambda: joined.pid in [each["pid"] for each in workers(client)])
        finally:
            joined.kill()
    eventually(lambda: len(workers(client)) == 3)
    done = hixl("serve", "--model", "toy", "--port", client.base_url.port)
    assert done.returncode == 2 and "already in use" in done.stderr


@pytest.mark.parametrize(
    ("stops", "expected"),
    [([], "añ€b ab!"), (["ab!", "zz"], "añ€b "), (["ab?"], "añ€b ab!"), (["€"], "añ")],
)
def test_streamed_text_holds_back_partial_characters_and_stop_strings(stops, expected):
    stream, pieces = TextStream(Bytes(), list("é".encode()), stops), []
    for token in "añ€b ab!".encode():
        pieces.append("" if stream.has_stopped else stream.add(token))
    assert "".join(pieces) + stream.finish() == expected


@pytest.mark.slow
def test_the_bytes_of_a_real_tokenizers_tokens_make_up_the_text():
    fetch_model()
    tokenizer, text = HuggingFace(MODEL), "Grüße, 世界 🦜\n\u00ad<|im_end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_real_model_chats():
    fetch_model()
    with serving("--model", MODEL) as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = list(
            client.chat.completions.create(
                model=MODEL, messages=messages, temperature=0, stream=True
            )
        )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text.startswith("The capital of France is Paris.") and "<|" not in text
    assert chunks[-1].choices[0].finish_reason == "stop"
