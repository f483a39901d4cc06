"""Opens the files that their readers take whole."""

import os
import sqlite3
from pathlib import Path

from ..stream.imports import Access
from .discovery import Source
from .layout import open_plain


def access(source: Source) -> Access:
    return Access(
        open=lambda name: open(open_plain(source.folder / name), "rb"),
        connect=lambda name: _connect(source.folder / name),
        exists=lambda name: os.path.lexists(source.folder / name),
        alone=bool(source.file),
    )


def _connect(path: Path) -> sqlite3.Connection:
    os.close(open_plain(path))
    # `immutable` takes no lock and makes no file beside it, so the writer never waits for us.
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)
    connection.text_factory = lambda text: text.decode(errors="replace")
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection
