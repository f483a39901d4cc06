"""Memory records. The frameworks' own raw files are live streams, which `framework.py` routes."""

from ..file_format import Content, FileFormat, ReadFiles
from . import cann, tables

_SLICE = r"\.slice_[0-9]{1,9}"
_STAMPED = r"(?:_slice)?(?:_[0-9]+){1,4}\.csv"


def _framework_table(name: str, gives: Content, read: ReadFiles) -> FileFormat:
    """MindSpore 2.3 and 2.4 leave two copies, one of them named after the rank."""
    files = rf"{name}(?:_(?P<rank>[0-9]{{1,9}}))?\.csv"
    return FileFormat(name, files, f"{name}.csv", gives, lambda target, copies: read(target, copies[:1]))


def _slices(name: str, stream: str, example: str, read: ReadFiles) -> FileFormat:
    return FileFormat(name, stream + _SLICE, f"{example}.slice_*", read=read, is_raw=True)


RAW_FORMATS: tuple[FileFormat, ...] = (
    _slices("npu_mem", r"npu_mem\.(?:data|app)\.[0-9]+", "npu_mem.*", cann.read_samples),
    _slices("npu_module_mem_data", r"npu_module_mem\.data\.[0-9]+", "npu_module_mem.*", cann.read_modules),
    _slices(
        "task_memory_info", r"(?:un)?aging\.additional\.task_memory_info", "*.task_memory_info", cann.read_ge_events
    ),
)
FRAMEWORK_FORMATS: tuple[FileFormat, ...] = (
    _framework_table("operator_memory", Content.OP_MEMORY, tables.read_allocations),
    _framework_table("memory_record", Content.MEMORY_RECORDS, tables.read_records),
    _framework_table("npu_module_mem", Content.MODULE_MEMORY, tables.read_modules),
)
MSPROF_FORMATS: tuple[FileFormat, ...] = (
    FileFormat(
        "msprof_operator_memory",
        rf"(?:ge_)?operator_memory{_STAMPED}",
        "operator_memory_*.csv",
        Content.OP_MEMORY,
        tables.read_allocations,
    ),
    FileFormat(
        "msprof_memory_record",
        rf"(?:(?:ge_)?memory_record|npu_mem){_STAMPED}",
        "memory_record_*.csv",
        Content.MEMORY_RECORDS,
        tables.read_records,
    ),
    FileFormat(
        "msprof_npu_module_mem",
        rf"npu_module_mem{_STAMPED}",
        "npu_module_mem_*.csv",
        Content.MODULE_MEMORY,
        tables.read_modules,
    ),
)
