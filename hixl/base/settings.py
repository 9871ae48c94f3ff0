"""`Settings`: the environment variables that the library reads, including those of a launcher.

docs/settings.md describes each variable. Other modules read variables through this one.
"""

import ipaddress
import os
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from hixl.base.clusters import translate
from hixl.base.units import parse_bytes
from hixl.errors import UsageError

TRANSPORTS = ("auto", "zmq")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
MAX_TRACE_RECORDS = 1 << 22
_NO_LIMIT_S = 1e9


def _whole_number(text: str) -> int:
    if not text.strip().isdecimal() or len(text.strip()) > 20:
        raise UsageError(f"{text!r:.60} is not a whole number of up to 20 digits")
    return int(text)


def _num_records(text: str) -> int:
    if (count := _whole_number(text)) > MAX_TRACE_RECORDS:
        raise UsageError(f"{count} is more than {MAX_TRACE_RECORDS}")
    return count


def parse_seconds(text: str | float) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"{text!r} is not a positive number of seconds")


def _switch(text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true"):
        raise UsageError(f"{text!r} is neither 0 nor 1")
    return text.lower() in ("1", "true")


def _npu_mode(text: str) -> str:
    if text.lower() not in ("0", "1", "false", "true", "quiet"):
        raise UsageError(f"{text!r} is not one of 0, 1, quiet")
    return {"false": "0", "true": "1"}.get(text.lower(), text.lower())


def parse_transport(text: str) -> str:
    if str(text).lower() not in TRANSPORTS:
        raise UsageError(f"{text!r} is not one of {', '.join(TRANSPORTS)}")
    return text.lower()


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip()))
    except ValueError:
        raise UsageError(f"{text!r} is not an IP address") from None


def _seconds_or_none(text: str) -> float:
    return _NO_LIMIT_S if text.strip() == "0" else parse_seconds(text)


def _determinism(text: str) -> bool:
    """Results are always reproducible, so only the level `strict` changes anything."""
    if text.lower() not in ("false", "true", "strict"):
        raise UsageError(f"{text!r} is not one of false, true, strict")
    return text.lower() == "strict"


class _Alias(NamedTuple):
    """HCCL's variable for a setting. It is ignored if hixl's variable or `overridden_by` is set."""

    variable: str
    parse: Callable[[str], object]
    overridden_by: str = ""


def _choice(
    variable: str, parse: Callable[[str], object], default: object, alias: _Alias | None = None
) -> Any:
    metadata = {"variable": variable, "parse": parse, "alias": alias, "is_place": False}
    return field(default=default, metadata=metadata, repr=variable != "HIXL_SECRET")


def _place(variable: str, parse: Callable[[str], object], default: object) -> Any:
    metadata = {"variable": variable, "parse": parse, "alias": None, "is_place": True}
    return field(default=default, metadata=metadata)


def _borrowed(variable: str, default: str | None = "") -> Any:
    """Another program's variable. It is not parsed here, so a bad value affects only its user."""
    return field(default=default, metadata={"borrowed": variable})


