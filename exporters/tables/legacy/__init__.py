"""MindSpore's own tables."""

from ...writing.output import Writer
from .ascend_ops import write_ai_core, write_ai_cpu
from .cluster import write_cluster
from .cpu_gpu_ops import write_cpu_ops, write_gpu_kernels, write_gpu_ops
from .dataset import write_dataset
from .dynamic_shapes import write_dynamic_shapes
from .minddata import write_pipeline
from .step_trace_raw import write_step_trace_raw
from .timeline_summary import write_timeline_summary

WRITERS: tuple[Writer, ...] = (
    Writer("dataset", write_dataset),
    Writer("minddata", write_pipeline),
    Writer("aicore_intermediate", write_ai_core),
    Writer("aicpu_intermediate", write_ai_cpu),
    Writer("cpu_op_info", write_cpu_ops),
    Writer("gpu_op_info", write_gpu_ops),
    Writer("gpu_activity_data", write_gpu_kernels),
    Writer("step_trace_raw", write_step_trace_raw),
    Writer("cluster_analyse", write_cluster),
    Writer("timeline_summary", write_timeline_summary),
    Writer("dynamic_shape_info", write_dynamic_shapes),
)
