"""Text interned to integers. It lives in the spool, because names with addresses or step numbers never stop coming."""

from collections.abc import Mapping

import msgspec
import numpy as np

from .columns import Array
from .joins import distinct_values
from .spool import Spool

ALIGNMENT = 8  # ids count in these units, so 32 bits reach 32 GB
CACHE_BYTES = 8 << 20
ENTRY_BYTES = 150  # what Python spends on a cached entry besides its text


class Strings:
    """Id 0 is the empty text. Equal texts usually share an id but need not, so compare texts and never ids."""

    def __init__(self, spool: Spool) -> None:
        self._file = spool()
        self._size = 0
        self._ids: dict[str, int] = {}
        self._texts: dict[int, str] = {}
        self._cached = 0
        # Characters that stand for words which are learnt after the texts that hold them.
        self.placeholders: dict[int, str] = {}
        self.intern("")

    def intern(self, text: str) -> int:
        if not text and self._size:
            return 0
        if (known := self._ids.get(text)) is not None:
            return known
        encoded = text.encode()
        record = len(encoded).to_bytes(4, "little") + encoded
        identity = self._size // ALIGNMENT
        self._file.seek(self._size)
        self._size += self._file.write(record + bytes(-len(record) % ALIGNMENT))
        self._remember(identity, text)
        return identity

    def intern_object(self, fields: Mapping[str, object]) -> int:
        return self.intern(msgspec.json.encode(fields).decode()) if fields else 0

    def __getitem__(self, identity: int) -> str:
        text = self._texts.get(identity)
        if text is None:
            self._file.seek(identity * ALIGNMENT)
            text = self._file.read(int.from_bytes(self._file.read(4), "little")).decode()
            self._remember(identity, text)
        return text if text.isascii() else text.translate(self.placeholders)

    def fields(self, identity: int) -> dict[str, object]:
        return msgspec.json.decode(self[identity], type=dict[str, object]) if identity else {}

    def texts(self, identities: Array) -> Array:
        """An object array with the text of each id."""
        distinct, inverse = distinct_values(identities)
        return np.array([self[identity] for identity in distinct.tolist()], object)[inverse]

    def _remember(self, identity: int, text: str) -> None:
        if self._cached > CACHE_BYTES:
            self._ids, self._texts, self._cached = {}, {}, 0
        self._ids[text] = identity
        self._texts[identity] = text
        self._cached += len(text) + ENTRY_BYTES
