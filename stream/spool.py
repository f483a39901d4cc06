"""The scratch files that the engine is handed, so that it opens none itself."""

from collections.abc import Callable
from typing import IO, TypeAlias

# Each call gives a new, empty, seekable file. Whoever made it closes it.
Spool: TypeAlias = Callable[[], IO[bytes]]
