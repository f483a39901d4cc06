"""The memory tables."""

from ...writing.output import Writer
from .memory_record import write_memory_record
from .npu_module_mem import write_npu_module_mem
from .operator_memory import write_operator_memory

WRITERS: tuple[Writer, ...] = (
    Writer("operator_memory", write_operator_memory),
    Writer("memory_record", write_memory_record),
    Writer("npu_module_mem", write_npu_module_mem),
)
