"""The bodies of OpenAI's requests, with the fields that the server supports."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from kvpool.serving.text import Tokenizer

# Unsupported options that would change the answer. Only these values, with no effect, are accepted.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["n", "best_of", "repetition_penalty"], 1),
    **dict.fromkeys(["top_k", "min_p", "min_tokens"], 0),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_logprobs"], 0),
    **dict.fromkeys(["echo", "use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], True),
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"]),
    **dict.fromkeys(["structured_outputs", "allowed_token_ids", "truncate_prompt_tokens"]),
    **dict.fromkeys(["prompt_logprobs", "chat_template", "max_new_tokens"]),
    **{name: [] for name in ("tools", "functions", "stop_token_ids", "bad_words")},
    **{name: {} for name in ("logit_bias", "chat_template_kwargs")},
    "continue_final_message": False,
    "suffix": "",
    "response_format": {"type": "text"},
}

_T = TypeVar("_T")
Many = Annotated[list[_T], Field(fail_fast=True)]  # listing a million errors would take seconds
Stop = Annotated[str, Field(max_length=256)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    neutral: ClassVar[dict[str, Any]]

    model: str
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    cache_salt: str = ""
    ignore_eos: bool = False

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if (name, value) == ("top_k", -1):  # how vLLM's clients switch it off
                continue
            if name in self.neutral and value not in (None, self.neutral[name]):
                raise ValueError(f"{name} is not supported")
        return self


class Completion(_Body):
    neutral = _NEUTRAL | {"logprobs": None, "add_special_tokens": True}  # 0 asks for one logprob

    prompt: str | Many[StrictInt] | tuple[str]

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        prompt = self.prompt[0] if isinstance(self.prompt, tuple) else self.prompt
        return tokenizer.encode(prompt) if isinstance(prompt, str) else prompt


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[TextPart]

    def plain(self) -> dict[str, str]:
        text = (
            self.content if isinstance(self.content, str) else "".join(p.text for p in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Chat(_Body):
    neutral = _NEUTRAL | {"logprobs": False, "add_special_tokens": False}

    messages: Annotated[Many[Message], Field(min_length=1)]

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode_chat([message.plain() for message in self.messages])
