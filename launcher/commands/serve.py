"""`hixl serve` and `hixl worker`."""

import signal
import socket
import sys
from typing import Any

import click

from hixl.errors import UsageError
from hixl.network import Address, own_ip
from hixl.settings import Settings
from kvpool.serving import Cluster, Worker, load_model
from kvpool.serving.placement import ROLES
from kvpool.serving.text import load_tokenizer
from launcher.commands.shared import BYTES

_COUNT = click.IntRange(0, 256)
_model = click.option(
    "--model", required=True, help="A Hugging Face model's id or folder, toy, or module:function."
)
_cache = click.option("--cache", "cache_bytes", type=BYTES, default="256M", help="A worker's KV.")


@click.command(context_settings={"show_default": True})
@_model
@click.option("--tokenizer", help="As --model, which is the default.")
@click.option("--prefill", type=_COUNT, default=1, help="Workers that compute prompts.")
@click.option("--decode", type=_COUNT, default=1, help="Workers that generate.")
@click.option("--host", default="127.0.0.1", help="Anyone who can reach it can use it.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000)
@_cache
@click.option("--pool-size", "pool_bytes", type=BYTES, default="1G", help="0 reuses no prefix.")
@click.option("--pool", metavar="ADDRESS", help="Use this running pool instead.")
@click.option("--hand-over", type=click.Choice(["pull", "push"]), default="pull")
@click.option("--rebalance", is_flag=True, help="Move running requests to keep decoders even.")
@click.option("--max-requests", type=click.IntRange(1), default=256, help="More get a 429.")
@click.option("--listen", metavar="HOST:PORT", help="Let `hixl worker` join here.")
def serve(model: str, tokenizer: str | None, host: str, port: int, **options: Any) -> None:
    """Serve a model through OpenAI's API, with prefill and decode in different processes.

    \b
    Example:
      hixl serve --model HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 2
    """
    try:
        import uvicorn

        from kvpool.serving.api import create_app
    except ImportError as error:
        raise UsageError(f"the server needs {error.name}: pip install 'hixl[serve]'") from None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    address = Address.resolve(f"{host}:{port}")
    try:
        listener = socket.create_server(address, family=address.family)
    except OSError as error:
        raise UsageError(f"cannot listen on {address}: {error.strerror}") from None
    text = load_tokenizer(tokenizer or model)
    with listener, Cluster(model, **options) as cluster:
        router, url = cluster.router, f"http://{Address(*listener.getsockname()[:2])}/v1"
        joining = f"; workers can join at {router.address}" * bool(options["listen"])
        click.echo(f"serving {model} at {url}, up to {router.max_tokens} tokens a request{joining}")
        config = uvicorn.Config(
            create_app(router, text, model), log_level="warning", timeout_graceful_shutdown=3
        )
        uvicorn.Server(config).run([listener])


@click.command(context_settings={"show_default": True})
@click.argument("router", metavar="HOST:PORT")
@_model
@click.option("--role", type=click.Choice(ROLES), default="decode")
@_cache
@click.option("--pool", metavar="ADDRESS", help="This host's pool, for prefixes.")
def worker(router: str, model: str, **options: Any) -> None:
    """Add a worker to a `hixl serve --listen HOST:PORT`, from this or another host."""
    own = own_ip(Address.resolve(router), Settings.from_environment())
    Worker(load_model(model), listen=f"[{own}]" if ":" in own else own, **options).run(router)
