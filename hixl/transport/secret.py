"""The secret with which launchers, ranks, engines and services authenticate each other."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from hixl.base.settings import Settings
from hixl.errors import UsageError

MIN_LENGTH = 16


def secret_file() -> Path:
    """Return the file's path. It begins with `~` if the user has no home, as in many containers."""
    folder = Settings.from_environment().config_home or os.path.expanduser("~/.config")
    return Path(folder, "hixl", "secret")


def has_shared_secret(given: str) -> bool:
    return bool(given) or os.path.exists(secret_file())


def shared_secret(given: str) -> str:
    """Return `given` (HIXL_SECRET), or else the user's secret file, which is created if missing."""
    secret, source = given, "HIXL_SECRET"
    if not secret:
        path = secret_file()
        if path.parts[0] == "~":
            raise UsageError("this user has no home to keep a secret in; set HIXL_SECRET instead")
        try:
            if not path.exists():
                _create(path)
            secret, source = path.read_text().strip(), str(path)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot use {path} ({error}); set HIXL_SECRET instead") from None
    if len(secret) < MIN_LENGTH:
        raise UsageError(f"the secret in {source} must have at least {MIN_LENGTH} characters")
    return secret


def _create(path: Path) -> None:
    """Several launchers may do this at once. The first link wins, and its file is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        print(secrets.token_hex(32), file=draft, flush=True)
        os.link(draft.name, path)
