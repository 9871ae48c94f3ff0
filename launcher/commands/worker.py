"""`hixl worker`."""

from typing import Any

import click

from hixl.base.settings import Settings
from hixl.transport.addresses import Address, own_ip
from kvpool.serving import Worker, load_model
from kvpool.serving.placement import ROLES
from launcher.commands.serve import worker_options


@click.command(context_settings={"show_default": True})
@click.argument("router", metavar="HOST:PORT")
@worker_options
@click.option("--role", type=click.Choice(ROLES), default="decode", help="The phase that it runs.")
@click.option("--pool", metavar="ADDRESS", help="A pool on this host, for reusing prefixes.")
def worker(router: str, model: str, **options: Any) -> None:
    """Add a worker to a running `hixl serve`, from any host.

    HOST:PORT is the address that was given to `hixl serve --listen`.

    \b
    Example:
      hixl worker host-a:7100 --model toy --role decode
    """
    own = own_ip(Address.resolve(router), Settings.from_environment())
    Worker(load_model(model), listen=f"[{own}]" if ":" in own else own, **options).run(router)
