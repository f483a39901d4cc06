"""Times, counts and lists, as the messages for users spell them."""

from collections.abc import Sequence

from .columns.rows import MILLISECOND, SECOND


def spell(ns: float) -> str:
    if abs(ns) >= SECOND:
        return f"{ns / SECOND:.2f} s"
    digits = 1 if abs(ns) >= MILLISECOND else 3
    return f"{ns / MILLISECOND:.{digits}f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 8) -> str:
    text = ", ".join(names[:most])
    return f"{text} and {len(names) - most:,} more" if len(names) > most else text
