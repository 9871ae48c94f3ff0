"""`hixl serve`."""

import os
import re
from collections.abc import Callable
from typing import Any

import click

from hixl.errors import UsageError
from hixl.transport.addresses import Address
from kvpool.serving import Cluster
from kvpool.serving.cluster import processes_of
from kvpool.serving.listener import Listener
from kvpool.serving.router import DEFAULT_STEP_TIMEOUT_S
from kvpool.serving.text import load_tokenizer
from kvpool.serving.worker import DEFAULT_CHUNK_TOKENS
from launcher.commands.shared import BYTES, SECONDS, exit_cleanly_on_sigterm
from launcher.events import pausing_on_ctrl_z
from launcher.output import announce

_COUNT = click.IntRange(0, 256)


def worker_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--model",
            required=True,
            help="A Hugging Face model id or folder, `toy` for a small built-in model, or "
            "MODULE:FUNCTION.",
        ),
        click.option(
            "--cache",
            "cache_bytes",
            type=BYTES,
            default="256M",
            help="Size of each worker's KV cache.",
        ),
        click.option(
            "--chunk-tokens",
            type=click.IntRange(1),
            default=DEFAULT_CHUNK_TOKENS,
            help="Most prompt tokens that a worker computes in one step.",
        ),
        click.option(
            "--weights",
            metavar="NAME",
            help="Load each version of the weights that are published under this name.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command(context_settings={"show_default": True})
@worker_options
@click.option("--tokenizer", help="The model whose tokenizer is used.  [default: --model]")
@click.option("--prefill", type=_COUNT, default=1, help="Number of prefill workers.")
@click.option("--decode", type=_COUNT, default=1, help="Number of decode workers.")
@click.option("--host", default="127.0.0.1", help="Address of the HTTP server.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="Port of the HTTP server."
)
@click.option(
    "--api-key",
    envvar="HIXL_API_KEY",
    metavar="KEY",
    help="Clients must send this key. Other users of the host can see it, unless it is given as "
    "HIXL_API_KEY.",
)
@click.option(
    "--pool-size",
    "pool_bytes",
    type=BYTES,
    default="1G",
    help="Size of the prefix pool. 0 turns prefix reuse off.",
)
@click.option("--pool", metavar="ADDRESS", help="Use this running pool, and do not start one.")
@click.option(
    "--hand-over",
    type=click.Choice(["pull", "push"]),
    default="pull",
    help="pull: the decode worker reads the KV after prefill. push: the prefill worker writes each "
    "layer while it computes the next.",
)
@click.option(
    "--rebalance", is_flag=True, help="Move running requests to balance the decode workers."
)
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=256,
    help="Most requests at one time. Further requests get HTTP 429.",
)
@click.option(
    "--listen", metavar="HOST:PORT", help="Accept workers from `hixl worker` at this address."
)
@click.option(
    "--step-timeout",
    "step_timeout_s",
    type=SECONDS,
    default=f"{DEFAULT_STEP_TIMEOUT_S:g}",
    help="Replace a worker whose step takes longer than this.",
)
@click.option(
    "--drain-timeout",
    "drain_s",
    type=SECONDS,
    default="20",
    help="After SIGTERM or Ctrl-C, how long running requests may take to finish.",
)
def serve(
    model: str,
    tokenizer: str | None,
    host: str,
    port: int,
    api_key: str | None,
    drain_s: float,
    **options: Any,
) -> None:
    """Serve a model with an OpenAI-compatible API.

    Prefill and decode run in different processes. With --prefill 0, each worker does both.
    Lost workers are restarted. If none is left and none can be started, it exits with status 1.

    \b
    Example:
      hixl serve --model HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 2
    """
    try:
        from kvpool.serving.api import create_app
        from kvpool.serving.server import Server
    except ImportError as error:
        raise UsageError(f"the server needs {error.name}: pip install 'hixl[serve]'") from None
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise UsageError("--api-key must be printable ASCII, with no spaces, and not empty")
    exit_cleanly_on_sigterm()
    address = Address.resolve(f"{host}:{port}")
    try:
        listener = Listener(address)
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise UsageError(f"cannot listen on {address}: {why}; see --host and --port") from None
    text = load_tokenizer(tokenizer or model)
    with (
        listener,
        Cluster(model, restart=True, **options) as cluster,
        pausing_on_ctrl_z(processes_of(cluster).set_paused),
    ):
        router, url = cluster.router, f"http://{Address(*listener.getsockname()[:2])}/v1"
        server = Server(create_app(router, text, model, api_key), cluster, drain_s)
        joining = f"; workers can join at {router.address}" if options["listen"] else ""
        announce(f"serving {model} at {url}, up to {router.max_tokens} tokens per request{joining}")
        server.run([listener])
        if server.failure is not None:
            raise server.failure
