"""Decides what each of a worker's steps computes, and which tasks get blocks.

A step computes one token of each running answer, and up to `chunk_tokens` tokens of prompts. The
prompts with the fewest tokens left come first, but the oldest gets a quarter of the budget. A step
that completes a prompt is not filled up with longer ones. A step that computes only prompts can be
interrupted between two layers by new prompts that are at most half as long as it is.

A task gets blocks for the tokens that it has, and more as it grows. If none is free, the newest
task is preempted: it loses its blocks, and later computes its KV again.
"""

from collections.abc import Callable

from hixl import rpc
from kvpool.keys import prefix_keys
from kvpool.paged.cache import PagedCache
from kvpool.serving.hand_overs import HandOvers
from kvpool.serving.messages import Report
from kvpool.serving.prefixes import PrefixCache
from kvpool.serving.runner import Chunks, Runner
from kvpool.serving.task import STALE, Task


class Scheduler:
    """Only `prepare` may be called on another thread.

    Attributes:
        tasks: By job, oldest first.
        is_full: Whether the latest plan has left out a task for lack of blocks.
    """

    def __init__(
        self,
        cache: PagedCache,
        prefixes: PrefixCache,
        hand_overs: HandOvers,
        runner: Runner,
        notify: Callable[[rpc.Message], object],
        chunk_tokens: int,
    ) -> None:
        self._cache, self._spec, self._prefixes = cache, cache.spec, prefixes
        self._hand_overs, self._runner, self._notify = hand_overs, runner, notify
        self._chunk_tokens = chunk_tokens
        self.tasks: dict[int, Task] = {}
        self.is_full = False
        self._interruptible_tokens = self._interruption_budget = 0

    def prepare(self, task: Task) -> None:
        """Compute the keys of a task that waits, and start looking them up."""
        task.kv_version = self._runner.version_for(task)
        task.keys = self._keys(task)
        task.lookup = None if task.scores_prompt else self._prefixes.look_up(task.keys)

    def plan(self) -> Chunks:
        """Return the next step's chunks. Their tasks have the blocks for them."""
        self.is_full, chunks = False, {}
        for task in self.tasks.values():
            self._update(task)
        for task in self.tasks.values():
            if task.is_decoding and self._grow(task):
                chunks[task] = 1
        prompts = [task for task in self.tasks.values() if task.is_prompt]
        self.admit_in_order(*prompts[:1])
        prompt_chunks = self._divide_budget(prompts)
        self._interruptible_tokens = 0 if chunks else sum(prompt_chunks.values())
        self._interruption_budget = self._interruptible_tokens
        return chunks | prompt_chunks

    def plan_interruption(self) -> Chunks:
        """Return whole short prompts to compute at once, in the middle of the planned step.

        Together, a step's interruptions have no more tokens than the step, so it cannot starve.
        """
        chunks: Chunks = {}
        for task in self.tasks.values():
            if not (room := min(self._interruption_budget, self._interruptible_tokens // 2)):
                break
            is_new = task.is_prompt and task.can_start and not task.scores_prompt
            if is_new and task.kv_version == self._runner.version_for(task):
                if self._num_uncached(task) <= room:
                    self._admit(task)
                if task.is_running and task.num_left <= room:
                    chunks[task] = task.num_left
                    self._interruption_budget -= task.num_left
        return chunks

    def admit_in_order(self, oldest_prompt: Task | None = None) -> None:
        """Give blocks to the hand-overs and that prompt, oldest first, so that none starves."""
        for task in self.tasks.values():
            if task.can_start and (task.is_handed_over or task is oldest_prompt):
                self.is_full = not self._admit(task)

    def keep_prefix(self, task: Task) -> None:
        """Let later tasks reuse the blocks that this one has computed so far."""
        self._prefixes.keep(task.keys[: task.num_computed // self._spec.block_size], task.blocks)

    def remove(self, task: Task) -> None:
        del self.tasks[task.job.id]
        self._cache.release(task.blocks)

    def restart(self, task: Task, *, is_preempted: bool = False) -> None:
        """Make a task compute its KV in new blocks, because a stalled writer may use the old."""
        self._notify(Report(task.job.id, recomputations=1, preemptions=int(is_preempted)))
        if task.is_handed_over:
            self._hand_overs.abort(task)
        self._cache.release(task.blocks)
        task.blocks, task.loading, task.num_computed, task.kv_version = [], None, 0, None

    def _update(self, task: Task) -> None:
        """Take over KV that has arrived, and drop KV of other weights unless it may stay."""
        if task.loading is not None and task.loading.done():
            self._finish_loading(task)
        if task.awaits_decode or task.kv_version == self._runner.version_for(task):
            return
        if self._runner.may_keep_kv(task):
            task.kv_version, task.keys = STALE, []
            return
        if task.blocks or task.is_handed_over:
            self.restart(task)
        self.prepare(task)

    def _finish_loading(self, task: Task) -> None:
        loading, task.loading, spec = task.loading, None, self._spec
        assert loading is not None
        if loading.error():
            self.restart(task)
        elif task.is_handed_over:
            task.num_computed = task.num_pushed or len(task.tokens) - 1
            task.claim, task.num_pushed = None, 0
            nbytes = task.num_computed * spec.block_bytes // spec.block_size
            self._notify(Report(task.job.id, moved_bytes=nbytes))
        else:
            self._start_after(task, loading.wait())

    def _grow(self, task: Task) -> bool:
        """Make room for the task's latest token. If only older tasks have blocks, it must wait."""
        while len(task.blocks) < self._spec.blocks_for(len(task.tokens)):
            if found := self._prefixes.allocate(1):
                task.blocks += found[0]
                continue
            newest = next(
                each for each in reversed(self.tasks.values()) if each.blocks and _may_preempt(each)
            )
            self.is_full = True
            if newest is task:
                return False
            if newest.is_running and newest.kv_version != STALE:
                newest.keys = self._keys(newest)
                self.keep_prefix(newest)
            self.restart(newest, is_preempted=True)
        return True

    def _divide_budget(self, prompts: list[Task]) -> Chunks:
        chunks, budget, completes_one = {}, self._chunk_tokens, False
        reserved = {it: min(it.num_left, -(-budget // 4)) for it in prompts[:1] if it.is_running}
        for task in sorted(prompts, key=self._num_uncached):
            own = reserved.pop(task, 0)
            room = budget - sum(reserved.values())
            if completes_one and self._num_uncached(task) > room:
                room = own  # a full step would delay that prompt's first token
            if room > 0 and task.can_start:
                self._admit(task)
            if room > 0 and task.is_running:
                chunks[task] = min(room, task.num_left)
                budget -= chunks[task]
                completes_one |= chunks[task] == task.num_left
        return chunks

    def _num_uncached(self, task: Task) -> int:
        if task.blocks or task.scores_prompt:
            return task.num_left
        num_blocks = max(self._prefixes.num_cached(task.keys), task.num_found)
        return task.num_left - num_blocks * self._spec.block_size

    def _admit(self, task: Task) -> bool:
        """Give a task its blocks, if each running answer can still get another one."""
        if self.is_full:
            return False
        keys = [] if task.is_handed_over or task.scores_prompt else task.keys
        num_spare = sum(bool(each.blocks) and not each.is_prefill for each in self.tasks.values())
        found = self._prefixes.allocate(self._spec.blocks_for(len(task.tokens)), keys, num_spare)
        if found is None:
            return False
        task.blocks, num_cached = found
        if task.is_handed_over:
            task.loading = self._hand_overs.receive(task)
            return True
        if task.num_found > num_cached:
            task.loading = self._prefixes.load(keys, task.blocks, num_cached)
        if task.loading is None:
            self._start_after(task, num_cached)
        return True

    def _start_after(self, task: Task, num_cached_blocks: int) -> None:
        task.num_computed = num_cached_blocks * self._spec.block_size
        if task.num_computed:
            self._notify(Report(task.job.id, cached_tokens=task.num_computed))

    def _keys(self, task: Task) -> list[bytes]:
        """The last token is always computed, for its logits."""
        version, salt = str(task.kv_version), task.job.salt
        return prefix_keys(task.tokens[:-1], self._spec, weight_version=version, salt=salt)


def _may_preempt(task: Task) -> bool:
    """A pull or a load from the pool keeps its blocks until it ends, which is soon."""
    return task.loading is None or task.num_pushed > 0
