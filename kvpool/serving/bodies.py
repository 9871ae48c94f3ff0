"""The bodies of OpenAI's requests, with the fields that the server supports.

`Router.submit` checks the ranges of the fields that are passed on to it.
"""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from kvpool.serving.api_errors import ApiError
from kvpool.serving.arguments import MAX_BIASES, MAX_LOGPROBS
from kvpool.serving.text import Tokenizer

MAX_PROMPTS, MAX_N = 1024, 128

# Unsupported options that would change the answer. Only these values, with no effect, are accepted.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["min_p", "min_tokens"], 0),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], True),
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"]),
    **dict.fromkeys(["structured_outputs", "allowed_token_ids", "truncate_prompt_tokens"]),
    **dict.fromkeys(["prompt_logprobs", "chat_template", "max_new_tokens"]),
    **{name: [] for name in ("tools", "functions", "stop_token_ids", "bad_words")},
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "suffix": "",
    "response_format": {"type": "text"},
}

_T = TypeVar("_T")
Many = Annotated[list[_T], Field(fail_fast=True)]  # listing a million errors would take seconds
Batch = Annotated[list[_T], Field(fail_fast=True, max_length=MAX_PROMPTS)]
Stop = Annotated[str, Field(max_length=256)]
NumAlternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class _Object(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """A null is the same as a missing field."""
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    model_config = ConfigDict(extra="allow")
    neutral: ClassVar[dict[str, Any]]
    prompt_field: ClassVar[str]
    default_limit: ClassVar[int]

    model: str
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: float = 1
    seed: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=16)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = ""
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0  # vLLM's clients switch it off with -1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: Annotated[dict[int, float], Field(max_length=MAX_BIASES, fail_fast=True)] = {}

    @property
    def limit_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def num_alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log probabilities at all."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    def prompts(self, tokenizer: Tokenizer) -> list[tuple[list[int], str | None]]:
        """Return the tokens of each prompt, and its text if the client has sent that."""
        raise NotImplementedError

    def sampling(self, index: int) -> dict[str, Any]:
        """Return the arguments of `Router.submit` for one of a prompt's `n` answers."""
        same = "temperature top_p frequency_penalty presence_penalty repetition_penalty logit_bias"
        return {name: getattr(self, name) for name in same.split()} | {
            "top_k": max(0, self.top_k),
            "seed": None if self.seed is None else self.seed + index,
            "salt": self.cache_salt,
            "stop_tokens": () if self.ignore_eos else None,
            "logprobs": self.num_alternatives,
            "prompt_logprobs": self.num_alternatives if self.echoes else None,
        }

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        neutral = self.neutral | {"best_of": self.n}
        for name, value in (self.model_extra or {}).items():
            if name in neutral and value != neutral[name]:
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        if self.limit == 0 and not self.echoes:
            raise ApiError(400, f"{self.limit_field} may be 0 only with echo", self.limit_field)
        return self


class Completion(Body):
    neutral = _NEUTRAL | {"top_logprobs": 0, "add_special_tokens": True}
    prompt_field, default_limit = "prompt", 16

    prompt: str | Many[StrictInt] | Batch[str] | Batch[Many[StrictInt]]
    logprobs: NumAlternatives | Literal[False] | None = None
    echo: bool = False

    @property
    def num_alternatives(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo

    def prompts(self, tokenizer: Tokenizer) -> list[tuple[list[int], str | None]]:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return [
            (tokenizer.encode(each), each) if isinstance(each, str) else (each, None)
            for each in (given if is_batch else [given])
        ]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[TextPart] | None = None

    def plain(self) -> dict[str, str]:
        content = self.content or ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Chat(Body):
    neutral = _NEUTRAL | {"echo": False, "add_special_tokens": False}
    prompt_field, default_limit = "messages", 1024

    messages: Annotated[Many[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0

    @property
    def num_alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompts(self, tokenizer: Tokenizer) -> list[tuple[list[int], str | None]]:
        return [(tokenizer.encode_chat([message.plain() for message in self.messages]), None)]

    @model_validator(mode="after")
    def _need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self
