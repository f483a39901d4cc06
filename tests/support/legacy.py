"""Writes the files of MindSpore's older profilers, and reads what stepwatch makes of them."""

import json
import struct

from stepwatch.daemon.analysis import Analysis, find_captures
from support.commands import read_csv
from support.files import write_files

UNIX_NS = 1_700_000_000 * 10**9
US = 1000


class Analysed:
    """One capture's steps and final files."""

    def __init__(self, source, output):
        analysis = Analysis(source, output=output)
        self.steps = list(analysis)
        self.manifest, self.problems = analysis.manifest, list(map(str, analysis.manifest.problems))
        self.folder = analysis.folder and analysis.folder / "ASCEND_PROFILER_OUTPUT"

    @classmethod
    def all(cls, folder, output):
        return [cls(source, output) for source in find_captures(folder)]

    @classmethod
    def of(cls, folder, output):
        return cls(find_captures(folder)[0], output)

    @classmethod
    def of_files(cls, files, tmp_path):
        encoded = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        return cls.of(write_files(tmp_path / "run/profiler", encoded), tmp_path / "out")

    def path(self, pattern):
        (path,) = self.folder.glob(pattern)
        return path

    def table(self, pattern):
        return read_csv(self.path(pattern))

    def json(self, pattern):
        return json.loads(self.path(pattern).read_text())

    def phases_us(self):
        return [{phase: ns / US for phase, ns in step.phases().items()} for step in self.steps]

    def slices(self):
        return [event for event in self.json("trace_view.json")["traceEvents"] if event["ph"] in "Xi"]


def keyed(rows, column):
    by_key = {row[column]: row for row in rows}
    assert len(by_key) == len(rows)
    return by_key


def hwts(*runs):
    """From (stream, task, start, end), in ticks."""
    edges = sorted((time, is_end, stream, task) for stream, task, *times in runs for is_end, time in enumerate(times))
    return b"".join(
        struct.pack("<HHHHQI44x", is_end, 0x6BD3, 0, task & 0xFFFF, time, stream)
        for time, is_end, stream, task in edges
    )


def training_trace(*tags):
    """From (tag, stream, ticks)."""
    return b"".join(struct.pack("<QHHQ", tag, 0, stream, time) for tag, stream, time in tags)


def task_descriptions(*tasks):
    """From (stream, task, full name), as MindSpore 1.6 to 2.0 writes them."""

    def record(stream, task, name):
        op_type = name.rpartition("/")[2].partition("-")[0]
        return struct.pack(
            "<HHIB7x120sB7x56s16x6I16x", 0x5A5A, 23, 0, 1, name.encode(), 1, op_type.encode(), *ids(stream, task)
        )

    def ids(stream, task):
        return 0, 1, 0, stream, task, 0

    return b"".join(record(*task) for task in tasks)


def tensor_data(stream, task, *shape):
    """One float32 input."""
    dimensions = *shape, *[0] * (8 - len(shape))
    return struct.pack("<HHIQIII11I184x", 0x5A5A, 24, 0, 0, stream, task, 1, 0, 201, 243, *dimensions)


def gpu_job(number=0, steps=3, rows=lambda step: 32):
    """Steps of 1000 us, of which the kernels take: receive 100..300, MatMul 250..550, all-reduce 500..700, send
    750..800, Adam 850..950. Each op begins 10 us before its kernel."""
    send_receive = "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclWorkElem)"
    program = (
        ("Default/Receive-op1", send_receive, 100, 200),
        ("Default/net/MatMul-op2", "gemm<float, 4>(float*; int)", 250, 300),
        ("Gradients/Default/AllReduce-op3", "ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)", 500, 200),
        ("Default/Send-op4", send_receive, 750, 50),
        ("Default/Adam-op5", "adam_kernel", 850, 100),
    )
    starts = [UNIX_NS + step * 1000 * US for step in range(steps)]
    first_ops = {kernel: op for op, kernel, _, _ in reversed(program)}
    points = (
        ("Default/Receive-op1", 0),
        ("Default/net/MatMul-op2", 240),
        ("Default/Send-op4", 740),
        ("Default/Adam-op5", 1000),
    )
    files = {
        "gpu_op_execute_timestamp_{}.txt": [
            f"{op};GpuOps;" + "".join(f"{start + (at - 10) * US},{us + 10} " for start in starts)
            for op, _, at, us in program
        ],
        "activity_execute_timestamp_{}.txt": [
            f"{kernel};7;{start + at * US};{us}" for _, kernel, at, us in program for start in starts
        ],
        "gpu_activity_data_{}.csv": [
            "name,type,op_full_name,stream_id,block_dim,grid_dim",
            *(f'"{kernel}",cuLaunchKernel,{op},7,"128,1,1","4,1,1"' for kernel, op in first_ops.items()),
        ],
        "gpu_framework_{}.txt": [
            f"MatMul;MatMul-op2;1;input_1:({rows(step)}, 8);input_2:(8, 4);" for step in range(steps)
        ],
        "step_trace_profiling_{}.txt": [
            " ".join(f"{op},{start + at * US}" for op, at in points)
            + f" Gradients/Default/AllReduce-op3,{start + 490 * US},{start + 700 * US}"
            for start in starts
        ],
    }
    return {name.format(number): "".join(f"{line}\n" for line in lines) for name, lines in files.items()}
