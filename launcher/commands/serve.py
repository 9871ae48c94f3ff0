"""`hixl serve`."""

import os
from typing import Any

import click

from hixl.errors import UsageError
from hixl.transport.addresses import Address
from kvpool.serving import Cluster
from kvpool.serving.listener import Listener
from kvpool.serving.text import load_tokenizer
from launcher.commands.shared import BYTES, cache_option, exit_cleanly_on_sigterm, model_option
from launcher.output import announce

_COUNT = click.IntRange(0, 256)


@click.command(context_settings={"show_default": True})
@model_option
@click.option("--tokenizer", help="The model whose tokenizer is used.  [default: --model]")
@click.option("--prefill", type=_COUNT, default=1, help="Number of prefill workers.")
@click.option("--decode", type=_COUNT, default=1, help="Number of decode workers.")
@click.option(
    "--host", default="127.0.0.1", help="Address of the HTTP server, which has no authentication."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="Port of the HTTP server."
)
@cache_option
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
def serve(model: str, tokenizer: str | None, host: str, port: int, **options: Any) -> None:
    """Serve a model with an OpenAI-compatible API.

    Prefill and decode run in different processes.

    \b
    Example:
      hixl serve --model HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 2
    """
    try:
        import uvicorn

        from kvpool.serving.api import create_app
    except ImportError as error:
        raise UsageError(f"the server needs {error.name}: pip install 'hixl[serve]'") from None
    exit_cleanly_on_sigterm()
    address = Address.resolve(f"{host}:{port}")
    try:
        listener = Listener(address)
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise UsageError(f"cannot listen on {address}: {why}; see --host and --port") from None
    text = load_tokenizer(tokenizer or model)
    with listener, Cluster(model, **options) as cluster:
        router, url = cluster.router, f"http://{Address(*listener.getsockname()[:2])}/v1"
        joining = f"; workers can join at {router.address}" if options["listen"] else ""
        announce(f"serving {model} at {url}, up to {router.max_tokens} tokens per request{joining}")
        config = uvicorn.Config(
            create_app(router, text, model), log_level="warning", timeout_graceful_shutdown=3
        )
        uvicorn.Server(config).run([listener])
