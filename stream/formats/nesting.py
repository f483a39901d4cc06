"""The limit on JSON's depth. Parsers have only the interpreter's, which depends on who calls them."""

import numpy as np

from ..columns import Array

MAX_DEPTH = 100  # real files have under 10
TOO_DEEP = f"nested too deeply: more than {MAX_DEPTH} levels"
_BLOCK_BYTES = 1 << 20
_SHORT_BYTES = 4096
_OPEN, _CLOSE, _QUOTE, _BACKSLASH = b'{}"\\'
_TO_BRACE = ord("[") ^ ord("{")


def is_too_deep(text: bytes, outer_levels: int = 0) -> bool:
    """`outer_levels` do not count, as the array around a trace's events."""
    if len(text) < _SHORT_BYTES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    whole, depth, in_string = np.frombuffer(text, np.uint8), -outer_levels, 0
    if b"\\" in text and ((whole[:-1] == _BACKSLASH) & (whole[1:] == _QUOTE)).any():
        whole = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    for first in range(0, len(whole), _BLOCK_BYTES):
        raw = whole[first : first + _BLOCK_BYTES]
        folded = raw | _TO_BRACE
        brackets = np.flatnonzero((folded == _OPEN) | (folded == _CLOSE))
        quoted = _odd_up_to(raw == _QUOTE, np.append(brackets, len(raw) - 1)) ^ in_string
        depths = np.cumsum(np.where(folded[brackets[quoted[:-1] == 0]] == _OPEN, 1, -1))
        if depth + depths.max(initial=0) > MAX_DEPTH:
            return True
        depth, in_string = depth + int(depths[-1:].sum()), int(quoted[-1])
    return False


def _odd_up_to(flags: Array, places: Array) -> Array:
    """1 where an odd number of the flags up to that place are set. Taking 64 at once is several times as fast."""
    packed = np.packbits(flags, bitorder="little")
    words = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << np.uint64(shift)
    before = np.append(np.uint64(0), np.bitwise_xor.accumulate(words >> np.uint64(63)))
    word = places >> 6
    odd: Array = (words[word] >> (places & 63).astype(np.uint64) ^ before[word]) & np.uint64(1)
    return odd
