"""The reply to an HTTP request, whole or as server-sent events. It ends with its requests."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import fastapi
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse

from hixl.errors import HixlError
from kvpool.serving.api_errors import as_api_error
from kvpool.serving.bodies import Body, Chat
from kvpool.serving.choices import Choice, Piece


class Reply:
    def __init__(self, body: Body, choices: list[Choice]) -> None:
        self._body, self._choices, is_chat = body, choices, isinstance(body, Chat)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }

    def cancel(self) -> None:
        for choice in self._choices:
            choice.request.cancel()

    async def respond(self, http: fastapi.Request) -> Response:
        if self._body.stream:
            return _Events(self)

        async def cancel_on_disconnect() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            self.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            pieces: dict[Choice, list[Piece]] = {choice: [] for choice in self._choices}
            async for choice, piece in self._pieces():
                pieces[choice].append(piece)
            return await run_in_threadpool(self._whole, pieces)  # many logprobs take seconds
        finally:
            watcher.cancel()
            self.cancel()

    async def events(self) -> AsyncIterator[str]:
        def event(choices: list[dict[str, Any]], **more: Any) -> str:
            return f"data: {json.dumps({**self._head, 'choices': choices, **more})}\n\n"

        if isinstance(self._body, Chat):
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
            for choice in self._choices:
                yield event([choice.as_json(Piece("")) | opening])
        try:
            async with aclosing(self._pieces()) as pieces:
                async for choice, piece in pieces:
                    yield event([choice.as_json(piece)])
            if self._body.stream_options.include_usage:
                yield event([], usage=self._usage())
        except HixlError as error:
            yield f"data: {json.dumps(as_api_error(error).body())}\n\n"
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncGenerator[tuple[Choice, Piece]]:
        """Yield the pieces of all choices as they arrive. Raises the first error of any."""
        arrived: asyncio.Queue[tuple[Choice, Piece | Exception]] = asyncio.Queue()

        async def read(choice: Choice) -> None:
            try:
                async for piece in choice.pieces():
                    arrived.put_nowait((choice, piece))
            except Exception as error:
                arrived.put_nowait((choice, error))

        readers = {choice: asyncio.create_task(read(choice)) for choice in self._choices}
        try:
            while readers:
                choice, piece = await arrived.get()
                if isinstance(piece, Exception):
                    raise piece
                if piece.finish_reason is not None:
                    del readers[choice]
                yield choice, piece
        finally:
            for reader in readers.values():
                reader.cancel()

    def _whole(self, pieces: dict[Choice, list[Piece]]) -> Response:
        choices = []
        for choice, some in pieces.items():
            text = "".join(piece.text for piece in some)
            scored = [token for piece in some for token in piece.scored]
            choices.append(choice.as_json(Piece(text, scored, some[-1].finish_reason)))
        return JSONResponse({**self._head, "choices": choices, "usage": self._usage()})

    def _usage(self) -> dict[str, Any]:
        firsts = [choice.request for choice in self._choices[:: self._body.n]]  # of each prompt
        num_prompt = sum(len(request.prompt) for request in firsts)
        num_answer = sum(choice.num_tokens for choice in self._choices)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_answer,
            "total_tokens": num_prompt + num_answer,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }


class _Events(StreamingResponse):
    """The requests are cancelled however the response ends."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.events(), media_type="text/event-stream")
        self._reply = reply

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:
            self._reply.cancel()
