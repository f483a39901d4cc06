"""Every byte that is passed over because of damage is counted, however the bytes arrive."""

import gzip
import io
import json
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.stream.engine import Engine
from stepwatch.stream.formats.msprof.dictionary import MAX_LINE_BYTES
from stepwatch.stream.simulator import Job
from support import legacy, memory
from support.engine import fed, files_of, simulated
from support.exports import KERNELS, trace_events
from support.files import torch_range
from support.legacy import Analysed

FILES = {
    name: data
    for name, data in files_of(simulated(Job(stages=1, replicas=1, steps=1, framework="none", marks="none"))[0]).items()
    if not name.endswith(".done")
}
OP_RANGE = "FRAMEWORK/torch.op_range"
RANGES = [torch_range("aten::add", memory.ticks(us), memory.ticks(us + 1)) for us in range(1, 21)]
EDITS = st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 90), st.binary(max_size=9)), max_size=4)


def named(part):
    return next(name for name in FILES if part in name)


def edited(data, edits):
    for place, removed, added in edits:
        data = data[:place] + added + data[place + removed :]
    return data


def read_in_pieces(others, name, data, size):
    engine = fed({other: content for other, content in others.items() if other != name})
    for first in range(0, len(data), size):
        engine.feed(name, data[first : first + size])
        list(engine.poll(0))
    list(engine.finish())
    return engine.store


def skipped(others, name, data, sizes=(7, 100, 1 << 30)):
    first, *rest = (dict(read_in_pieces(others, name, data, size).problems.skipped_bytes) for size in sizes)
    assert all(each == first for each in rest)
    return first


def skipped_of_trace(name, data, sizes=(1, 50, 1 << 30)):
    found = []
    for size in sizes:
        engine = Engine(io.BytesIO)
        engine.imports.offer([name])
        for first in range(0, len(data), size):
            list(engine.imports.feed(name, data[first : first + size]))
        list(engine.finish())
        found.append((engine.store.problems.skipped_bytes.total(), engine.store.records.total()))
    assert len(set(found)) == 1, found
    return found[0][0]


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (b"".join(RANGES), 0),
        (b"".join(RANGES) + RANGES[0][:30], 30),
        (RANGES[0][:30], 30),
        (b"".join([*RANGES[:5], b"\xff" * 333, *RANGES[5:], b"\xff" * 20]), 353),
        (b"".join([*RANGES[:5], b"\x77" + RANGES[5][1:], *RANGES[6:]]), len(RANGES[5])),
        (b"".join([*RANGES, torch_range("a", 2**61, 2**61)]), 71),
        (b"\xff" * 70_000, 70_000),
    ],
    ids="sound torn torn_first garbage wrong_type bad_time unknown_layout".split(),
)
def test_op_range(data, count):
    assert skipped(memory.CLOCK, OP_RANGE, data, (len(data) // 200 + 1, 100, 1 << 30)) == (
        {"op_range": count} if count else {}
    )


@given(EDITS, st.integers(20, 300))
def test_decoded_and_skipped_bytes_of_tlv_records_add_up(edits, size):
    records = [memory.Block(memory.ticks(us), memory.ALLOCATE, us, 512, 512).torch() for us in range(1, 21)]
    data = edited(b"".join(records), edits)
    assert_adds_up(memory.CLOCK, memory.TORCH_MEMORY, "memory_usage", data, len(records[0]), size)


@pytest.mark.parametrize(("format", "record_bytes"), [("api_event", 40), ("task_track", 64), ("stars_soc", 64)])
@given(edits=EDITS, size=st.integers(50, 300))
def test_decoded_and_skipped_bytes_of_fixed_records_add_up(format, record_bytes, edits, size):
    assert_adds_up(FILES, named(format), format, edited(FILES[named(format)][:1600], edits), record_bytes, size)


def assert_adds_up(others, name, format, data, record_bytes, size):
    for store in (read_in_pieces(others, name, data, each) for each in (size, 1 << 30)):
        # Records that are whole but cannot be right are among those counted as read.
        refused = sum(
            problem.count
            for problem in store.problems.listed()
            if problem.format == format and problem.damage in ("bad_time", "too_large")
        )
        assert (store.records[format] - refused) * record_bytes + store.problems.skipped_bytes[format] == len(data)
    skipped(others, name, data, (size, 1 << 30))


def test_streams_without_a_clock_are_skipped_whole():
    others, name = {name: data for name, data in FILES.items() if "dev_start" not in name}, named("stars_soc")
    assert skipped(others, name, FILES[name], (999, 1 << 30)) == {"stars_soc": len(FILES[name])}


def test_dictionary_lines():
    name = named("type_info_dic")
    data = b"no number\n1_2:" + b"x" * 2 * MAX_LINE_BYTES + b"\n" + FILES[name] + b"torn"
    assert skipped(FILES, name, data, (300_000, 1 << 30)) == {"type_info_dic": len(data) - len(FILES[name])}


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("FRAMEWORK/torch.gc_record", struct.pack("<3q", 1, 2**61, 2**61) + bytes(5), {"gc_record": 29}),
        (memory.MINDSPORE_TOTALS, b"1,2,3,4\n" + b"x" * 5000 + b"\n2,2,3,4\n3,2", {"memory_totals": 5004}),
        ("FRAMEWORK/cpu_op_execute_timestamp_0.txt", b"Add;HostCpuOps;5,0.5,1 6,soon,1 7,0.5,1\n", {"cpu_ops": 8}),
        ("profiler_metadata.json", b'{"a": [1, 2', {"control": 11}),
    ],
    ids=range(4),
)
def test_the_framework_s_other_files(name, data, expected):
    assert skipped(memory.CLOCK | {OP_RANGE: RANGES[0]}, name, data) == expected


