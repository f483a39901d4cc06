"""The config's [[trigger]] sections, one for each job. docs/capture-on-demand.md describes each key."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from ..config_types import Level, Text

FILE_NAME = "profiler_config.json"
MAX_STEPS = 10_000
_Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]


class TriggerSettings(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    path: Text
    run: Text | None = None
    every_minutes: Annotated[float, Meta(gt=0, le=10**6)] | None = None
    steps: _Steps = 5
    level: Level | None = None
    after_spike: bool = False
    spike_steps: _Steps | None = None
    spike_level: Level | None = None
    budget_percent: Annotated[float, Meta(ge=0.0001, le=100)] = 1
    step_seconds: Annotated[float, Meta(ge=0.0001, le=10**5)] | None = None
    poll_seconds: Annotated[float, Meta(gt=0, le=3600)] = 2

    @property
    def file(self) -> Path:
        """`path` names the file, or its folder."""
        path = Path(os.path.abspath(self.path))
        return path if path.name == FILE_NAME else path / FILE_NAME

    @property
    def is_on(self) -> bool:
        return bool(self.every_minutes or self.after_spike)
