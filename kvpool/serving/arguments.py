"""Checks the arguments of a request against the model, and names the one that is wrong."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from hixl.errors import UsageError
from kvpool.keys import as_tokens
from kvpool.serving.messages import Job, Join

MAX_LOGPROBS, MAX_BIASES, MAX_STOP_TOKENS, MAX_SALT_LENGTH = 20, 1024, 256, 256


class ArgumentError(UsageError):
    """`argument` is the name of the argument of `Router.submit`."""

    def __init__(self, message: str, argument: str = "") -> None:
        super().__init__(message)
        self.argument = argument


def tokens_of(name: str, given: Any, vocab_size: int) -> tuple[int, ...]:
    try:
        tokens = tuple(as_tokens(given).tolist())
    except UsageError as error:
        raise ArgumentError(f"{name}: {error}", name) from None
    if (largest := max(tokens, default=0)) >= vocab_size:
        raise ArgumentError(
            f"{name} has token {largest}, but tokens must be below {vocab_size}", name
        )
    return tokens


def number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    if not (
        isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high
    ):
        raise ArgumentError(f"{name} must be a number {_span(low, high)}, not {value!r:.40}", name)
    return float(value)


def integer(name: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    if not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        raise ArgumentError(
            f"{name} must be an integer {_span(low, high)}, not {value!r:.40}", name
        )
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, not {value!r:.40}", name)
    return value


def num_alternatives(name: str, value: int | None) -> int | None:
    return None if value is None else integer(name, value, 0, MAX_LOGPROBS)


def biases(given: Mapping[int, float] | None, vocab_size: int) -> tuple[tuple[int, float], ...]:
    name, given = "logit_bias", given or {}
    if not isinstance(given, Mapping) or len(given) > MAX_BIASES:
        raise ArgumentError(f"{name} must map at most {MAX_BIASES} tokens to numbers", name)
    values = [number(name, value, -100, 100) for value in given.values()]
    return tuple(zip(tokens_of(name, list(given), vocab_size), values, strict=True))


def stop_tokens(given: Sequence[int] | None, model: Join) -> tuple[int, ...]:
    return model.stop_tokens if given is None else tokens_of("stop_tokens", given, 2**31)


def check_sizes(job: Job, salt: str, max_length: int) -> None:
    if not job.tokens:
        raise ArgumentError("the prompt is empty: it needs at least one token", "prompt")
    if job.max_length > max_length:
        num_wanted = job.max_length - len(job.tokens)
        asked = f"{len(job.tokens)} tokens of prompt and {num_wanted} of answer"
        culprit = "prompt" if len(job.tokens) >= max_length else "max_tokens"
        raise ArgumentError(f"{asked} exceed the maximum context length of {max_length}", culprit)
    if len(job.stop_tokens) > MAX_STOP_TOKENS:
        raise ArgumentError(f"there may be at most {MAX_STOP_TOKENS} stop tokens", "stop_tokens")
    if len(salt) > MAX_SALT_LENGTH:
        raise ArgumentError(f"a salt may have at most {MAX_SALT_LENGTH} characters", "salt")


def _span(low: float, high: float) -> str:
    return f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