@pytest.mark.parametrize(
    "event",
    [
        b'{"name": "x" "ph"}',
        b'{"name": 7}',
        b'{"ph": "X", "ts": "soon"}',
        b'{"args": {"x": ' + b"[" * 2000 + b"]" * 2000 + b"}}",
    ],
    ids=range(4),
)
def test_a_damaged_event_costs_its_own_bytes(event):
    texts = [json.dumps(each).encode() for each in trace_events(2)]
    assert skipped_of_trace("trace_view.json", b"[%b]" % b", ".join([*texts[:3], event, *texts[3:]])) == len(event)


def test_a_torn_event_and_a_file_that_is_no_trace():
    assert skipped_of_trace("trace_view.json", b'[{"name": "a"}, {"name": ') == 9
    assert skipped_of_trace("trace_view.json", b"no trace" * 50) == 400


def test_a_gzip_file_is_read_up_to_the_byte_that_is_wrong():
    packer = zlib.compressobj(wbits=31)
    sound = packer.compress(json.dumps(trace_events(2)).encode()) + packer.flush(zlib.Z_FULL_FLUSH)
    assert skipped_of_trace("trace_view.json.gz", sound + b"\xff" * 100) == 100
    assert skipped_of_trace("trace_view.json.gz", gzip.compress(json.dumps(trace_events(2)).encode())) == 0


BAD_ROWS = "4,short\n", '4,"two\nlines",Add,AI_CORE,soon,1\n'
GPU = legacy.gpu_job()
GPU_KERNELS, GPU_OPS = "activity_execute_timestamp_0.txt", "gpu_op_execute_timestamp_0.txt"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"kernel_details.csv": KERNELS + "".join(BAD_ROWS)}, {"kernel_details": sum(map(len, BAD_ROWS))}),
        ({"kernel_details.csv": "a,b\n1,2\n"}, {"kernel_details": 8}),
        ({"kernel_details.csv": KERNELS.encode("utf-16")}, {"kernel_details": 2 + 2 * len(KERNELS)}),
        (GPU | {GPU_KERNELS: "wrong\n" + GPU[GPU_KERNELS], GPU_OPS: GPU[GPU_OPS].replace(" ", " x,y ", 1)}, {"gpu": 9}),
        (GPU | {"pipeline_profiling_0.json": "{["}, {"minddata": 2}),
        ({"data/hwts.data.0.slice_0": legacy.hwts((1, 1, 5, 9))}, {"hwts_log": 128}),
        ({"data/training_trace.0.slice_0": legacy.training_trace((1, 1, 5)) + bytes(3)}, {"training_trace": 3}),
    ],
    ids=range(7),
)
def test_files_that_are_read_whole(files, expected, tmp_path):
    assert Analysed.of_files(files, tmp_path).manifest.skipped_bytes == expected
