"""A gzip file, as its bytes arrive."""

import sys
import zlib
from collections.abc import Iterator

from ...store.problems import Damage
from ..file_format import Target

PIECE_BYTES = 2 << 20
# Traces shrink 10 to 100 times. Past both limits, a file is taken for a bomb.
MAX_RATIO = 300
ALWAYS_ALLOWED_BYTES = 64 << 20
_GZIP = 16 + zlib.MAX_WBITS


def is_zipped(name: str) -> bool:
    return name[-3:].lower() == ".gz"


def plain_name(name: str) -> str:
    return name[:-3] if is_zipped(name) else name


class Unzipper:
    def __init__(self, name: str, target: Target) -> None:
        self._name, self._target = name, target
        self._stream = zlib.decompressobj(_GZIP)
        self._received = self._made = 0
        self._failed = False
        self._stride = sys.maxsize  # how much zlib is given at once

    @property
    def is_whole(self) -> bool:
        return self._stream.eof or self._failed

    def pieces(self, data: bytes) -> Iterator[bytes]:
        self._received += len(data)
        self._target.skip(len(data) if self._failed else 0)
        piece = b""
        while (data or piece) and not self._failed:
            if self._stream.eof:
                if not (data := data.lstrip(b"\0")):
                    return
                self._stream = zlib.decompressobj(_GZIP)
            given, before = data[: self._stride], self._stream.copy()
            try:
                piece = self._stream.decompress(given, PIECE_BYTES - self._made % PIECE_BYTES)
            except zlib.error as error:
                if len(given) <= 1:
                    cause = f"it cannot be unzipped from here on: {error}"
                    return self._fail(self._received - len(data), Damage.BAD_MAGIC, cause)
                # zlib keeps back all that a failing call made. Halving finds the very byte, and saves the rest.
                self._stream, self._stride = before, len(given) // 2
                continue
            left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            data = left + data[len(given) :]
            self._made, offset = self._made + len(piece), self._received - len(data)
            if piece:
                yield piece
            # Only at fixed places, so that the verdict does not depend on how the bytes arrive.
            if not self._made % PIECE_BYTES and self._made > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * offset):
                cause = f"it unzips to more than {MAX_RATIO} times its size: if it is sound, unzip it first"
                return self._fail(offset, Damage.TOO_LARGE, cause)

    def finish(self) -> None:
        if not self.is_whole:
            self._fail(self._received, Damage.TORN_TAIL, "the gzip file is cut short")

    def _fail(self, offset: int, damage: Damage, cause: str) -> None:
        self._failed = True
        self._target.report(self._name, offset, cause, damage)
        self._target.skip(self._received - offset)
