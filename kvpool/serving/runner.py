"""Runs a worker's model on the chunks of one step, and chooses the next tokens."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from hixl import rpc
from hixl.base.arrays import Array
from kvpool.paged.cache import PagedCache
from kvpool.serving.messages import PromptScores, Tokens
from kvpool.serving.model import Model, Step, for_length
from kvpool.serving.sampling import choose, score
from kvpool.serving.task import Task

Chunks = dict[Task, int]  # how many tokens of each task to compute


class Runner:
    """After each layer it calls `on_layer`, with its index and the prefills that it completes.

    Attributes:
        weights_digest: Identifies the weights that have replaced the model's own, if any.
        published_version: The publisher's number for those weights.
    """

    def __init__(
        self,
        model: Model,
        cache: PagedCache,
        notify: Callable[[rpc.Message], object],
        on_layer: Callable[[list[Task], int], None],
    ) -> None:
        self._model, self._cache, self._notify, self._on_layer = model, cache, notify, on_layer
        self.weights_digest = ""
        self.published_version: int | None = None

    def version_for(self, task: Task) -> str:
        """Return the version of the weights that will compute the task's next token."""
        return f"{self._model_for(task).weight_version}{self.weights_digest}"

    def may_keep_kv(self, task: Task) -> bool:
        """Whether the task goes on with KV of other weights than the current ones.

        Only an answer that has begun does, and not at the length at which its model changes.
        """
        length = len(task.tokens)
        return (
            task.job.keep_stale_kv
            and length > task.job.num_prompt_tokens
            and (task.is_decoding or task.is_handed_over)
            and task.kv_version is not None
            and for_length(self._model, length - 1) is self._model_for(task)
        )

    def batches(self, chunks: Chunks) -> list[Chunks]:
        """Divide a step into as few calls of `run` as the model allows."""
        batches: dict[tuple[int, Task | None], Chunks] = {}
        for task, count in chunks.items():
            model = self._model_for(task)
            alone = None if count == 1 or _accepts_any_steps(model) else task
            batches.setdefault((id(model), alone), {})[task] = count
        return list(batches.values())

    def run(self, batch: Chunks) -> list[Task]:
        """Compute the chunks, and send the new tokens. Returns the tasks that have one.

        If it raises, no task has changed.
        """
        completed = [task for task, count in batch.items() if count == task.num_left]
        prefills = [task for task in completed if task.is_prefill]
        steps = {task: _steps(task, count) for task, count in batch.items()}
        logits = self._forward(steps, partial(self._on_layer, prefills))
        tokens, scores = [], []
        for task in batch:
            if task.scores_prompt:
                self._send_prompt_scores(task, logits[task])
        for task in completed:
            job, row = task.job, logits[task][-1]
            tokens.append(token := choose(row, job.sampling, task.tokens, job.num_prompt_tokens))
            scores.append(None if job.logprobs is None else score(row, token, job.logprobs))

        if completed:
            ids = tuple(task.job.id for task in completed)
            self._notify(Tokens(ids, tuple(tokens), tuple(scores), self.published_version))
        for task, count in batch.items():
            task.num_computed += count
        for task, token in zip(completed, tokens, strict=True):
            task.tokens.append(token)
        return completed

    def _model_for(self, task: Task) -> Model:
        return for_length(self._model, len(task.tokens))

    def _forward(
        self, steps: dict[Task, list[Step]], on_layer: Callable[[int], None]
    ) -> dict[Task, Array]:
        """Return the logits of each task's steps."""
        model = self._model_for(next(iter(steps)))
        flat = [step for some in steps.values() for step in some]
        if _accepts_any_steps(model) or len(flat) == len(steps):
            logits = model.forward(self._cache, flat, on_layer)
        else:  # the tokens of one prompt that is scored
            rows = [model.forward(self._cache, [step], lambda _: None) for step in flat[:-1]]
            logits = np.concatenate([*rows, model.forward(self._cache, flat[-1:], on_layer)])
        bounds = pairwise(np.cumsum([0, *map(len, steps.values())]))
        return {task: logits[start:stop] for task, (start, stop) in zip(steps, bounds, strict=True)}

    def _send_prompt_scores(self, task: Task, logits: Array) -> None:
        start, count = task.num_computed + 1, task.job.prompt_logprobs or 0
        pairs = zip(logits, task.tokens[start:], strict=False)
        scores = tuple(score(row, token, count) for row, token in pairs)
        self._notify(PromptScores(task.job.id, start, scores))


def _accepts_any_steps(model: Model) -> bool:
    return bool(getattr(model, "accepts_any_steps", False))


def _steps(task: Task, count: int) -> list[Step]:
    """A model returns logits once for each step, so a scored prompt has a step for each token."""
    first, length = task.num_computed, 1 if task.scores_prompt else count
    return [
        Step(task.tokens[start : start + length], start, task.blocks)
        for start in range(first, first + count, length)
    ]
