"""A slow, obvious simulation of a 1F1B pipeline with data parallelism: the replay's reference."""

from functools import cache
from itertools import product

import numpy as np
import pyarrow
import pyarrow.parquet

from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import OPERATION, Group, Kind, Process, Status

FORWARD_S, BACKWARD_S, MESSAGE_S, REDUCE_S = 0.01, 0.02, 5e-4, 4e-3
NUM_MICROBATCHES = 6


class Pipeline:
    """`work(rank, step, microbatch, usual_s)` gives the length of a computation."""

    def __init__(self, work=lambda *args: args[-1], stages=4, replicas=2, num_steps=24):
        self.stages, self.replicas, self.rows, self.seconds = stages, replicas, [], 0.0
        noise = np.random.default_rng(0)
        self._work = lambda *args: work(*args) * noise.uniform(0.98, 1.02)
        for step in range(num_steps):
            self._run_step(step)

    @property
    def mean_work(self):
        """The total computation, as a multiple of the usual."""
        rows = [row for row in self.rows if row["optype"].endswith("compute")]
        return np.mean([row["duration"] for row in rows]) / np.mean([FORWARD_S, BACKWARD_S])

    def _order(self, stage):
        ahead = self.stages - 1 - stage
        order = [("forward", batch) for batch in range(ahead)]
        for batch in range(NUM_MICROBATCHES):
            order += [("forward", batch + ahead)] * (batch + ahead < NUM_MICROBATCHES)
            order.append(("backward", batch))
        return order

    def _run_step(self, step):
        def record(dp_rank, stage, optype, start_s, end_s):
            place = {"rank": stage * self.replicas + dp_rank, "dp_rank": dp_rank, "stage": stage}
            times = {"start_ts": start_s, "duration": end_s - start_s}
            self.rows.append({**place, "step": step, "optype": optype, **times})
            return end_s

        @cache
        def done_s(dp_rank, stage, position):
            if position < 0:
                return self.seconds
            now_s = done_s(dp_rank, stage, position - 1)
            phase, batch = self._order(stage)[position]
            direction, usual_s = (1, FORWARD_S) if phase == "forward" else (-1, BACKWARD_S)
            if 0 <= (source := stage - direction) < self.stages:
                sent_s = done_s(dp_rank, source, self._order(source).index((phase, batch)))
                end_s = max(now_s, sent_s) + MESSAGE_S
                now_s = record(dp_rank, stage, f"{phase}-recv", now_s, end_s)
            end_s = now_s + self._work(stage * self.replicas + dp_rank, step, batch, usual_s)
            now_s = record(dp_rank, stage, f"{phase}-compute", now_s, end_s)
            if 0 <= stage + direction < self.stages:
                now_s = record(dp_rank, stage, f"{phase}-send", now_s, now_s + 1e-6)
            return now_s

        places = list(product(range(self.replicas), range(self.stages)))
        ready_s = {place: done_s(*place, 2 * NUM_MICROBATCHES - 1) for place in places}
        self.seconds = max(ready_s.values()) + 2 * REDUCE_S
        for place in places:
            end_s = max(ready_s[other] for other in places if other[1] == place[1]) + REDUCE_S
            record(*place, "grads-reduce-scatter", ready_s[place], end_s)
            record(*place, "optimizer-clip-main-grad", end_s, self.seconds)

    def save_table(self, folder):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(self.rows), folder / "job.parquet")
        return folder

    def save_dumps(self, folder):
        """The steps are not marked, and the clocks are minutes apart."""
        folder.mkdir(exist_ok=True)
        size = self.stages * self.replicas
        for rank in range(size):
            dump = self._dump(rank, size)
            dump.save(folder / file_name(dump.process))
        return folder

    def _dump(self, rank, size):
        first = rank - rank % self.replicas
        pipeline = Group("pipeline", tuple(range(rank % self.replicas, size, self.replicas)))
        groups = pipeline, Group("data", tuple(range(first, first + self.replicas)))
        names = ("", "send", "recv", "all_reduce")
        rows = [x for x in self.rows if x["rank"] == rank and "compute" not in x["optype"]]
        operations, counts = np.zeros(len(rows), OPERATION), {}
        for operation, row in zip(operations, rows, strict=True):
            phase, _, name = row["optype"].partition("-")
            is_message, start_s = name in names, row["start_ts"] + 100 * (rank + 1)
            offset = self.replicas * (1 if (phase == "forward") == (name == "send") else -1)
            operation["arrival"], operation["end"] = (
                1e9 * start_s,
                1e9 * (start_s + row["duration"]),
            )
            operation["sequence"] = counts[row["optype"]] = counts.get(row["optype"], 0) + 1
            operation["kind"] = Kind[name.upper()] if is_message else Kind.COLLECTIVE
            operation["name"] = names.index(name if is_message else "all_reduce")
            operation["peer"] = rank + offset if is_message else -1
            operation["group"] = phase == "grads"
        operations["step"], operations["status"] = -1, Status.SUCCEEDED
        process = Process(rank, size, "simulated", host=f"host{rank}", started_ns=1)
        return Dump(process, operations, names=names, groups=groups, exit_reason="exited")
