"""Streams completions from a server with OpenAI's API, and notes when each token arrives."""

import json
import string
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError

from hixl.base.phrases import plain
from hixl.errors import HixlError, UsageError

_MAX_LINE_BYTES = 1 << 20
_ERRORS = OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError, RecursionError


@dataclass
class Timing:
    """The outcome of one request. The times are those of `time.monotonic`."""

    sent_at: float
    times: list[float] = field(default_factory=list)  # of the events that carried a token
    text: str = ""
    num_tokens: int = 0
    error: str | None = None


@dataclass
class OpenAiClient:
    """With `chat`, a prompt is sent as text, with a letter and a space for each of its tokens."""

    url: str
    model: str | None
    api_key: str | None
    chat: bool
    timeout_s: float

    def connect(self) -> None:
        """Check that the server replies, and choose its first model unless one is given."""
        if not self.url.startswith(("http://", "https://")):
            raise UsageError(f"the URL must begin with http:// or https://, unlike {self.url!r}")
        try:
            if self.model is None:
                with self._open("models") as response:
                    self.model = json.loads(response.read(_MAX_LINE_BYTES))["data"][0]["id"]
        except _ERRORS as error:
            raise HixlError(f"cannot list the models at {self.url}: {_describe(error)}") from None

    def complete(self, prompt: list[int], num_tokens: int, sent_at: float) -> Timing:
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": num_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.chat:
            text = " ".join(string.ascii_letters[token % 52] for token in prompt)
            route, body["messages"] = "chat/completions", [{"role": "user", "content": text}]
        else:
            route, body["prompt"] = "completions", prompt
        timing = Timing(sent_at)
        try:
            with self._open(route, body) as response:
                _read_events(response, timing)
        except _ERRORS as error:
            timing.error = _describe(error)
        return timing

    def _open(self, route: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url.rstrip('/')}/{route}", data)
        request.add_header("Content-Type", "application/json")
        if self.api_key is not None:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        return urllib.request.urlopen(request, timeout=self.timeout_s)


def _read_events(response: Any, timing: Timing) -> None:
    has_finished = False
    while line := response.readline(_MAX_LINE_BYTES):
        now, (name, _, data) = time.monotonic(), line.partition(b":")
        if name != b"data" or data.strip() == b"[DONE]":
            continue
        event = json.loads(data)
        if "error" in event:
            raise ValueError(f"the stream ended with an error: {event['error']}")
        timing.num_tokens = int((event.get("usage") or {}).get("completion_tokens", 0))
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            has_finished |= bool(choice.get("finish_reason"))
            # A token with part of a character has no text. Nor have the role and the finish reason.
            if text or not (has_finished or delta.get("role")):
                timing.times.append(now)
                timing.text += text
    if not has_finished:
        raise ValueError("the stream ended without a finish reason")
    timing.times = timing.times or [time.monotonic()]
    timing.num_tokens = timing.num_tokens or len(timing.times)


def _describe(error: BaseException) -> str:
    if isinstance(error, HTTPError):
        with error, suppress(*_ERRORS):
            return plain(f"HTTP {error.code}: {error.read(1000).decode(errors='replace')}", 300)
    if isinstance(error, OSError | HTTPException | ValueError):
        return plain(str(error.reason if isinstance(error, URLError) else error), 300)
    return "the reply does not follow OpenAI's API"
