"""The requests of `hixl bench serve`: when each is sent, and with which prompt."""

import math
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from hixl.errors import UsageError
from kvpool.keys import digest
from kvpool.pool.replay import read_lines

MAX_LENGTH = 1 << 20  # of a prompt or an answer, in tokens
TRACE_BLOCK_TOKENS = 512  # what one of Mooncake's `hash_ids` stands for
# In most vocabularies these ids are whole characters. After a prompt that ends within a character,
# vLLM puts the prompt's text before the answer.
_TOKENS = 40, 94


class Shape(NamedTuple):
    """One kind of request in a mix."""

    prompt_tokens: int
    answer_tokens: int
    share: float = 1.0


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    answer_tokens: int
    blocks: Sequence[int | str] = ()  # prompts that begin with the same ones share that prefix
    block_tokens: int = 0

    def prompt(self, seed: Sequence[int], number: int) -> list[int]:
        """Make random tokens. Only the prompts of one `seed` can share a prefix."""
        tokens = np.random.default_rng([*seed, 0, number]).integers(*_TOKENS, self.prompt_tokens)
        starts = range(0, self.prompt_tokens, self.block_tokens or self.prompt_tokens)
        for start, block in zip(starts, self.blocks, strict=False):
            name = int.from_bytes(digest(str(block).encode(), b"trace"))
            random, part = (
                np.random.default_rng([*seed, 1, name]),
                tokens[start:][: self.block_tokens],
            )
            part[:] = random.integers(*_TOKENS, self.block_tokens)[: len(part)]
        prompt: list[int] = tokens.tolist()
        return prompt


def parse_shape(text: str) -> Shape:
    if match := re.fullmatch(r"(\d{1,7}):(\d{1,7})(?::(\d{1,7}(?:\.\d{1,7})?))?", text):
        shape = Shape(int(match[1]), int(match[2]), float(match[3] or 1))
        if all(shape) and max(shape[:2]) <= MAX_LENGTH:
            return shape
    raise UsageError(
        f"{text!r:.40} is not PROMPT:ANSWER or PROMPT:ANSWER:SHARE, with positive numbers and at "
        f"most {MAX_LENGTH} tokens"
    )


def poisson(mix: Sequence[Shape], count: int, seed: int) -> list[Arrival]:
    """Each shape gets its share of the requests, as nearly as possible, in a random order."""
    random, shares = np.random.default_rng(seed), np.cumsum([shape.share for shape in mix])
    kinds = np.searchsorted(shares / shares[-1], (np.arange(count) + 0.5) / count)
    times_s = np.cumsum(random.exponential(size=count))
    return [
        Arrival(float(at_s - times_s[0]), *mix[kind][:2])
        for at_s, kind in zip(times_s, random.permutation(kinds), strict=True)
    ]


class _TraceLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # in milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]
    hash_ids: list[int | str] = []


def read_arrivals(path: Path, count: int, shrink: int) -> list[Arrival]:
    """Read the first `count` requests of a Mooncake trace, with all lengths divided by `shrink`."""
    lines = []
    for number, text in islice(read_lines(path), count):
        try:
            lines.append(msgspec.json.decode(text, type=_TraceLine, strict=False))
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise UsageError(f"{path} holds no request")
    lines.sort(key=lambda line: line.timestamp)
    return [
        Arrival(
            (line.timestamp - lines[0].timestamp) / 1000,
            max(1, math.ceil(line.input_length / shrink)),
            max(1, math.ceil(line.output_length / shrink)),
            line.hash_ids,
            TRACE_BLOCK_TOKENS // shrink,
        )
        for line in lines
    ]


def rate_of(arrivals: Sequence[Arrival]) -> float:
    """Return the mean number of requests a second."""
    return (len(arrivals) - 1) / arrivals[-1].at_s if arrivals[-1].at_s else math.inf


def at_rate(arrivals: Sequence[Arrival], rate: float) -> list[Arrival]:
    """Stretch the times so that the mean rate is exactly `rate`."""
    factor = rate_of(arrivals) / rate if arrivals[-1].at_s else 0
    return [arrival._replace(at_s=arrival.at_s * factor) for arrival in arrivals]
