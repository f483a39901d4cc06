"""The config's [history] section."""

from typing import Literal

import msgspec

from ..config_types import Megabytes, Seconds, Text


class HistorySettings(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    path: Text | None = None
    kernels: bool = False
    flush_seconds: Seconds = 120
    queue_mb: Megabytes = 1000
    readers: Literal["owner", "group", "all"] = "owner"
