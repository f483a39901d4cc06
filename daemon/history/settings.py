"""The config's [history] section."""

import msgspec

from ..config_types import Text


class HistorySettings(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    path: Text | None = None
