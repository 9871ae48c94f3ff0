"""A slow, obvious model of a hung NCCL job, which writes Flight Recorder dumps.

The job has tensor, pipeline and data parallelism. Each host enqueues one step ahead. Each device
runs its operations in order, and an operation ends when all its members have come to it.
"""

import json
from dataclasses import dataclass
from itertools import product

import numpy as np

EPOCH_NS = 1_700_000_000 * 10**9
FRAMES = [
    {"name": "all_reduce", "filename": "/lib/torch/distributed/distributed_c10d.py", "line": 2},
    {"name": "train_step", "filename": "/job/train.py", "line": 0},
]


@dataclass
class Op:
    group: str
    name: str
    number: int  # of the collective in its group, or of the message between its two ranks
    members: tuple
    step: int
    line: int


class Job:
    def __init__(self, tensor=2, stages=3, replicas=2, num_steps=3):
        ranks = np.arange(stages * replicas * tensor).reshape(stages, replicas, tensor)
        self.size, self.groups = ranks.size, {"0": ("default_pg", tuple(range(ranks.size)))}
        for purpose, axis in (("DATA", 1), ("TENSOR", 2), ("PIPELINE", 0)):
            for members in np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]):
                self.groups[str(len(self.groups))] = purpose, tuple(members.tolist())
        self.programs = [self._program(rank, num_steps) for rank in range(self.size)]

    def _program(self, rank, num_steps):
        mine = {purpose: name for name, (purpose, x) in self.groups.items() if rank in x}
        stages = self.groups[mine["PIPELINE"]][1]
        before, after = stages[: stages.index(rank)][-1:], stages[stages.index(rank) + 1 :][:1]
        step = []
        for sources, targets in [(before, after)] * 2 + [(after, before)] * 2:
            step += [("PIPELINE", "recv", (peer, rank)) for peer in sources]
            step += [("TENSOR", "_all_gather_base", None), ("TENSOR", "all_reduce", None)]
            step += [("PIPELINE", "send", (rank, peer)) for peer in targets]
        step += [("DATA", "all_reduce", None), ("default_pg", "all_reduce", None)]
        program, counts = [], {}
        for number, (line, (purpose, name, ends)) in product(range(num_steps), enumerate(step)):
            group = mine[purpose]
            counts[group, ends] = counts.get((group, ends), 0) + 1
            members = ends or self.groups[group][1]
            program.append(Op(group, name, counts[group, ends], members, number, line))
        return program

    def run(self, hosts=None, devices=None):
        """`hosts` and `devices` give the index of the operation before which each one stops."""
        hosts, devices = hosts or {}, devices or {}
        self.done = [0] * self.size

        def head(rank):
            at, program = self.done[rank], self.programs[rank]
            if at < min(len(program), hosts.get(rank, 1e9), devices.get(rank, 1e9)):
                return program[at].group, program[at].number, program[at].members
            return None

        while ready := {
            key for x in range(self.size) if (key := head(x)) and {*map(head, key[2])} == {key}
        }:
            for rank in (rank for _, _, members in ready for rank in members):
                self.done[rank] += 1
        self.enqueued = []
        for rank, (program, done) in enumerate(zip(self.programs, self.done, strict=True)):
            step = program[min(done, len(program) - 1)].step
            self.enqueued.append(min(sum(op.step <= step for op in program), hosts.get(rank, 1e9)))
        self.started = {rank for rank in range(self.size) if head(rank)}
        return self

    def document(self, rank, only_active=False, is_batched=False, is_timed=False, ring=10_000):
        mine = [name for name, (_, members) in self.groups.items() if rank in members]
        counts = {name: [0, 0] for name in mine}  # collectives and messages
        status = {name: {"enqueued": -1, "started": -1, "completed": -1} for name in mine}
        entries = []
        for index, op in enumerate(self.programs[rank][: self.enqueued[rank]]):
            purpose, members = self.groups[op.group]
            is_p2p, is_done = op.name in ("send", "recv"), index < self.done[rank]
            is_running = is_timed and index == self.done[rank] and rank in self.started
            counts[op.group][is_p2p] += 1
            for key, is_so in (
                ("enqueued", True),
                ("started", is_timed and (is_done or is_running)),
                ("completed", is_done),
            ):
                status[op.group][key] = counts[op.group][is_p2p] if is_so else status[op.group][key]
            title, state = op.name, "completed" if is_done else "started" if is_running else None
            if is_p2p:
                own, peer = map(members.index, op.members[:: 1 if op.name == "send" else -1])
                title += f" {own}{'->' if op.name == 'send' else '<-'}{peer}"
            batch = [(title, None), ("coalesced", state)]
            for title, each in batch if is_p2p and is_batched else [(batch[0][0], state)]:
                entries.append(
                    {
                        "record_id": len(entries),
                        "pg_id": 2 * mine.index(op.group),
                        "process_group": [op.group, purpose],
                        "collective_seq_id": counts[op.group][0],
                        "p2p_seq_id": counts[op.group][1],
                        "is_p2p": is_p2p,
                        "profiling_name": f"nccl:{title}",
                        "state": each or "scheduled",
                        "retired": each == "completed",
                        "time_created_ns": EPOCH_NS + 10**6 * index,
                        "frames": [FRAMES[0], FRAMES[1] | {"line": op.line}],
                    }
                )
        return {
            "pg_config": {
                name: {"desc": self.groups[name][0], "ranks": str([*self.groups[name][1]])}
                for name in mine
            },
            "pg_status": {
                str(2 * at): {f"last_{k}_collective": v for k, v in status[name].items()}
                for at, name in enumerate(mine)
            },
            "entries": [x for x in entries[-ring:] if not (only_active and x["retired"])],
        }

    def write(self, folder, **options):
        for rank in range(self.size):
            (folder / f"trace_{rank}").write_text(json.dumps(self.document(rank, **options)))
        return folder
