"""What a process learns from its environment, and what a launcher tells it there."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from hixl.errors import UsageError
from hixl.units import parse_bytes

TRANSPORTS = ("auto", "zmq")
MAX_TRACE_RECORDS = 1 << 22


def _whole_number(text: str) -> int:
    if not text.strip().isdecimal():
        raise UsageError(f"{text!r} is not a whole number")
    return int(text)


def _num_records(text: str) -> int:
    if (count := _whole_number(text)) > MAX_TRACE_RECORDS:
        raise UsageError(f"{count} is more than {MAX_TRACE_RECORDS}")
    return count


def parse_seconds(text: str | float) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"{text!r} is not a positive number of seconds")


def _switch(text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true"):
        raise UsageError(f"{text!r} is neither 0 nor 1")
    return text.lower() in ("1", "true")


def parse_transport(text: str) -> str:
    if text not in TRANSPORTS:
        raise UsageError(f"{text!r} is not one of {', '.join(TRANSPORTS)}")
    return text


def _from(variable: str, parse: Callable[[str], object], default: object, **options: Any) -> Any:
    return field(default=default, metadata={"variable": variable, "parse": parse}, **options)


@dataclass(frozen=True)
class Settings:
    # The user's choices.
    device_memory: int | None = _from("HIXL_DEVICE_MEMORY", parse_bytes, None)
    timeout_s: float = _from("HIXL_TIMEOUT", parse_seconds, 300.0)
    heartbeat_timeout_s: float = _from("HIXL_HEARTBEAT_TIMEOUT", parse_seconds, 15.0)
    transport: str = _from("HIXL_TRANSPORT", parse_transport, "auto")
    strict_order: bool = _from("HIXL_STRICT_ORDER", _switch, False)
    encrypt: bool = _from("HIXL_ENCRYPT", _switch, True)
    kernel_cache: str = _from("HIXL_KERNEL_CACHE", str, "")
    secret: str = _from("HIXL_SECRET", str, "", repr=False)
    trace: str = _from("HIXL_TRACE", str, "")
    trace_period_s: float = _from("HIXL_TRACE_PERIOD", parse_seconds, 30.0)
    trace_records: int = _from("HIXL_TRACE_RECORDS", _num_records, 32_768)
    check_finite: bool = _from("HIXL_CHECK_FINITE", _switch, False)
    inject: str = _from("HIXL_INJECT", str, "")

    # The process's place in a job.
    rank: int = _from("RANK", _whole_number, 0)
    world_size: int = _from("WORLD_SIZE", _whole_number, 1)
    server_id: str = _from("HIXL_SERVER_ID", str, "")
    device_id: int = _from("HIXL_DEVICE_ID", _whole_number, 0)
    rendezvous: str = _from("HIXL_RENDEZVOUS", str, "")
    attempt: int = _from("HIXL_RESTART_COUNT", _whole_number, 0)
    job: str = _from("HIXL_JOB", str, "")
    collector: str = _from("HIXL_COLLECTOR", str, "")

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        values = {}
        for setting in fields(cls):
            variable = setting.metadata["variable"]
            if text := environment.get(variable):
                try:
                    values[setting.name] = setting.metadata["parse"](text)
                except UsageError as error:
                    raise UsageError(f"{variable}: {error}") from None
        return cls(**values)

    def to_environment(self) -> dict[str, str]:
        return {
            setting.metadata["variable"]: str(value)
            for setting in fields(self)
            if (value := getattr(self, setting.name)) is not None
        }
