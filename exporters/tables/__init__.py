"""The tables of the vendor's analysis, under its names."""

from ..output import Writer
from . import communication, legacy, memory
from .kernel_details import write_kernel_details
from .step_trace_time import write_step_trace_time

WRITERS = (
    Writer("step_trace_time", write_step_trace_time),
    Writer("kernel_details", write_kernel_details),
    *communication.WRITERS,
    *memory.WRITERS,
    *legacy.WRITERS,
)
