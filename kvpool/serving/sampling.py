"""Chooses and scores tokens. The noise depends only on the seed and position, not on the worker."""

from collections.abc import Sequence

import numpy as np

from hixl.base.arrays import Array
from kvpool.serving.messages import Sampling, Score

_LOWEST_LOGPROB = -9999.0  # as in OpenAI's API, since JSON has no infinity


def choose(logits: Array, sampling: Sampling, tokens: Sequence[int], num_prompt_tokens: int) -> int:
    """Return the token that follows `tokens`."""
    logits = _penalize(logits, sampling, tokens, num_prompt_tokens)
    if sampling.temperature < 1e-6:
        return int(logits.argmax())
    scaled = (logits - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(scaled) or sampling.top_p < 1:
        kept = _likeliest(scaled, sampling.top_k or len(scaled))
        mass = np.cumsum(np.exp(scaled[kept]))
        kept = kept[: np.searchsorted(mass, sampling.top_p * mass[-1]) + 1]
        scaled, allowed = np.full_like(scaled, -np.inf), scaled[kept]
        scaled[kept] = allowed
    noise = np.random.default_rng([sampling.seed, len(tokens)]).gumbel(size=len(scaled))
    return int((scaled + noise).argmax())


def score(logits: Array, token: int, num_alternatives: int) -> Score:
    """Use the model's own probabilities, before the temperature, penalties and biases."""
    shifted = logits - logits.max()
    logprobs = np.fmax(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
    top = _likeliest(logprobs, num_alternatives) if num_alternatives else ()
    return Score(float(logprobs[token]), tuple((int(each), float(logprobs[each])) for each in top))


def _likeliest(values: Array, count: int) -> Array:
    """Return the indices of the `count` largest values, largest first. Ties go by index."""
    count = min(count, len(values))
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    ordered: Array = candidates[np.argsort(-values[candidates], kind="stable")[:count]]
    return ordered


def _penalize(
    logits: Array, sampling: Sampling, tokens: Sequence[int], num_prompt_tokens: int
) -> Array:
    logits = logits.astype(np.float64)
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    if (factor := sampling.repetition_penalty) != 1:
        seen = np.unique(tokens)
        logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
    if sampling.frequency_penalty or sampling.presence_penalty:
        seen, counts = np.unique(np.array(tokens[num_prompt_tokens:], int), return_counts=True)
        logits[seen] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    return logits
