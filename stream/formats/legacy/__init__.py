"""MindSpore on GPUs and CPUs, old Ascend jobs, and the dataset pipeline. A reader may use what earlier ones found."""

from functools import partial

from ..file_format import Content, FileFormat
from . import (
    ai_cpu,
    analysed,
    descriptions,
    device_queue,
    gpu,
    gpu_clock,
    host_info,
    hwts,
    pipeline,
    step_ops,
    training_trace,
)

_TASKS = Content.DEVICE | Content.KERNELS
_side = partial(FileFormat, is_raw=True)
_main = partial(FileFormat, is_raw=True, makes_capture=True)

RAW_FORMATS: tuple[FileFormat, ...] = (
    _main("gpu", gpu.FILES, "gpu_op_execute_timestamp_0.txt", _TASKS | Content.HOST, gpu.read_gpu),
    _side("start_time", gpu_clock.FILES, "start_time_0.txt", Content.NONE, gpu_clock.read_gpu_clock),
    _main("step_ops", step_ops.FILES, "step_trace_profiling_0.txt", Content.ITERATIONS, step_ops.read_step_ops),
    _side("host_info", host_info.FILES, "host_info/host_info_0.csv", Content.NONE, host_info.read_host_info),
    # The descriptions claim the tasks, since a live PROF folder can have an hwts log of the same name.
    _main(
        "task_desc", descriptions.FILES, "Framework.task_desc_info.0.slice_0", _TASKS, descriptions.read_descriptions
    ),
    _main(
        "training_trace",
        training_trace.FILES,
        "training_trace.46.dev.profiler_default_tag.0.slice_0",
        Content.ITERATIONS,
        training_trace.read_training_trace,
    ),
    _main("hwts_log", hwts.FILES, "hwts.data.0.slice_0", Content.NONE, hwts.read_hwts),
    _main("ai_cpu", ai_cpu.FILES, "DATA_PREPROCESS.AICPU.0.slice_0", Content.NONE, ai_cpu.read_ai_cpu),
    _main("minddata", pipeline.FILES, "pipeline_profiling_0.json", Content.DATASET, pipeline.read_pipeline),
    _side("device_queue", device_queue.FILES, "minddata_aicpu_0.txt", Content.NONE, device_queue.read_device_queue),
)
EXPORTED_FORMATS: tuple[FileFormat, ...] = (
    FileFormat(
        "mindspore_tables",
        analysed.FILES,
        "output_timeline_data_0.txt",
        Content.DEVICE | Content.ITERATIONS,
        analysed.read_analysed,
        makes_capture=True,
    ),
)
