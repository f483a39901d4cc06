"""What was wrong with a capture's files."""

from collections import Counter
from enum import StrEnum

import msgspec

# The JSON parsers stop at the interpreter's limit. A check of our own would cost a fifth of a trace's time.
TOO_DEEP = "nested too deeply: more than 900 levels"
MAX_LISTED = 1000  # a capture with more damaged files is still counted in full


class Damage(StrEnum):
    BAD_LENGTH = "bad_length"
    BAD_MAGIC = "bad_magic"
    BAD_TIME = "bad_time"
    BAD_TEXT = "bad_text"
    UNKNOWN_LAYOUT = "unknown_layout"
    MISSING_SLICE = "missing_slice"
    MISSING_RECORDS = "missing_records"
    MISSING_FILE = "missing_file"
    TORN_TAIL = "torn_tail"
    TOO_LARGE = "too_large"
    UNREADABLE = "unreadable"


class TooLarge(Exception):
    """A file is past a limit, and the rest of it is not to be read."""


class Problem(msgspec.Struct):
    file: str
    offset: int
    format: str
    damage: Damage
    cause: str
    count: int = 1

    def __str__(self) -> str:
        return f"{self.file}, offset {self.offset}: {self.cause}"


class Problems:
    """Lists each kind of damage once a file, at its first place, and counts the rest."""

    def __init__(self) -> None:
        self._listed: dict[tuple[str, Damage], Problem] = {}
        self.by_format: Counter[str] = Counter()
        self.skipped_bytes: Counter[str] = Counter()  # by format

    def report(self, file: str, offset: int, format: str, damage: Damage, cause: str, count: int = 1) -> None:
        self.by_format[format] += count
        if known := self._listed.get((file, damage)):
            known.count += count
        elif len(self._listed) < MAX_LISTED:
            self._listed[file, damage] = Problem(file, offset, format, damage, cause, count)

    def skip(self, format: str, count: int) -> None:
        """Counts bytes that were skipped because of damage."""
        if count:
            self.skipped_bytes[format] += count

    def listed(self) -> list[Problem]:
        return sorted(self._listed.values(), key=lambda problem: (problem.file, problem.offset, problem.damage))
