"""Log probabilities, as programs see them."""

from typing import NamedTuple


class Logprobs(NamedTuple):
    """The model's own probabilities at one position, before any temperature, penalty or bias.

    Attributes:
        logprob: The natural logarithm of the token's probability. It is at least -9999.
        top: The likeliest tokens with their log probabilities, likeliest first.
    """

    logprob: float
    top: dict[int, float]
