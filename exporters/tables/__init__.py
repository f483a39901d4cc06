"""The tables of the vendor's analysis, under its names."""

from ..writing.output import Writer
from . import communication, legacy, memory
from .api_statistic import write_api_statistic
from .kernel_details import write_kernel_details
from .op_statistic import write_op_statistic
from .operator_details import write_operator_details
from .step_trace_time import write_step_trace_time

WRITERS = (
    Writer("step_trace_time", write_step_trace_time),
    Writer("kernel_details", write_kernel_details),
    Writer("op_statistic", write_op_statistic),
    Writer("api_statistic", write_api_statistic),
    Writer("operator_details", write_operator_details),
    *communication.WRITERS,
    *memory.WRITERS,
    *legacy.WRITERS,
)
