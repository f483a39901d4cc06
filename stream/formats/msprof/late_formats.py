"""The files of a PROF folder that have no bearing on steps, and so are read once, after its live streams."""

from ..file_format import FileFormat
from . import core_counters, expanded_tasks

FILE_FORMATS: tuple[FileFormat, ...] = (
    FileFormat(
        "ai_core_counters", core_counters.NAMES, "ffts_profile.data.*", read=core_counters.read_counters, is_raw=True
    ),
    FileFormat("aicpu", expanded_tasks.NAMES, "aicpu.data.*", read=expanded_tasks.read_expanded_tasks, is_raw=True),
)
