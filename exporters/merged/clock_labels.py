"""What a merged trace says of each rank's clock. These labels also tell such a trace from a profiler's."""

import re

_REFERENCE, _UNALIGNED, _WITHIN = "reference clock", "clock not aligned", "clock within {} us"
CLOCK_LABEL = re.compile(f'"labels":"[^"]*({_REFERENCE}|{_UNALIGNED}|{_WITHIN.format("[0-9]+")})"'.encode())


def clock_label(error_ns: int | None) -> str:
    if error_ns is None:
        return _UNALIGNED
    return _WITHIN.format((error_ns + 999) // 1000) if error_ns else _REFERENCE
