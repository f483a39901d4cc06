"""A gzip file, as its bytes arrive."""

import zlib
from collections.abc import Iterator

from ..problems import Damage
from .form import Target

PIECE_BYTES = 2 << 20
# Traces shrink 10 to 100 times. Past both limits, a file is taken for a bomb.
MAX_RATIO = 300
ALWAYS_ALLOWED_BYTES = 64 << 20
_GZIP = 16 + zlib.MAX_WBITS


class Unzipper:
    def __init__(self, name: str, target: Target) -> None:
        self._name, self._target = name, target
        self._stream = zlib.decompressobj(_GZIP)
        self._received = self._made = 0
        self._failed = False

    @property
    def is_whole(self) -> bool:
        return self._stream.eof or self._failed

    def pieces(self, data: bytes) -> Iterator[bytes]:
        self._received += len(data)
        piece = b""
        while (data or piece) and not self._failed:
            if self._stream.eof:
                if not (data := data.lstrip(b"\0")):
                    return
                self._stream = zlib.decompressobj(_GZIP)
            offset = self._received - len(data)
            try:
                piece = self._stream.decompress(data, PIECE_BYTES)
            except zlib.error as error:
                return self._fail(offset, Damage.BAD_MAGIC, f"it cannot be unzipped from here on: {error}")
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            self._made += len(piece)
            if self._made > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * (self._received - len(data))):
                cause = f"it unzips to more than {MAX_RATIO} times its size: if it is sound, unzip it first"
                return self._fail(offset, Damage.TOO_LARGE, cause)
            if piece:
                yield piece

    def finish(self) -> None:
        if not self.is_whole:
            self._fail(self._received, Damage.TORN_TAIL, "the gzip file is cut short")

    def _fail(self, offset: int, damage: Damage, cause: str) -> None:
        self._failed = True
        self._target.report(self._name, offset, cause, damage)
