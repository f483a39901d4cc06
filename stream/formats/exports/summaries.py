"""The vendor's finished tables. Those that the rest of a capture cannot give again are passed on to the final files."""

import codecs
import re
from collections.abc import Generator, Iterator

from ..common.csv_text import NOT_UTF8
from ..common.unzip import plain_name
from ..file_format import File, Target
from .rows import GROUPS

SUMMARIES = "summaries"  # in `store.extras`: the files
_BLOCK_BYTES, _OVERLAP_BYTES = 1 << 20, 64
_GROUP = re.compile(rb'_[0-9]+@([0-9]{4,20})"')
MAX_GROUPS = 100_000


def read_summaries(target: Target, files: list[File]) -> Iterator[None]:
    sound: list[File] = []
    target.store.extras[SUMMARIES] = sound
    for file in files:
        if not plain_name(file.name).lower().endswith(".csv") or (yield from _is_utf8(target, file)):
            sound.append(file)
    groups: set[bytes] = set()
    # A trace has only the last three digits of each group's id.
    for file in filter(lambda file: "communication.json" in file.name.lower(), files):
        with file.open() as content:
            data = b""
            while (block := content.read(_BLOCK_BYTES)) and len(groups) < MAX_GROUPS:
                data = data[-_OVERLAP_BYTES:] + block
                groups.update(_GROUP.findall(data))
                yield
    by_end: dict[str, str | None] = {}
    for group in map(bytes.decode, groups):
        by_end[group[-3:]] = None if group[-3:] in by_end else group
    target.store.extras[GROUPS] = by_end


def _is_utf8(target: Target, file: File) -> Generator[None, None, bool]:
    """Reports a table that is not, since its copy would be garbled."""
    decoder, line, offset = codecs.getincrementaldecoder("utf-8")(), 1, 0
    with file.open() as content:
        while block := content.read(_BLOCK_BYTES):
            try:
                decoder.decode(block)
            except UnicodeDecodeError as error:
                line += block.count(b"\n", 0, error.start)
                target.report(file.name, offset + error.start, f"line {line}: {NOT_UTF8}")
                return False
            line, offset = line + block.count(b"\n"), offset + len(block)
            yield
    return True
