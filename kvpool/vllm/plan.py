"""What the connector in vLLM's scheduler and those in its workers tell each other in each step.

vLLM divides a model's layers into *groups*, each with its own block table. A list "by group" has
one entry for each.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvpool.pool.options import BlockInfo


class Chain(NamedTuple):
    """Blocks of one sequence in one group. Each worker derives its own keys from `keys`."""

    keys: list[bytes]
    blocks: list[int]
    info: BlockInfo | None = None  # of the first blocks, for the pool's KV events


class Offer(msgspec.Struct):
    """Where a decode instance finds a prompt's KV. It travels in `kv_transfer_params`."""

    id: str
    num_tokens: int
    keys: list[bytes]  # they show which tokens and weights the KV comes from
    holders: list[list[bytes]]  # the descriptor of each prefill worker, by pipeline stage


class Pull(NamedTuple):
    blocks: list[int]  # in the order of the offered blocks
    num_present: int  # how many of the first ones vLLM's own cache has filled


@dataclass
class Plan(base.KVConnectorMetadata):
    version: str = ""
    num_resets: int = 0
    asks_identity: bool = False
    is_idle: bool = False  # the step computes nothing
    has_no_requests: bool = False  # vLLM may run the step only because an offer is open
    allocated: set[int] = field(default_factory=set)  # blocks that may now be overwritten

    # The pool. Loads are by request.
    loads: dict[str, list[Chain]] = field(default_factory=dict)
    saves: list[list[Chain]] = field(default_factory=list)
    waits_for_saves: bool = False

    # Hand-over on the prefill side, by offer.
    offered: dict[str, list[list[int]]] = field(default_factory=dict)
    withdrawn: list[str] = field(default_factory=list)

    # Hand-over on the decode side, by request. A claim is later either pulled or declined.
    claims: dict[str, Offer] = field(default_factory=dict)
    pulls: dict[str, list[Pull]] = field(default_factory=dict)
    declined: list[str] = field(default_factory=list)


class WorkerInfo(NamedTuple):
    """A worker's answer to `asks_identity`. A hash that is not known is empty."""

    weights: str  # a hash of its weights as they are in memory
    checkpoint: str  # a hash of the files from which exactly these weights were loaded
    parts: list[list[bytes]]  # by group, the names of the parts of a block that it holds
    descriptor: bytes  # where decode workers reach it


@dataclass
class Report(base.KVConnectorWorkerMetadata):
    num_resets: int
    workers: dict[int, WorkerInfo]
    released: Counter[str]  # for each offer, how many workers have stopped lending its blocks

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.num_resets, self.workers | other.workers, self.released + other.released)
