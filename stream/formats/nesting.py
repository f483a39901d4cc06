"""The limit on JSON's depth. Parsers have only the interpreter's, which depends on who calls them."""

import numpy as np

MAX_DEPTH = 100  # real files have under 10
TOO_DEEP = f"nested too deeply: more than {MAX_DEPTH} levels"
_BLOCK_BYTES = 1 << 20
_SHORT_BYTES = 4096
_OPEN, _CLOSE, _QUOTE = b'{}"'
_TO_BRACE = ord("[") ^ ord("{")


def is_too_deep(text: bytes, outer_levels: int = 0) -> bool:
    """`outer_levels` do not count, as the array around a trace's events."""
    if len(text) < _SHORT_BYTES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    if b"\\" in text:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    whole, depth, in_string = np.frombuffer(text, np.uint8), -outer_levels, False
    for first in range(0, len(whole), _BLOCK_BYTES):
        raw = whole[first : first + _BLOCK_BYTES]
        folded = raw | _TO_BRACE
        opens, closes = folded == _OPEN, folded == _CLOSE
        is_edge = opens | closes
        is_edge[0] = True
        edges = np.flatnonzero(is_edge)
        quoted = np.logical_xor.accumulate(np.append(in_string, np.logical_xor.reduceat(raw == _QUOTE, edges)))
        depths = depth + np.cumsum((opens[edges].astype(np.int8) - closes[edges]) * ~quoted[:-1])
        if depths.max() > MAX_DEPTH:
            return True
        depth, in_string = int(depths[-1]), bool(quoted[-1])
    return False
