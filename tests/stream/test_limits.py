"""Input past each stated limit is refused, by file and cause, in bounded memory."""

import gzip
import io
import os
import resource
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest

from stepwatch.stream.columns.rows import SPAN
from stepwatch.stream.columns.table import BLOCK_ROWS, Table
from stepwatch.stream.simulator import Job
from support.commands import stepwatch
from support.engine import files_of, simulated
from support.exports import KERNELS
from support.files import torch_range, write_files
from support.fuzzing import small_database

MB = 1 << 20
CAP_BYTES = 500 * 10**6
RANGE = torch_range("aten::add", 5, 9)
OP_RANGE, TRACE, TABLE = "FRAMEWORK/torch.op_range", "trace_view.json", "kernel_details.csv"
HEADER = b"Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us)\n"
ROW = b"%d,Add,Add,AI_CORE,1750000000000000.125,1.000\n"
EVENT = b'{"ph": "X", "cat": "%b", "name": "a", "pid": %d, "tid": %d, "ts": 1750000000000000, "dur": 1}'
CANN = files_of(simulated(Job(stages=1, replicas=1, steps=1))[0])
DICTIONARY, TRACKS = (next(name for name in CANN if name.endswith(f"{end}.slice_0")) for end in ("hash_dic", "track"))


def nested(depth):
    return b"[" * depth + b"]" * depth


def trace(events):
    return b"[%b]" % b",".join(events)


def on_many_devices():
    records = np.frombuffer(CANN[TRACKS][:64] * 4000, "<u2").reshape(-1, 32).copy()
    records[:, 12] = np.arange(len(records))
    return records.tobytes()


def with_long_value():
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(small_database())
        database.execute("UPDATE STRING_IDS SET value = ? WHERE id = 1", ["x" * 40 * MB])
        database.commit()
        return database.serialize()


# The file, what makes its content, and the cause.
CASES = {
    "record": (OP_RANGE, lambda: RANGE + struct.pack("<HI", 1, 5 * MB) + bytes(5 * MB), "at most 4194304"),
    "control_size": ("profiler_metadata.json", lambda: b'"' + b"x" * 40 * MB, "larger than 16 MiB"),
    "control_depth": ("profiler_metadata.json", lambda: b'{"x": %b}' % nested(1000), "more than 900 levels"),
    "control_abyss": ("profiler_metadata.json", lambda: b'{"x": %b}' % nested(7 * MB), "more than 900 levels"),
    "dictionary_line": (DICTIONARY, lambda: b"1:" + b"x" * 40 * MB, "longer than 1 MiB"),
    "device_ids": (TRACKS, on_many_devices, "device id is above 127"),
    "event_size": (TRACE, lambda: trace([b'{"name": "%b"}' % (b"x" * 40 * MB)]), "longer than 4 MiB"),
    "event_depth": (TRACE, lambda: trace([b'{"x": %b}' % nested(1000), *[b'{"x": 1}'] * 9]), "900 levels"),
    "event_abyss": (TRACE, lambda: trace([b'{"x": %b}' % nested(20 * MB)]), "more than 900 levels"),
    "trace_header": (TRACE, lambda: b'{"x": "' + b"x" * 40 * MB, "no traceEvents in its first 16 MiB"),
    "damaged_events": (TRACE, lambda: trace([b'{"name": 7}'] * 100_000), "more than 1000 events are damaged"),
    "threads": (TRACE, lambda: trace(EVENT % (b"cpu_op", 1, n) for n in range(300_000)), "more than 16384 threads"),
    "trace_devices": (TRACE, lambda: trace(EVENT % (b"kernel", n, 1) for n in range(9999)), "more than 64 devices"),
    "trace_instant": (TRACE, lambda: trace([EVENT % (b"kernel", 0, 1)] * 70_000), "65536 events have one and the"),
    "trace_gzip": (f"{TRACE}.gz", lambda: gzip.compress(b"[") + gzip.compress(b" " * MB) * 4000, "300 times its size"),
    "table_gzip": (f"{TABLE}.gz", lambda: gzip.compress(b"x" * MB) * 4000, "300 times its size"),
    "field": (TABLE, lambda: KERNELS.encode() + b"x" * MB + b"\n", "field larger than field limit"),
    "row": (TABLE, lambda: KERNELS.encode() + b"," * 60 * MB + b"\n", "longer than 4 MiB"),
    "row_of_lines": (TABLE, lambda: KERNELS.encode() + b'"a long field that goes on and on\n",' * MB, "than 4 MiB"),
    "line": ("activity_execute_timestamp_0.txt", lambda: b"x" * 130 * MB, "longer than 64 MiB"),
    "database_value": ("msprof_1.db", with_long_value, "string or blob too big"),
    "table_devices": (TABLE, lambda: HEADER + b"".join(ROW % n for n in range(9999)), "more than 64 devices"),
    "table_instant": (TABLE, lambda: HEADER + ROW % 0 * 70_000, "65536 events have one and the same time"),
}


def capture_for(case, folder):
    name, content, _ = CASES[case]
    others = CANN if name in CANN else {OP_RANGE: RANGE} if name.startswith("profiler_") else {}
    return write_files(folder / "run/capture", others | {name: content()})


def analyze_capped(capture, output):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))

    # Each thread of OpenBLAS reserves address space that it never uses.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return stepwatch("analyze", capture, "--json", "--output", output, status=1, preexec_fn=cap, env=environment).stderr


@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused_under_a_memory_cap(case, tmp_path):
    name, _, cause = CASES[case]
    capture = capture_for(case, tmp_path)
    errors = analyze_capped(capture, tmp_path / "out")
    (capture / name).unlink()
    assert any(f"capture/{name}, offset" in line and cause in line for line in errors.splitlines()), errors


def test_very_many_rows_with_one_start_come_in_small_batches():
    table, rows = Table(io.BytesIO, SPAN), np.zeros(20 * BLOCK_ROWS, SPAN)
    rows["start"], rows["end"], rows["name"] = 5, 9, np.arange(len(rows))
    rows["start"][[0, -1]] = 4, 6
    table.append(rows)
    batches = list(table.in_order())
    assert max(map(len, batches)) <= BLOCK_ROWS
    assert np.array_equal(np.concatenate(batches)["name"], rows["name"])
