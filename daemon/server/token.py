"""The token that guards /api/v1, and how the commands find a running daemon: both are files in its state folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .tls import Identity

TOKEN, URL, CERTIFICATE = "token", "url", "certificate.pem"
_ANY_ADDRESS = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


def own_token(state: Path) -> str:
    """It stays the same across restarts, so that links keep working. Deleting the file changes it."""
    with open(state / TOKEN, "a+", encoding="ascii", errors="ignore", opener=partial(os.open, mode=0o600)) as file:
        os.fchmod(file.fileno(), 0o600)
        file.seek(0)
        if not (token := file.read().strip()):
            file.write(token := secrets.token_urlsafe(24))
        return token


def publish(state: Path, identity: Identity) -> None:
    """The commands accept only this certificate, whatever names it has and whoever signed it."""
    scratch = state / f"{CERTIFICATE}.new"
    scratch.write_text(identity.certificate)
    scratch.replace(state / CERTIFICATE)


@contextmanager
def announced(state: Path, url: str) -> Iterator[str]:
    """Gives the URL by which this host reaches the daemon."""
    for anywhere, loopback in _ANY_ADDRESS.items():
        url = url.replace(anywhere, loopback)
    (state / URL).write_text(url + "\n")
    try:
        yield url
    finally:
        (state / URL).unlink(missing_ok=True)
