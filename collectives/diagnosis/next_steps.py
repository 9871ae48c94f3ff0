"""What the user should do about a finding: by its cause if that is known, or else by its kind."""

from dataclasses import replace

from collectives.diagnosis.findings import Finding
from hixl.base.phrases import name_ranks, sentence

_FOR_LATENESS = {
    "data_loader": (
        "speed up the data loader of {who}: give it more workers and prefetching, do its "
        "preprocessing in advance, or move its files to faster storage"
    ),
    "waiting": (
        "find out what {who} waits for there, such as a file, a queue, a lock or a server, and "
        "remove that wait or do it ahead of time in another thread"
    ),
    "computing": (
        "if only {who} runs that code, move it out of the step or share it between the ranks; if "
        "all ranks run it, compare the sizes of their inputs, and then their processors"
    ),
    "other_thread": (
        "move that thread's work to another process, since Python threads take turns holding "
        "the GIL"
    ),
    "garbage_collection": (
        "call `gc.freeze()` after start-up, or call `gc.disable()` and then `gc.collect()` in the "
        "same step on all ranks"
    ),
    "cpu_contention": (
        "use `top` to find what else runs on the cores of {who}, and stop it or give each rank "
        "its own cores"
    ),
    "throttling": "raise the CPU limit of the container of {who}, or run fewer threads in it",
    "io_wait": "move that I/O out of the step, or to faster storage",
    "page_faults": (
        "reuse buffers instead of allocating them in each step, and check that the host of {who} "
        "is not short of memory"
    ),
}

_FOR_HANGS = {
    "exception": "fix that exception; the other ranks failed only because {who} stopped",
    "data_loader": (
        "check that the data loader's workers on {who} are alive, and that they can read their "
        "files"
    ),
    "waiting": (
        "find out what {who} waits for there; if it is a lock or a queue, look at the stack of "
        "the thread that should release or fill it"
    ),
    "computing": "look there for a loop that does not end, or raise the timeout if it is only slow",
    "other_thread": "look at what that thread does, since it may be holding the GIL or a lock",
    "io_wait": "check the disk or network file system that {who} uses there",
}

_BY_KIND = {
    "non_finite": (
        "check the batch, the loss and the gradients of {who} in that step; if the same rank "
        "fails with other data, test its device"
    ),
    "mismatch": (
        "look for a branch, a loop count or a shape that depends on the rank or on its data, "
        "since all ranks of a group must make the same calls in the same order"
    ),
    "missing_rank": (
        "read the end of the log of {who}; if the process is still running, take its stack with "
        "`py-spy dump`, and if it was killed, look in `dmesg` for the reason"
    ),
    "stalled_operation": (
        "collect the dumps or logs of all ranks of the group; if all of them entered the "
        "operation, look for network errors and device errors in the hosts' logs"
    ),
    "slow_rank": (
        "run {who} on another device or host: if the delay stays with the hardware, replace "
        "that, and otherwise profile the rank's own code and input"
    ),
    "hot_expert": (
        "replicate the busiest experts or move some off {who}; in training, strengthen the "
        "router's balancing loss"
    ),
    "heavy_stage": (
        "move layers from this stage to the others; the first and last stages also hold the "
        "embedding and the loss"
    ),
    "uneven_work": (
        "give all ranks the same amount of work in each step, for example by packing sequences "
        "or by grouping those of similar length"
    ),
    "pauses": (
        "look for periodic work that the ranks do at different times, such as garbage "
        "collection, logging or saving, and do it in the same step on all ranks"
    ),
    "slow_link": (
        "test the link from rank {src} to rank {dst} by itself, and check the error counters of "
        "its ports and cables"
    ),
    "slow_receiver": (
        "check whether {who} receives more data than the others, and if not, check its network "
        "card and its switch port"
    ),
    "slow_path": (
        "start the ranks of that server as one user and in one network namespace, and check that "
        "`HIXL_TRANSPORT` is not set to `zmq` on {who}"
    ),
}


def with_next_step(finding: Finding) -> Finding:
    """Add a next step, unless the finding has one."""
    if finding.next_step is not None:
        return finding
    by_cause = _FOR_HANGS if finding.kind == "missing_rank" else _FOR_LATENESS
    advice = by_cause.get(finding.cause or "", _BY_KIND[finding.kind])
    if finding.kind in ("uneven_work", "heavy_stage") and finding.cause in ("computing", "waiting"):
        advice = _BY_KIND[finding.kind]  # the kind says more, since every rank does that work
    who = "each affected rank" if finding.rank is None else name_ranks([finding.rank])
    text = advice.format(who=who, src=finding.src, dst=finding.dst)
    return replace(finding, next_step=sentence(text))
