"""The description of a job: which program to run, and where."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Job:
    """A program and the options for running it as a group of ranks. Pass it to `run`.

    Most fields match an option of `hixl run`. The values are checked when the job starts.

    Attributes:
        command: The program and its arguments, such as `[sys.executable, "job.py"]`.
        nprocs: The number of ranks on one server, or a list with the number on each of several
            servers. The default is 1, or the size of `rank_table`.
        rank_table: The path of an HCCL rank table that assigns the ranks to servers and devices.
        rendezvous: `HOST:PORT` on the host of rank 0, for a job on several hosts. Give each host's
            launcher the same address. Requires `server_id`.
        server_id: The server whose ranks this launcher starts. Requires `rendezvous`. By default,
            all servers run on this host.
        ray: The address of a Ray cluster to run the ranks on, or `"auto"`. It cannot be combined
            with `rank_table`, `rendezvous`, `server_id` or `metrics`.
        env: Variables to add to each rank's environment, such as the `HIXL_*` settings.
        log_dir: A folder in which each rank's output is also written to `rankN.log`.
        trace: A folder for each rank's trace dump, which `hixl diagnose` reads.
        inject: Faults to inject, such as `["slow-rank=5:20ms"]`.
        metrics: The port or `HOST:PORT` at which to serve Prometheus metrics. 0 picks a free port.
        timeout_s: The time limit for the whole job with all its restarts, in seconds. A job that
            exceeds it is stopped with status 124. By default there is no limit.
        max_restarts: How many times to start all ranks again after a rank fails.
        keep_going: Whether the other ranks keep running when one fails.
        pin: Whether to give each rank its own cores, if there is at least one core for each rank.
        prefix: Whether to start each line of output with the rank, as in `[3] `.
    """

    command: Sequence[str]
    nprocs: int | Sequence[int] | None = None
    _: KW_ONLY
    rank_table: str | os.PathLike[str] | None = None
    rendezvous: str | None = None
    server_id: str | None = None
    ray: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    log_dir: str | os.PathLike[str] | None = None
    trace: str | os.PathLike[str] | None = None
    inject: Sequence[str] = ()
    metrics: int | str | None = None
    timeout_s: float | None = None
    max_restarts: int = 0
    keep_going: bool = False
    pin: bool = True
    prefix: bool = True
