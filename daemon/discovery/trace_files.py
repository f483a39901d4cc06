"""Detects a profiler's trace among other JSON files by its first bytes, since Kineto's files may have any name."""

import os
import re
import zlib
from functools import lru_cache
from pathlib import Path

from ...stream.formats.common.unzip import is_zipped, plain_name
from ..system.safe_open import head_of

HEAD_BYTES = 32 << 10
MAX_OPENED = 4096  # a folder with more JSON files is a dataset
_NAME = re.compile(r".*\.json(\.gz)?", re.IGNORECASE | re.DOTALL)
_OURS = b'{"displayTimeUnit":"ns",'
_KINETO = re.compile(rb'"schemaVersion"\s*:.*"(traceEvents|deviceProperties)"\s*:', re.DOTALL)
_EVENT = re.compile(rb'"ph"\s*:\s*"[XM]"')
_PROFILER = re.compile(rb'"(cpu_op|cuda_runtime|Ascend Hardware|Physic Stream Id|MindSpore|CPU OP|python_function)"')


def traces_among(folder: Path, files: list[str]) -> list[str]:
    """The names of the traces. If a trace has a gzipped copy, only the plain one counts."""
    named = set(filter(_NAME.fullmatch, files))
    candidates = sorted(name for name in named if not (is_zipped(name) and plain_name(name) in named))
    may_open = len(candidates) <= MAX_OPENED
    return [name for name in candidates if ".pt.trace.json" in name or (may_open and _is_trace(folder / name))]


def _is_trace(path: Path) -> bool:
    try:
        return _looks_like_one(path, os.lstat(path).st_ctime_ns)
    except (OSError, zlib.error):
        return False


@lru_cache(16_384)
def _looks_like_one(path: Path, changed_ns: int) -> bool:
    head = head_of(path, HEAD_BYTES)
    if is_zipped(path.name):
        head = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, HEAD_BYTES)
    return not head.startswith(_OURS) and bool(_KINETO.search(head) or (_EVENT.search(head) and _PROFILER.search(head)))
