"""profiler_info and profiler_metadata: what the framework says about a window once it has ended."""

from typing import Annotated

import msgspec

from ..clock import Clock

Time = Annotated[int, msgspec.Meta(ge=0, lt=2**61)]


class _MindSporeIds(msgspec.Struct):
    rank_id: int | None = None


class _TorchStart(msgspec.Struct):
    syscnt_enable: bool = False
    freq: float = 0
    start_cnt: Time = 0
    start_monotonic: Time = 0


class _TorchEnd(msgspec.Struct):
    unix_ns: Time = msgspec.field(default=0, name="collectionTimeEnd")
    monotonic_ns: Time = msgspec.field(default=0, name="MonotonicTimeEnd")


class ProfilerInfo(msgspec.Struct):
    rank_id: int | str | None = None
    ms_version: str | None = None
    torch_npu_version: str | None = None
    ms_profiler_info: _MindSporeIds = msgspec.field(default_factory=_MindSporeIds)
    start_info: _TorchStart | None = None
    end_info: _TorchEnd | None = None

    @property
    def rank(self) -> int | None:
        stated = str(self.rank_id)
        return int(stated) if stated.isdecimal() and len(stated) < 10 else self.ms_profiler_info.rank_id

    def clock(self) -> Clock | None:
        """torch_npu's own anchor, for a capture without CANN's."""
        start, end = self.start_info, self.end_info
        if not (start and end and end.unix_ns):
            return None
        offset = end.unix_ns - end.monotonic_ns
        if start.syscnt_enable:
            return Clock(start.freq, start.start_cnt, start.start_monotonic + offset) if start.freq >= 1 else None
        return Clock(1000, end.monotonic_ns, end.unix_ns)


class _Group(msgspec.Struct):
    group_name: str = ""
    group_rank: int | None = None


class Metadata(msgspec.Struct):
    parallel_group_info: dict[str, _Group] = {}

    @property
    def stage(self) -> int | None:
        return next((group.group_rank for group in self.parallel_group_info.values() if group.group_name == "pp"), None)
