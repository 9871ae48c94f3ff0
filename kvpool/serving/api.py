"""OpenAI's completions and chat completions in front of a router, as an ASGI application."""

import asyncio
import hmac
import time
from contextlib import ExitStack
from typing import Any

import fastapi
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect

from hixl.base.units import MiB
from hixl.errors import UsageError
from kvpool.serving import monitoring
from kvpool.serving.api_errors import EXPECTED_ERRORS, ApiError, error_response
from kvpool.serving.arguments import ArgumentError
from kvpool.serving.bodies import Body, Chat, Completion
from kvpool.serving.choices import Choice
from kvpool.serving.replies import Reply
from kvpool.serving.request import Request
from kvpool.serving.router import Router
from kvpool.serving.text import Tokenizer

MAX_BODY_BYTES = 2 * MiB


def create_app(
    router: Router, tokenizer: Tokenizer, model: str, api_key: str | None = None
) -> fastapi.FastAPI:
    """With `api_key`, the routes under /v1 need it as a bearer token."""
    app = fastapi.FastAPI(openapi_url=None)
    described = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "hixl"}

    def check_key(http: fastapi.Request) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        if api_key is not None and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def check_model(name: str) -> None:
        if name != model:
            message = f"there is no model {name!r:.100}; this serves {model!r}"
            raise ApiError(404, message, "model", "model_not_found")

    @app.get("/v1/models")
    async def list_models(http: fastapi.Request) -> Any:
        check_key(http)
        return {"object": "list", "data": [described]}

    @app.get("/v1/models/{name:path}")
    async def get_model(http: fastapi.Request, name: str) -> Any:
        check_key(http)
        check_model(name)
        return described

    @app.get("/health")
    async def health() -> Response:
        state = monitoring.health(router)
        return JSONResponse(state, 200 if state["workers"] else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(monitoring.metrics(router), media_type=monitoring.METRICS_TYPE)

    @app.post("/v1/completions")
    async def completions(http: fastapi.Request) -> Response:
        return await answer(http, Completion)

    @app.post("/v1/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return await answer(http, Chat)

    async def answer(http: fastapi.Request, kind: type[Body]) -> Response:
        check_key(http)
        body = kind.model_validate_json(await _read_body(http))
        check_model(body.model)
        try:
            prompts = await run_in_threadpool(body.prompts, tokenizer)
        except UsageError as error:
            raise ApiError(400, str(error), body.prompt_field) from None
        if not router.workers():
            raise ApiError(503, "no worker is running")
        if (count := len(prompts) * body.n) > router.max_requests:
            message = f"{count} answers are asked for, but at most {router.max_requests} can run"
            raise ApiError(400, message, "n" if body.n > 1 else body.prompt_field)
        choices: list[Choice] = []
        with ExitStack() as on_failure:
            for tokens, text in prompts:
                for index in range(body.n):
                    on_failure.callback((request := _submit(router, body, tokens, index)).cancel)
                    choices.append(Choice(len(choices), request, text, body, tokenizer))
                    await asyncio.sleep(0)  # many long prompts would pause all other streams
            on_failure.pop_all()
        return await Reply(body, choices).respond(http)

    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, error_response)
    return app


def _submit(router: Router, body: Body, prompt: list[int], index: int) -> Request:
    default = min(body.default_limit, router.max_tokens - len(prompt))
    try:
        limit = max(1, default if body.limit is None else body.limit)
        return router.submit(prompt, limit, **body.sampling(index))
    except ArgumentError as error:
        fields = {"prompt": body.prompt_field, "max_tokens": body.limit_field, "salt": "cache_salt"}
        code = "context_length_exceeded" if "maximum context length" in str(error) else None
        raise ApiError(400, str(error), fields.get(error.argument, error.argument), code) from None


async def _read_body(http: fastapi.Request) -> bytearray:
    body = bytearray()
    try:
        async for piece in http.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"a request may have at most {MAX_BODY_BYTES} bytes")
    except ClientDisconnect:
        raise ApiError(400, "the client disconnected before the end of the body") from None
    return body
