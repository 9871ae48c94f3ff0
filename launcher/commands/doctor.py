"""`hixl doctor`."""

import json
import sys

import click

from launcher.commands.shared import json_option
from launcher.host_checks import check_host


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check whether hixl works on this host.

    Shows versions, limits and settings, and runs a small job to test each data path. Also looks
    for Huawei's Python package, which has the same name, hixl. Each failed check comes with a fix.
    Exits with status 1 if no job can run.

    \b
    Example:
      hixl doctor
    """
    found = check_host()
    if as_json:
        click.echo(json.dumps(found))
    else:
        versions = ", ".join(f"{name} {v}" for name, v in found["versions"].items() if v)
        click.echo(f"Versions: {versions}")
        click.echo(f"Vector instructions (the first is used): {', '.join(found['instructions'])}")
        click.echo(f"Limits: {'; '.join(f'{k} {v}' for k, v in found['limits'].items())}")
        click.echo("\nSettings")
        for name, setting in found["settings"].items():
            value, source = setting["value"], setting["from"]
            origin = f"(from {source})" if source else "(default)"
            click.echo(f"  {name:24}{'-' if value in (None, '') else value!s:12} {origin}")
        click.echo("\nChecks")
        for check in found["checks"]:
            mark = click.style("ok", "green") if check["works"] else click.style("no", "red")
            click.echo(f"  {mark}  {check['name']}: {check['detail']}")
            if not check["works"]:
                click.echo(f"      fix: {check['fix']}")
    sys.exit(any(check["is_needed"] and not check["works"] for check in found["checks"]))
