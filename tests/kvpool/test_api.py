"""`hixl serve`, through the real OpenAI client."""

import json
import re
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

import openai
import pytest

from kvpool.serving.text import Bytes, TextStream
from tests.kvpool.models import FAULTY, generate
from tests.support import HIXL, MODEL, ROOT, eventually, fetch_model, hixl, is_gone

SLOW = "tests.kvpool.models:Slow"
pytestmark = [
    pytest.mark.xdist_group("api"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client deprecates completions
]


@contextmanager
def serving(*options):
    command = [HIXL, "serve", "--port", "0", "--cache", "32M", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            line = server.stdout.readline()
            client = openai.OpenAI(
                base_url=re.search(r"http://127.0.0.1\S+v1", line)[0], api_key="none", max_retries=0
            )
            with client:
                client.banner, pids = line, [each["pid"] for each in workers(client)]
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0 and all(map(is_gone, pids))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("HIXL_SECRET", "the secret of these tests")
        options = "--tokenizer toy --decode 2 --max-requests 3 --listen 127.0.0.1:0"
        with serving("--model", SLOW, *options.split()) as connected:
            yield connected


def workers(client):
    with urllib.request.urlopen(str(client.base_url.join("/health"))) as response:
        return json.load(response)["workers"]


def text_after(prompt, count):
    return bytes(generate(tuple(prompt.encode()), count)).decode(errors="replace")


def test_completions_match_the_model_whether_streamed_or_not(client):
    options, expected = (
        {"model": SLOW, "temperature": 0, "max_tokens": 20},
        text_after("x" * 40, 20),
    )
    assert [model.id for model in client.models.list()] == [SLOW]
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


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"prompt": "x" * 4090}, 400, "context_length_exceeded"),
        ({"prompt": "x" * (3 << 20)}, 413, "2097152 bytes"),
        ({"prompt": ""}, 400, "at least one token"),
        ({"prompt": [999]}, 400, "below 256"),
        ({"model": "other"}, 404, "no model 'other'"),
        ({"logprobs": 0}, 400, "logprobs is not supported"),
        ({"extra_body": {"guided_choice": ["a"]}}, 400, "guided_choice is not supported"),
        ({"n": 2}, 400, "n is not supported"),
        ({"extra_body": {"top_k": 5}}, 400, "top_k is not supported"),
        ({"temperature": -1}, 400, "temperature"),
        ({"prompt": [FAULTY] * 9}, 500, "the cause"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_proper_error(client, change, status, cause):
    with pytest.raises(openai.APIStatusError) as raised:
        client.completions.create(**{"model": SLOW, "prompt": "x", "max_tokens": 9, **change})
    assert raised.value.status_code == status and cause in raised.value.response.text


def test_a_full_queue_is_a_429_and_clients_that_disconnect_free_their_blocks(client):
    def num_held():
        return sum(each["num_requests"] for each in workers(client)), sum(
            each["used_blocks"] for each in workers(client)
        )

    eventually(lambda: num_held() == (0, 0))
    options = {"model": SLOW, "prompt": "x", "max_tokens": 4000}
    streams = [client.completions.create(stream=True, **options) for _ in range(2)]
    with socket.create_connection((client.base_url.host, client.base_url.port)) as silent:
        length = f"Content-Length: {len(body := json.dumps(options))}"
        silent.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{length}\r\n\r\n{body}".encode()
        )
        eventually(lambda: num_held() == (3, 750))
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**options)
    for stream in streams:
        stream.close()
    eventually(lambda: num_held() == (0, 0))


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
