"""One rank's dispatch and combine, with hixl and with two baselines that do not use it.

The baselines give the same results as hixl. They send a token to a rank once, keep all large
buffers from call to call, and use the fastest gather and weighted sum that their library has.
"""

import time
from pathlib import Path

import numpy as np

import collectives
import hixl
from launcher.bench.moe import Layer, Shape, plain_copy


class Baseline:
    """The routing, which is small enough to be done in NumPy for both."""

    def __init__(self, job, layer, expert_output):
        self.job, self.layer, self.expert_output = job, layer, expert_output.view(np.uint16)
        self.tokens = layer.tokens.view(np.uint16)
        num_tokens, hidden = self.tokens.shape

        def allocate(num_rows):
            return np.ones((num_rows, hidden), np.uint16)

        self.sent, self.received = allocate(num_tokens * job.size), allocate(num_tokens * job.size)
        self.rows, self.outgoing = allocate(len(expert_output)), allocate(len(expert_output))
        self.incoming, self.output = allocate(layer.expert_ids.size), allocate(num_tokens)

    def __call__(self):
        size, me, ids = self.job.size, self.job.rank, self.layer.expert_ids
        per_rank, top_k = self.layer.shape.num_experts // size, ids.shape[1]
        owners = (ids // per_rank).astype(np.int16)
        is_wanted = np.zeros((size, len(ids)), bool)
        is_wanted[owners, np.arange(len(ids))[:, None]] = True
        _, picked = np.nonzero(is_wanted)
        sends, ones = is_wanted.sum(axis=1), np.ones(size, np.int64)
        receives = self.all_to_all(
            sends[:, None], ones, np.empty((size, 1), np.int64), ones
        ).ravel()
        their_ids = np.empty((receives.sum(), top_k), ids.dtype)
        self.all_to_all(ids[picked], sends, their_ids, receives)
        self.gather(self.tokens, picked, sent := self.sent[: len(picked)])
        self.all_to_all(sent, sends, self.received[: len(their_ids)], receives)
        entries = np.flatnonzero(their_ids // per_rank == me)
        order = np.argsort(their_ids.ravel()[entries].astype(np.int16), stable=True)
        self.gather(self.received, entries[order] // top_k, self.rows)

        self.gather(self.expert_output, _inverse(order), self.outgoing)
        returns = np.diff(np.searchsorted(entries, np.cumsum(receives) * top_k), prepend=0)
        self.all_to_all(
            self.outgoing, returns, self.incoming, np.bincount(owners.ravel(), minlength=size)
        )
        places = _inverse(np.argsort(owners.ravel(), stable=True)).reshape(ids.shape)
        output = self.weighted_sum(places)
        return self.rows.view(self.layer.tokens.dtype), output.view(self.layer.tokens.dtype)


def _inverse(order):
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


class WithOpenMpi(Baseline):
    def all_to_all(self, source, sends, target, receives):
        row_bytes, byte = source.shape[1] * source.itemsize, self.job.mpi.BYTE
        self.job.comm.Alltoallv(
            [source, sends * row_bytes, byte], [target, receives * row_bytes, byte]
        )
        return target

    def gather(self, source, indices, target):
        np.take(source, indices, axis=0, out=target, mode="clip")  # "raise" would copy twice

    def weighted_sum(self, places):
        """Process two tokens at a time, so that their rows stay in the cache."""
        rows = np.empty((2, places.shape[1], self.output.shape[1]), np.uint16)
        floats, output = np.empty(rows.shape, np.float32), self.output.view(self.layer.tokens.dtype)
        weights = self.layer.weights[:, None]
        for at in range(0, len(places), 2):
            self.gather(self.incoming, places[at : at + 2], rows)
            np.copyto(floats, rows.view(output.dtype))
            output[at : at + 2] = (weights[at : at + 2] @ floats)[:, 0]
        return self.output


class WithGloo(Baseline):
    def tensor(self, array):
        return self.job.torch.from_numpy(array.view(np.uint8))

    def all_to_all(self, source, sends, target, receives):
        self.job.torch.distributed.all_to_all_single(
            self.tensor(target), self.tensor(source), receives.tolist(), sends.tolist()
        )
        return target

    def gather(self, source, indices, target):
        torch = self.job.torch
        torch.index_select(
            self.tensor(source), 0, torch.from_numpy(indices), out=self.tensor(target)
        )

    def weighted_sum(self, places):
        """One fused kernel, which sums in float32."""
        torch = self.job.torch
        output = torch.nn.functional.embedding_bag(
            torch.from_numpy(places),
            self.tensor(self.incoming).view(torch.bfloat16),
            per_sample_weights=torch.from_numpy(self.layer.weights).bfloat16(),
            mode="sum",
        )
        return output.view(torch.uint16).numpy()


def with_hixl(job, layer, expert_output):
    moe = collectives.ExpertParallel(job.comm, layer.shape.num_experts)

    def call():
        routed = moe.dispatch(layer.tokens, layer.expert_ids)
        return routed.tokens, moe.combine(expert_output, routed, layer.weights)

    return call


def with_hixl_on_device(job, layer, expert_output):
    return with_hixl(job, layer, hixl.current_device().array(expert_output).numpy())


WAYS = {"hixl": with_hixl, "device": with_hixl_on_device, "gloo": WithGloo, "openmpi": WithOpenMpi}


def _resident_bytes(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure(job, way, num_tokens, iterations):
    layer = Layer(Shape(num_tokens), job.rank, job.size)
    expert_output = layer.expert_output()
    written = expert_output.nbytes + layer.tokens.nbytes
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident_bytes("VmRSS")
    call = plain_copy(written) if way == "copy" else WAYS[way](job, layer, expert_output)
    for _ in range(3):
        call()
    job.barrier()
    start = time.perf_counter()
    for _ in range(iterations):
        call()
    job.barrier()
    seconds = (time.perf_counter() - start) / iterations
    memory = (_resident_bytes("VmHWM") - before) / (2 * written)  # it reads as much as it writes
    wrong = 0 if way == "copy" else layer.count_wrong(*call())
    return {"seconds": seconds, "memory": memory, "wrong": wrong}
