"""OpenAI's completions and chat completions in front of a router, as an ASGI application."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import fastapi
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hixl.base.units import MiB
from hixl.errors import HixlError, QueueFullError, UsageError
from kvpool.serving.bodies import Chat, Completion
from kvpool.serving.request import Request
from kvpool.serving.router import Router
from kvpool.serving.text import TextStream, Tokenizer

MAX_BODY_BYTES = 2 * MiB
_DEFAULT_COMPLETION_TOKENS, _DEFAULT_CHAT_TOKENS = 16, 1024
_RETRY_AFTER_S = "1"


def create_app(router: Router, tokenizer: Tokenizer, model: str) -> fastapi.FastAPI:
    app, started = fastapi.FastAPI(openapi_url=None), int(time.time())

    @app.get("/v1/models")
    async def models() -> Any:
        return {
            "object": "list",
            "data": [{"id": model, "object": "model", "created": started, "owned_by": "hixl"}],
        }

    @app.get("/health")
    async def health() -> Response:
        workers = [worker._asdict() for worker in router.workers()]
        return JSONResponse({"workers": workers}, 200 if workers else 503)

    @app.post("/v1/completions")
    async def completions(http: fastapi.Request) -> Response:
        return await answer(http, Completion.model_validate_json(await _read_body(http)))

    @app.post("/v1/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return await answer(http, Chat.model_validate_json(await _read_body(http)))

    async def answer(http: fastapi.Request, body: Completion | Chat) -> Response:
        if body.model != model:
            raise HTTPException(
                404, f"there is no model {body.model!r:.100}; this serves {model!r}"
            )
        if not router.workers():
            raise HTTPException(503, "no worker is running")
        prompt = await run_in_threadpool(body.tokens, tokenizer)
        default = _DEFAULT_CHAT_TOKENS if isinstance(body, Chat) else _DEFAULT_COMPLETION_TOKENS
        request = router.submit(
            prompt,
            body.limit or max(1, min(default, router.max_tokens - len(prompt))),
            temperature=1 if body.temperature is None else body.temperature,
            top_p=body.top_p or 1,
            seed=body.seed,
            salt=body.cache_salt,
            stop_tokens=() if body.ignore_eos else None,
        )
        reply = _Reply(request, body, TextStream(tokenizer, prompt, body.stops))
        return _Events(reply) if body.stream else await _unless_disconnected(http, reply)

    for kind in (HTTPException, ValidationError, HixlError):
        app.add_exception_handler(kind, _error_response)
    return app


class _Reply:
    def __init__(self, request: Request, body: Completion | Chat, text: TextStream) -> None:
        self.request, self._body, self._text = request, body, text
        self._is_chat, self._num_tokens = isinstance(body, Chat), 0
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())

    async def complete(self) -> dict[str, Any]:
        text = "".join([piece async for piece in self._pieces()])
        content = (
            {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        )
        return self._wrap(content, self._reason()) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except HixlError as error:
            yield f"data: {json.dumps(_error(500, str(error)))}\n\n"
        yield "data: [DONE]\n\n"

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
        if self._is_chat:
            yield self._wrap({"delta": {"role": "assistant", "content": ""}})
        async for piece in self._pieces():
            yield self._wrap({"delta": {"content": piece}} if self._is_chat else {"text": piece})
        yield self._wrap({"delta": {}} if self._is_chat else {"text": ""}, self._reason())
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._wrap({}) | {"choices": [], "usage": self._usage()}

    async def _pieces(self) -> AsyncIterator[str]:
        async for token in self.request:
            self._num_tokens += 1
            if piece := self._text.add(token):
                yield piece
            if self._text.has_stopped:
                self.request.cancel()
                return
        if piece := self._text.finish():
            yield piece

    def _reason(self) -> str | None:
        return "stop" if self._text.has_stopped else self.request.finish_reason

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": len(self.request.prompt),
            "completion_tokens": self._num_tokens,
            "total_tokens": len(self.request.prompt) + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": self.request.cached_tokens},
        }

    def _wrap(self, content: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        chat_kind = "chat.completion.chunk" if self._body.stream else "chat.completion"
        return {
            "id": self._id,
            "object": chat_kind if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._body.model,
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}],
        }


class _Events(StreamingResponse):
    """A stream of server-sent events. The request is cancelled whenever the response ends."""

    def __init__(self, reply: _Reply) -> None:
        super().__init__(reply.events(), media_type="text/event-stream")
        self._request = reply.request

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:
            self._request.cancel()


async def _unless_disconnected(http: fastapi.Request, reply: _Reply) -> Response:
    async def watch() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        reply.request.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return JSONResponse(await reply.complete())
    finally:
        watcher.cancel()
        reply.request.cancel()


async def _read_body(http: fastapi.Request) -> bytearray:
    body = bytearray()
    try:
        async for piece in http.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"a request may have at most {MAX_BODY_BYTES} bytes")
    except ClientDisconnect:
        raise HTTPException(400, "the client disconnected before the end of the body") from None
    return body


def _error_response(_: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ValidationError):
        problems = (
            ": ".join(filter(None, [".".join(map(str, e["loc"])), e["msg"]]))
            for e in error.errors()[:5]
        )
        status, message = 400, "; ".join(problems)
    elif isinstance(error, QueueFullError):
        status, message = 429, str(error)
    elif isinstance(error, UsageError):
        status, message = 400, str(error)
    else:
        status, message = 500, str(error)
    return JSONResponse(
        _error(status, message), status, {"Retry-After": _RETRY_AFTER_S} if status == 429 else None
    )


def _error(status: int, message: str) -> dict[str, Any]:
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    code = "context_length_exceeded" if "maximum context length" in message else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