@dataclass(frozen=True)
class Settings:
    # The user's choices.
    device_memory: int | None = _choice("HIXL_DEVICE_MEMORY", parse_bytes, None)
    timeout_s: float = _choice(
        "HIXL_TIMEOUT", parse_seconds, 300.0, _Alias("HCCL_EXEC_TIMEOUT", _seconds_or_none)
    )
    connect_timeout_s: float | None = _choice(
        "HIXL_CONNECT_TIMEOUT",
        parse_seconds,
        None,
        _Alias("HCCL_CONNECT_TIMEOUT", parse_seconds, "HIXL_TIMEOUT"),
    )
    heartbeat_timeout_s: float = _choice("HIXL_HEARTBEAT_TIMEOUT", parse_seconds, 15.0)
    transport: str = _choice("HIXL_TRANSPORT", parse_transport, "auto")
    strict_order: bool = _choice(
        "HIXL_STRICT_ORDER", _switch, False, _Alias("HCCL_DETERMINISTIC", _determinism)
    )
    ip: str = _choice("HIXL_IP", _address, "", _Alias("HCCL_IF_IP", _address, "HIXL_INTERFACE"))
    interface: str = _choice("HIXL_INTERFACE", str, "", _Alias("HCCL_SOCKET_IFNAME", str))
    encrypt: bool = _choice("HIXL_ENCRYPT", _switch, True)
    tuning: str = _choice("HIXL_TUNING", str, "")
    kernel_cache: str = _choice("HIXL_KERNEL_CACHE", str, "")
    torch_cache: str = _choice("HIXL_TORCH_CACHE", str, "")
    torch_extension: bool = _choice("HIXL_TORCH_EXTENSION", _switch, True)
    secret: str = _choice("HIXL_SECRET", str, "")
    trace: str = _choice("HIXL_TRACE", str, "")
    trace_period_s: float = _choice("HIXL_TRACE_PERIOD", parse_seconds, 30.0)
    trace_records: int = _choice("HIXL_TRACE_RECORDS", _num_records, 32_768)
    check_finite: bool = _choice("HIXL_CHECK_FINITE", _switch, False)
    inject: str = _choice("HIXL_INJECT", str, "")
    npu: str = _choice("HIXL_NPU", _npu_mode, "0")
    hccl_strict: bool = _choice("HIXL_HCCL_STRICT", _switch, False)
    vllm: bool = _choice("HIXL_VLLM", _switch, False)

    # The process's place in a job.
    launcher: str = _place("HIXL_LAUNCHER", str, "")
    rank: int = _place("RANK", _whole_number, 0)
    world_size: int = _place("WORLD_SIZE", _whole_number, 1)
    server_id: str = _place("HIXL_SERVER_ID", str, "")
    device_id: int = _place("HIXL_DEVICE_ID", _whole_number, 0)
    rendezvous: str = _place("HIXL_RENDEZVOUS", str, "")
    attempt: int = _place("HIXL_RESTART_COUNT", _whole_number, 0)
    job: str = _place("HIXL_JOB", str, "")
    collector: str = _place("HIXL_COLLECTOR", str, "")

    # Other programs' variables.
    compiler: str = _borrowed("CC")
    cxx_compiler: str = _borrowed("CXX")
    cache_home: str = _borrowed("XDG_CACHE_HOME")
    config_home: str = _borrowed("XDG_CONFIG_HOME")
    master_address: str = _borrowed("MASTER_ADDR")
    pmi_id: str = _borrowed("PMI_ID")
    torchrun_attempt: str = _borrowed("TORCHELASTIC_RESTART_COUNT", "0")
    flight_recorder_size: str = _borrowed("TORCH_FR_BUFFER_SIZE")
    visible_devices: str | None = _borrowed("ASCEND_RT_VISIBLE_DEVICES", None)  # may be empty
    mooncake_timeout: str = _borrowed("MC_TRANSFER_TIMEOUT", "30")

    # For each setting that is not the default, the variable or the launcher that set it.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        implied, values, sources = translate(environment), {}, {}
        for setting in cls.variables():
            variable, parse, alias = (setting.metadata[x] for x in ("variable", "parse", "alias"))
            candidates = [(variable, environment.get(variable), parse)]
            if alias and not environment.get(alias.overridden_by):
                candidates.append((alias.variable, environment.get(alias.variable), alias.parse))
            by_launcher = implied.get("HIXL_LAUNCHER"), implied.get(variable), parse
            is_overruled = by_launcher[1] not in (None, environment.get(variable))
            if variable in ("RANK", "WORLD_SIZE") and is_overruled:
                candidates.clear()  # both come from one launcher, whatever a script has exported
            candidates.append(by_launcher)
            if given := [(source, text, read) for source, text, read in candidates if text]:
                source, text, read = given[0]
                if setting.name != "server_id":  # which is a label from a rank table
                    text = text.strip()  # an env file from Windows leaves a carriage return
                try:
                    values[setting.name], sources[setting.name] = read(text), source
                except UsageError as error:
                    raise UsageError(f"{source}: {error}") from None
        for setting in fields(cls):
            value = environment.get(setting.metadata.get("borrowed", ""))
            if value or (value == "" and setting.default is None):
                values[setting.name] = value
        return cls(**values, sources=sources)

    @classmethod
    def variables(cls) -> list[Field[Any]]:
        """The fields of the user's choices and of the place in the job."""
        return [setting for setting in fields(cls) if "variable" in setting.metadata]

    @property
    def join_timeout_s(self) -> float:
        return self.connect_timeout_s or self.timeout_s

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache_home or os.path.expanduser("~/.cache"), "hixl")

    def chose(self, name: str) -> bool:
        return name in self.sources

    def to_environment(self) -> dict[str, str]:
        """The variables for a child. Defaults are left out, so they hide none of its aliases."""
        return {
            setting.metadata["variable"]: str(value)
            for setting in self.variables()
            if (value := getattr(self, setting.name)) != setting.default
            or setting.metadata["is_place"]
        }
