"""The message from a capture's reader to whatever counts its steps. It is plain data, and can be pickled."""

import msgspec

from ...exporters.series.labels import Labels, RankInfo
from ...stream.results import Finished, Tally
from ...stream.store.problems import Problem
from ..discovery.names import CaptureName
from ..discovery.sources import Source
from .identity import Identity


class CaptureUpdate(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of a capture after a batch of reading.

    Only `results` is new in each message. All else covers the whole reading so far. Times are Unix seconds, unless
    their names end in `_ns`. The device None stands for the host alone.
    """

    results: list[Finished | Tally]
    is_caught_up: bool  # It is the last message of a pass: every file has been read to its present end.
    is_final: bool  # It is the last message of a reading that waits for no more files, and will not be repeated.
    is_stale: bool  # A file came too late for this reading, so the capture will be read again.

    identity: Identity
    source: Source
    named: CaptureName
    worker: str | None
    series_worker: str  # The `worker` label. An export that names no host has its rank here.
    pid: int | None  # As the job saw it, which may be in a container or on another host.
    hostname: str | None  # As the profiler recorded it.
    rank_info: RankInfo
    devices: list[int | None]  # Steps will come for these. The list is empty until the labels are known.
    levels: dict[int | None, int]  # The profiler's level, by device.
    memory: dict[int | None, dict[str, int]]  # The latest bytes of each kind, by device.

    has_ended: bool  # The profiler closed the window. Silence alone never sets this.
    planned_windows: int  # How many windows the profiler's schedule has. It is 0 if that is unknown or endless.
    started_at: float | None  # When the window began, by the capture's own clock.
    recorded_at: float | None  # When its latest record or its end marker was made, by the capture's own clock.
    changed_at: float  # When its files last changed on this file system. A copy resets this.
    modified_at: float  # The latest modification time of its files, which tar and rsync keep.
    host_end_ns: int  # The end of the last op or CANN call, on the clock of `Links.start`.
    had_op_range_at_first: bool  # The framework's ops were already there in the first pass.

    bytes_read: int
    step_count: int
    records: dict[str, int]  # These three are by format.
    decode_errors: dict[str, int]
    skipped_bytes: dict[str, int]
    problems: list[Problem]  # Listed when it is caught up. Those that `finish` found wait for the final message.
    is_unreadable: bool  # Some file or folder cannot be read now, so silence says nothing about the job.

    def labels(self, device: int | None) -> Labels:
        return Labels(self.named.run, self.series_worker, "" if device is None else str(device))

    def level(self, device: int | None) -> int:
        return self.levels.get(device, 0)
