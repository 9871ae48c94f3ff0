"""`hixl doctor`."""

import json
import sys

import click

from launcher.checkup import examine
from launcher.commands.shared import json_option


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show versions, limits and settings, and try which paths work here.

    Exits with 1 if no job can run.

    \b
    Example:
      hixl doctor
    """
    found = examine()
    if as_json:
        click.echo(json.dumps(found))
    else:
        versions = ", ".join(f"{name} {its}" for name, its in found["versions"].items() if its)
        click.echo(f"Versions: {versions}")
        click.echo(f"Vector instructions, the first in use: {', '.join(found['instructions'])}")
        click.echo(f"Limits: {'; '.join(f'{k} {v}' for k, v in found['limits'].items())}")
        click.echo("\nSettings")
        for name, setting in found["settings"].items():
            value, source = setting["value"], setting["from"]
            origin = f"(from {source})" if source else "(default)"
            click.echo(f"  {name:24}{'-' if value in (None, '') else value!s:12} {origin}")
        click.echo("\nPaths")
        for check in found["checks"]:
            mark = click.style("ok", "green") if check["works"] else click.style("no", "red")
            click.echo(f"  {mark}  {check['name']}: {check['detail']}")
            if not check["works"]:
                click.echo(f"      fix: {check['fix']}")
    sys.exit(any(check["is_needed"] and not check["works"] for check in found["checks"]))
