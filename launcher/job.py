"""What to run, and where."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Job:
    """Each field is the `hixl run` option of the same name.

    `command` is a program and its arguments. `nprocs` is a number of ranks on one server, or a
    number for each of several servers; a `rank_table` takes its place. `env` is added to each
    rank's environment, and so carries the HIXL_* settings.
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
