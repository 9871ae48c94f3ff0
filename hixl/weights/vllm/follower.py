"""Makes `vllm serve` load each version that a trainer publishes."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import msgspec
from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)

from hixl.base.work import Promise
from hixl.engine.messages import as_name
from hixl.errors import HixlError, UsageError, WaitTimeoutError
from hixl.weights.reader import Weights, attach

_RETRY_S = 1.0

_log = logging.getLogger("hixl")


class Follower:
    """Middleware for `vllm serve`. It loads each new version of some weights, and acknowledges it.

    Its options are the entry `hixl` of vLLM's `--additional-config`. If they are wrong, the server
    does not start. It passes every request on unchanged.

    Args:
        app: The ASGI application that it wraps.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Run the application, and follow the weights from its start to its end.

        Args:
            scope: ASGI's description of the connection.
            receive: ASGI's source of events.
            send: ASGI's receiver of events.
        """
        if scope["type"] != "lifespan" or not _is_first_api_server(state := scope["app"].state):
            await self._app(scope, receive, send)
            return
        try:
            updater = _Updater(state.engine_client, _read_options(state))
            await updater.catch_up()
        except Exception as error:  # the web server would go on without this middleware
            await send({"type": "lifespan.startup.failed", "message": f"hixl: {error}"})
            return
        following = asyncio.create_task(updater.follow())
        try:
            await self._app(scope, receive, send)
        finally:
            following.cancel()


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """docs/vllm-weights.md describes each."""

    name: str
    source: str | None = None
    reader: str = ""
    mode: Literal["keep", "wait", "abort"] = "keep"


def _is_first_api_server(state: Any) -> bool:
    """Several of them may share the engines."""
    return bool(state.vllm_config.parallel_config._api_process_rank <= 0)  # noqa: SLF001


def _read_options(state: Any) -> _Options:
    transfer = state.vllm_config.weight_transfer_config
    if transfer is None or transfer.backend != "hixl":
        raise UsageError("""Follower needs --weight-transfer-config '{"backend": "hixl"}'""")
    try:
        options = msgspec.convert(state.vllm_config.additional_config.get("hixl", {}), _Options)
    except msgspec.ValidationError as error:
        raise UsageError(f'the entry "hixl" of --additional-config is wrong: {error}') from None
    options.reader = as_name(options.reader or f"{socket.gethostname()}:{state.args.port}")
    return options


class _Updater:
    def __init__(self, engine: Any, options: _Options) -> None:
        self._engine, self._options = engine, options
        self._seen: Weights | None = None  # the newest version that was loaded or refused

    async def catch_up(self) -> None:
        """A server that starts late answers no request with the weights of its checkpoint."""
        with suppress(WaitTimeoutError):
            await self._update(await _in_thread(partial(self._find_next, 0)))

    async def follow(self) -> None:
        try:
            while True:
                try:
                    weights = await _in_thread(partial(self._find_next, None))
                except WaitTimeoutError as error:
                    _log.info("hixl: vLLM keeps its weights: %s", error)
                except HixlError as error:  # such as too little memory for a pull
                    _log.warning("hixl: vLLM keeps its weights: %s", error)
                    await asyncio.sleep(_RETRY_S)
                else:
                    await self._update(weights)
        except Exception:
            _log.exception("hixl: vLLM stops, because it cannot follow the weights any more")
            signal.raise_signal(signal.SIGTERM)  # its workers may have parts of two versions

    def _find_next(self, timeout_s: float | None) -> Weights:
        """If all workers are on this host, the version is pulled here, while they still compute."""
        if self._seen is not None:
            return self._seen.wait_for_newer(timeout_s)
        is_lazy = self._engine.vllm_config.parallel_config.nnodes > 1
        name, source = self._options.name, self._options.source
        return attach(name, source=source, timeout_s=timeout_s, lazy=is_lazy)

    async def _update(self, weights: Weights) -> None:
        engine, self._seen = self._engine, weights
        info = {"name": weights.name, "version": weights.version, "source": self._options.source}
        try:
            await engine.init_weight_transfer_engine(WeightTransferInitRequest(info))
        except Exception as error:  # vLLM passes a worker's error on as text
            _log.error("hixl: vLLM keeps its weights, and skips %r: %s", weights, error)
            await _in_thread(partial(weights.refuse, self._options.reader, str(error)))
            return
        was_paused = await engine.is_paused()
        await self._pause()
        await engine.start_weight_update()
        await engine.update_weights(WeightTransferUpdateRequest({}))
        await engine.finish_weight_update(str(weights.version))
        if not was_paused:
            await engine.resume_generation()
        await _in_thread(partial(weights.acknowledge, self._options.reader))

    async def _pause(self) -> None:
        """This also empties vLLM's prefix cache, and resets its KV connector."""
        while True:
            try:
                await self._engine.pause_generation(mode=self._options.mode, clear_cache=True)
                return
            except Exception as error:  # a request is loading KV, and must run to free its blocks
                _log.warning("hixl: the update waits until vLLM can empty its cache: %s", error)
                await self._engine.resume_generation()
                await asyncio.sleep(_RETRY_S)


async def _in_thread(action: Callable[[], Any]) -> Any:
    """Unlike with `asyncio.to_thread`, the process can exit while `action` waits."""
    return await Promise().run_in_thread(action, "hixl-weights")
