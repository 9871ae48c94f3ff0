"""One of the answers to an HTTP request: its text and log probabilities, piece by piece."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from fastapi.concurrency import run_in_threadpool

from kvpool.serving.bodies import Body, Chat
from kvpool.serving.logprobs import Logprobs
from kvpool.serving.request import Request
from kvpool.serving.text import TextStream, Tokenizer


class ScoredToken(NamedTuple):
    token: int
    logprobs: Logprobs | None  # None for the first token of a prompt
    offset: int  # of its first character in the choice's text


class Piece(NamedTuple):
    text: str
    scored: Sequence[ScoredToken] = ()
    finish_reason: str | None = None


class Choice:
    def __init__(
        self, index: int, request: Request, prompt_text: str | None, body: Body, text: Tokenizer
    ) -> None:
        self.index, self.request, self.num_tokens = index, request, 0
        self._prompt_text, self._body, self._tokenizer = prompt_text, body, text

    async def pieces(self) -> AsyncIterator[Piece]:
        """Yield any echoed prompt, a piece for each token, and at last the finish reason."""
        request, body, start = self.request, self._body, 0
        stream = TextStream(self._tokenizer, request.prompt, body.stops)
        async for token in request:
            if body.echoes and not self.num_tokens:
                yield (echoed := await run_in_threadpool(self._echo))
                start = len(echoed.text)
            if body.limit == 0:  # the router has generated one token anyway
                yield Piece("", (), "length")
                return
            logprobs = request.logprobs[self.num_tokens : self.num_tokens + 1]
            scored = [ScoredToken(token, each, start + stream.length) for each in logprobs]
            self.num_tokens += 1
            yield Piece(stream.add(token), scored)
            if stream.has_stopped:
                request.cancel()
                break
        rest = stream.finish()
        yield Piece(rest, (), "stop" if stream.has_stopped else request.finish_reason)

    def as_json(self, piece: Piece) -> dict[str, Any]:
        """Return an element of `choices`, of a chunk or of a whole reply."""
        content: dict[str, Any]
        is_chat, logprobs = isinstance(self._body, Chat), None
        if not is_chat:
            content = {"text": piece.text}
        elif self._body.stream:
            content = {"delta": {"content": piece.text}}
        else:
            content = {"message": {"role": "assistant", "content": piece.text}}
        if self._body.num_alternatives is not None:
            logprobs = (self._chat_logprobs if is_chat else self._completion_logprobs)(piece.scored)
        return {
            "index": self.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _echo(self) -> Piece:
        prompt, text, scored = self.request.prompt, self._prompt_text, []
        if self._body.num_alternatives is not None:
            stream = TextStream(self._tokenizer, [], [])
            for token, logprobs in zip(prompt, [None, *self.request.prompt_logprobs], strict=True):
                scored.append(ScoredToken(token, logprobs, stream.length))
                stream.add(token)
        return Piece(self._tokenizer.decode(prompt) if text is None else text, scored)

    def _completion_logprobs(self, scored: Sequence[ScoredToken]) -> dict[str, Any]:
        def top(token: int, logprobs: Logprobs) -> dict[str, float]:
            named: dict[str, float] = {}
            for each, logprob in [*logprobs.top.items(), (token, logprobs.logprob)]:
                named.setdefault(self._name(each), logprob)  # two tokens may have the same text
            return named

        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.logprobs and each.logprobs.logprob for each in scored],
            "top_logprobs": [each.logprobs and top(each.token, each.logprobs) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _chat_logprobs(self, scored: Sequence[ScoredToken]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._name(token), "logprob": logprob, "bytes": data}

        content = [
            entry(token, logprobs.logprob)
            | {"top_logprobs": [entry(*each) for each in logprobs.top.items()]}
            for token, logprobs, _ in scored
            if logprobs is not None
        ]
        return {"content": content}

    def _name(self, token: int) -> str:
        """OpenAI writes a token with part of a character as `bytes:` and its escaped bytes."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
