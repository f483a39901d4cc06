"""Memory records, from each kind of file to the tables, gauges and counters."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.stream.simulator import Job
from stepwatch.stream.store.problems import Damage
from support.commands import Results
from support.engine import fed, final_files, one_pass
from support.files import append, torch_range, write_files
from support.jobs import write_rank
from support.memory import (
    ALLOCATE,
    CLOCK,
    MB,
    MINDSPORE_MEMORY,
    MINDSPORE_TOTALS,
    RELEASE,
    REUSE,
    START_NS,
    TORCH_LAYOUTS,
    TORCH_MEMORY,
    Block,
    driver_sample,
    mindspore_totals,
    module_sample,
    queue_mark,
    ticks,
)
from support.vendor import ns

OPS = "FRAMEWORK/torch.op_range"
TORCH = CLOCK | {OPS: torch_range("empty_tensor", ticks(9), ticks(11)) + torch_range("aten::add", ticks(5), ticks(15))}
BLOCKS = [
    Block(ticks(2), RELEASE, 0xB0, MB, 1 * MB),  # of a block from before recording began
    Block(ticks(10), ALLOCATE, 0xA0, 2 * MB, 3 * MB),
    Block(ticks(12), ALLOCATE, 0xC0, MB, 99 * MB, device_type=0),
    Block(ticks(20), ALLOCATE, 0xB0, 512, 4 * MB),
    Block(ticks(30), RELEASE, 0xA0, 2 * MB, 2 * MB),
    Block(ticks(35), REUSE, 0xA0, 2 * MB, 2 * MB),
]


def at(us):
    return f"{START_NS // 1000 + us}.000"


def lines(engine, table):
    return final_files(engine)[f"{table}.csv"].decode().replace("\t", "").splitlines()[1:]


def table(engine, name):
    return list(csv.DictReader(io.StringIO(final_files(engine)[f"{name}.csv"].decode())))


def torch_engine(blocks, layout="7.1"):
    return one_pass(TORCH | {TORCH_MEMORY: b"".join(block.torch(layout) for block in blocks)})[0]


def damage(engine):
    return [(problem.file, problem.offset, problem.damage) for problem in engine.store.problems.listed()]


@pytest.mark.parametrize("layout", TORCH_LAYOUTS[:-1])
def test_torch_s_allocations_get_their_op_and_both_releases(layout):
    engine = torch_engine(BLOCKS, layout)
    assert lines(engine, "operator_memory") == [
        f"aten::add,2048.0,{at(10)},{at(30)},{at(35)},20.000,25.000,3.0,64.0,4.0,2.0,64.0,3.0,7,NPU:0",
        f",0.5,{at(20)},,,,,4.0,64.0,5.0,,,,7,NPU:0",
    ]
    assert lines(engine, "memory_record")[2:4] == [
        f"{name},{at(10)},3.0,64.0,4.0,7,NPU:0" for name in ("PTA", "PTA+GE")
    ]
    gauges = {"allocated": 2 * MB, "reserved": 64 * MB, "active": 3 * MB, "peak_allocated": 4 * MB}
    assert engine.store.memory.latest(0) == gauges
    assert damage(engine) == []


def test_what_torch_s_oldest_layout_lacks_stays_empty():
    engine = torch_engine(BLOCKS[:-1], "5.0")
    assert (
        lines(engine, "operator_memory")[0] == f"aten::add,2048.0,{at(10)},{at(30)},,20.000,,3.0,64.0,,2.0,64.0,,,NPU:0"
    )
    assert lines(engine, "memory_record")[-1] == f"PTA+GE,{at(30)},2.0,64.0,,,NPU:0"
    assert "active" not in engine.store.memory.latest(None)


def test_a_workspace_belongs_to_the_op_that_queued_its_task_and_is_in_no_sum():
    marks = [(7, 0, 1), (8, 1, 1), (50, 2, 2), (60, 3, 2)]
    files = {
        OPS: torch_range("aclnnAdd", ticks(6), ticks(9)) + torch_range("aten::add", ticks(5), ticks(15)),
        "FRAMEWORK/torch.op_mark": b"".join(
            queue_mark(ticks(us), kind, 1, thread, "Add") for us, kind, thread in marks
        ),
        TORCH_MEMORY: Block(ticks(55), ALLOCATE, 0xA0, MB, MB, thread=2, is_workspace=True).torch(),
    }
    engine, _ = one_pass(CLOCK | files)
    assert [row["Name"] for row in table(engine, "operator_memory")] == ["aten::add"]
    assert lines(engine, "memory_record") == [f"WORKSPACE,{at(55)},1.0,64.0,2.0,7,NPU:0"]
    assert engine.store.memory.latest(0) == {}


def test_ticks_of_unknown_length_give_amounts_but_no_times():
    engine, _ = one_pass({OPS: TORCH[OPS], TORCH_MEMORY: b"".join(map(Block.torch, BLOCKS))})
    assert lines(engine, "operator_memory")[0] == "aten::add,2048.0,,,,,,3.0,64.0,4.0,2.0,64.0,3.0,7,NPU:0"
    assert b'"ph":"C"' not in final_files(engine)["trace_view.json"]


MINDSPORE_BLOCKS = [
    Block(START_NS + 1000, RELEASE, 0xA0, 0, MB, device=3),
    Block(START_NS + 2000, RELEASE, 0xA0, 0, MB, device=3),
    Block(START_NS + 3000, ALLOCATE, 0xA0, 1024, 2 * MB, name="=Add,1", device=3),
    Block(START_NS + 4500, RELEASE, 0xA0, 0, MB, device=3),
    Block(START_NS + 5000, ALLOCATE, 0xA0, 2048, 2000 * 1024, 4000 * 1024, name="Mul", device=3),
]


@pytest.mark.parametrize("types", [(13, 13), (3, 13), (13, 3), (3, 3)])
def test_mindspore_s_allocations_need_no_clock_and_stand_in_for_totals_that_never_came(types):
    engine, _ = one_pass({MINDSPORE_MEMORY: b"".join(block.mindspore(*types) for block in MINDSPORE_BLOCKS)})
    assert lines(engine, "operator_memory") == [
        f'"\'=Add,1",1.0,{at(3)},{START_NS // 1000 + 4}.500,N/A,1.500,N/A,2.0,64.0,2.0,1.0,64.0,1.0,7,NPU:3',
        f"Mul,2.0,{at(5)},N/A,N/A,N/A,N/A,1.953125,3.90625,1.953125,N/A,N/A,N/A,7,NPU:3",
    ]
    assert lines(engine, "memory_record")[-2:] == [
        f"{name},{at(5)},2.0,4.0,2.0,NPU:3" for name in ("MindSpore", "MindSpore+GE")
    ]


def test_mindspore_s_own_totals_replace_the_stand_ins():
    files = {
        MINDSPORE_MEMORY: b"".join(map(Block.mindspore, MINDSPORE_BLOCKS)),
        MINDSPORE_TOTALS: mindspore_totals([(START_NS + 9000, 1_024_000, 3_072_000, 512_000)]),
    }
    engine, _ = one_pass(files)
    assert lines(engine, "memory_record") == [
        f"{name},{at(9)},1.0,3.0,0.5,NPU:3" for name in ("MindSpore", "MindSpore+GE")
    ]
    gauges = {"allocated": 1_024_000, "reserved": 3_072_000, "active": 512_000, "peak_allocated": 2 * MB}
    assert engine.store.memory.latest(3) == gauges


def test_gauges_follow_a_file_that_is_still_growing():
    engine, seen = fed(TORCH), []
    for block in BLOCKS:
        engine.feed(TORCH_MEMORY, block.torch())
        list(engine.poll(0))
        seen.append(engine.store.memory.latest(0)["allocated"] // MB)
    assert seen == [1, 3, 3, 4, 2, 2]


STREAMS = {
    TORCH_MEMORY: b"".join(map(Block.torch, BLOCKS * 2)),
    MINDSPORE_MEMORY: b"".join(map(Block.mindspore, MINDSPORE_BLOCKS * 2)),
    MINDSPORE_TOTALS: mindspore_totals((START_NS + n, n, 2 * n, n) for n in range(20)),
}


@given(
    st.sampled_from(list(STREAMS)),
    st.lists(st.tuples(st.integers(0, 900), st.integers(0, 90), st.binary(max_size=9)), max_size=3),
    st.integers(1, 200),
)
def test_neither_tables_nor_damage_depend_on_how_the_bytes_are_cut(name, edits, cut):
    data, others = STREAMS[name], TORCH if name == TORCH_MEMORY else {}
    for place, removed, added in edits:
        data = data[:place] + added + data[place + removed :]
    engine, whole = fed(others), one_pass(others | {name: data})[0]
    for first in range(0, len(data), cut):
        engine.feed(name, data[first : first + cut])
        list(engine.poll(0))
    list(engine.finish())
    assert final_files(engine) == final_files(whole)
    assert damage(engine) == damage(whole)


def test_damaged_records_are_named_and_the_rest_are_read():
    first, second, _, third, *rest = map(Block.torch, BLOCKS)
    untimely = BLOCKS[1]._replace(time=2**62).torch()
    engine, _ = one_pass(TORCH | {TORCH_MEMORY: b"junk" + first + second + untimely + third + b"".join(rest) + b"\3\0"})
    assert lines(engine, "operator_memory") == lines(torch_engine(BLOCKS), "operator_memory")
    assert damage(engine) == [
        (TORCH_MEMORY, 0, Damage.BAD_MAGIC),
        (TORCH_MEMORY, 4 + 2 * 83, Damage.BAD_TIME),
        (TORCH_MEMORY, 4 + 6 * 83, Damage.TORN_TAIL),
    ]


def test_damaged_lines_of_totals_are_named_and_a_half_written_number_is_not_believed():
    good = mindspore_totals([(START_NS, 1, 2, 3)])
    engine, _ = one_pass(
        {MINDSPORE_TOTALS: good + b"1,2,x,4\r\n" + b"%d,4,5,6\r\n%d,7,8,9" % (START_NS + 1, START_NS + 2)}
    )
    assert engine.store.memory.latest(None) == {"allocated": 4, "reserved": 5, "active": 6, "peak_allocated": 4}
    assert [place[1:] for place in damage(engine)] == [(len(good), Damage.BAD_TEXT), (len(good) + 36, Damage.TORN_TAIL)]


def test_blocks_are_paired_across_batches():
    count, life = 30_000, 9_001
    blocks = [
        Block(ticks(3 * (n + life * bool(action)) + action + 1), action, n % (life + 1), 1024 * n, MB)
        for n in range(count)
        for action in (ALLOCATE, RELEASE, REUSE)
    ]
    rows = table(torch_engine(sorted(blocks)), "operator_memory")
    assert [float(row["Size(KB)"]) for row in rows] == list(range(count))
    assert {(ns(row["Duration(us)"]), ns(row["Active Duration(us)"])) for row in rows} == {(27_004_000, 27_005_000)}


def test_a_capture_without_memory_records_has_no_memory_tables():
    engine, _ = one_pass(TORCH)
    assert [name for name in final_files(engine) if "mem" in name] == []
    assert engine.store.memory.latest(None) == {}


class Capture:
    """A simulated torch_npu job on disk. Its `ticks` count microseconds from when CANN began to record."""

    def __init__(self, root, **job):
        self.folder, self.steps = write_rank(Job(stages=1, replicas=1, steps=3, **job), root / "run")
        self.prof, self._output = next(self.folder.glob("PROF_*"), self.folder), root / "out"
        log = (self.prof / "host/host_start.log").read_text()
        self._first_tick = int(log.partition("cntvct:")[2].split()[0])

    def ticks(self, us):
        return self._first_tick + 100 * us

    def add_slices(self, stream, records, cut=40):
        data = b"".join(records)
        write_files(self.prof, {f"{stream}.slice_0": data[:cut], f"{stream}.slice_1": data[cut:]})

    def results(self, *options, status=0):
        return Results.of(self.folder, self._output, *options, status=status)


def cells(rows, *columns):
    return [tuple(row[column].strip() for column in columns) for row in rows]


def test_cann_s_slices_give_samples_modules_and_ge_s_allocations(tmp_path):
    capture = Capture(tmp_path, framework="torch")
    tick, early, late = capture.ticks, 200_000, 2**32 + 5  # a sample at 9 us is from before recording began
    capture.add_slices(
        "device_0/data/npu_mem.app.0", [driver_sample(us, 0, 3 * MB, MB) for us in (9, early, 2**31, 2**32 - 1, late)]
    )
    capture.add_slices("device_0/data/npu_mem.data.0", [driver_sample(early, 1, 9 * MB, version="2.0")] * 2)
    modules = [(33, 1, MB), (3, 1, 0), (900, 1, 2**64 - 1), (33, 2, MB), (3, 2, 2 * MB)]
    capture.add_slices(
        "device_0/data/npu_module_mem.data.0", [module_sample(m, tick(us), size) for m, us, size in modules]
    )
    ge = [
        Block(tick(20), ALLOCATE, 0xA0, MB, MB, 2 * MB).ge(5),
        Block(tick(25), RELEASE, 0xA0, MB, MB, 2 * MB).ge(6),  # another op's
        Block(tick(40), RELEASE, 0xA0, MB, 0, 2 * MB).ge(5),
    ]
    capture.add_slices("host/data/aging.additional.task_memory_info", ge)
    append(capture.prof / "host/data/unaging.additional.hash_dic.slice_0", b"5:Conv\n")
    append(capture.folder / TORCH_MEMORY, Block(tick(30), ALLOCATE, 0xA0, MB, 4 * MB, device=5).torch())
    results = capture.results()

    assert cells(results.table("operator_memory"), "Name", "Duration(us)", "Device Type") == [
        ("", "", "NPU:0"),
        ("cann::Conv", "20.000", "NPU:0"),
    ]
    records = results.table("memory_record")
    assert ns(records[3]["Timestamp(us)"]) - ns(records[0]["Timestamp(us)"]) == (late - early) * 1000
    assert cells(records[3:], "Component", "Total Allocated(MB)", "Total Reserved(MB)") == [
        ("APP", "", "4.0"),
        *[("GE", "1.0", "2.0"), ("PTA+GE", "1.0", "2.0")] * 2,
        *[("PTA", "4.0", "64.0"), ("PTA+GE", "5.0", "66.0")],
        *[("GE", "0.0", "2.0"), ("PTA+GE", "4.0", "66.0")],
    ]
    assert cells(results.table("npu_module_mem"), "Component", "Total Reserved(MB)") == [
        *[("HCCL", "0.0"), ("HCCL", "2.0"), ("APP", "1.0"), ("APP", "1.0"), ("UNKNOWN", "")]
    ]
    counters = [(event["name"], event["args"]["MB"]) for event in results.events() if event["ph"] == "C"]
    assert {("NPU 0 Framework allocated", 4), ("NPU 0 Device reserved", 9), ("NPU 0 Process reserved", 4)} < set(
        counters
    )
    assert [each for each in counters if "Module" in each[0]] == [
        ("NPU 0 Module HCCL reserved", 2),
        ("NPU 0 Module APP reserved", 1),
    ]


def test_damaged_slices_are_named(tmp_path):
    capture = Capture(tmp_path, framework="none", marks="device")
    capture.add_slices(
        "device_0/data/npu_mem.app.0", [driver_sample(200_001, 0, MB), driver_sample(200_002, 7, MB), b"torn"], cut=32
    )
    append(capture.prof / "device_0/data/npu_module_mem.data.0.slice_1", module_sample(3, capture.ticks(1), MB))
    append(capture.prof / "device_4/data/npu_mem.app.4.slice_0", driver_sample(1, 0, MB))
    results = capture.results(status=1)
    assert len(results.table("memory_record")) == len(results.table("npu_module_mem")) == 1
    assert sorted(problem["damage"] for problem in results.manifest["problems"]) == [
        *["bad_magic", "missing_file", "missing_slice", "torn_tail"]
    ]


def test_steps_choose_rows_by_the_time_of_allocation(tmp_path):
    capture = Capture(tmp_path, framework="mindspore")
    times = [step.start_ns + 1000 for step in capture.steps]
    blocks = (Block(time, ALLOCATE, place, MB, MB, name=f"in {place + 1}") for place, time in enumerate(times))
    append(capture.folder / MINDSPORE_MEMORY, b"".join(map(Block.mindspore, blocks)))
    results = capture.results("--steps", "2")
    assert cells(results.table("operator_memory"), "Name") == [("in 2",)]
    assert {ns(row["Timestamp(us)"]) for row in results.table("memory_record")} == {times[1]}


KERNELS = f"Name,Type,Accelerator Core,Start Time(us),Duration(us)\nAdd,Add,AI_CORE,{at(1)},5\n".encode()
RECORD_HEADER = "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Total Active(MB)"


def exported(tmp_path, tables, status=0):
    files = {"kernel_details.csv": KERNELS} | {name: text.encode() for name, text in tables.items()}
    folder = write_files(tmp_path / "run/a_ascend_pt/ASCEND_PROFILER_OUTPUT", files)
    return Results.of(folder.parent, tmp_path / "out", status=status)


def test_mindspore_s_table_keeps_its_megabyte(tmp_path):
    rows = [f"{name},{at(2)},1.5,4.0,1.0,NPU:0" for name in ("MindSpore", "MindSpore+GE")] + [
        f"APP,{at(1)},0.0,9.0,0.0,NPU:0"
    ]
    results = exported(tmp_path, {"memory_record.csv": "\n".join([f"{RECORD_HEADER},Device Type", *rows])})
    assert [",".join(row.values()) for row in results.table("memory_record")] == rows
    counters = {event["name"]: event["args"]["MB"] for event in results.events() if event["ph"] == "C"}
    assert counters["NPU 0 Framework allocated"] == 1.5 * 1000 / 1024


def test_a_duration_too_long_to_be_true_is_unknown(tmp_path):
    header = "Name,Size(KB),Allocation Time(us),Release Time(us),Duration(us),Device Type"
    rows = [f"kept,1,{at(1)},,1e308,NPU:0", f"freed,1,{at(2)},{at(5)},3,NPU:0"]
    results = exported(tmp_path, {"operator_memory.csv": "\n".join([header, *rows])})
    assert cells(results.table("operator_memory"), "Name", "Duration(us)") == [("kept", ""), ("freed", "3.000")]


def test_bad_rows_of_a_table_are_named_and_the_others_kept(tmp_path):
    rows = [f"PTA,{at(1)},1,2,1,7,NPU:0", f"PTA,{at(2)},1e300,2,1,7,NPU:0", "PTA,soon,1,2,1,7,NPU:0", "PTA,-4,1,2,1,7,"]
    text = "\n".join([f"{RECORD_HEADER},Stream Ptr,Device Type", *rows])
    results = exported(tmp_path, {"memory_record.csv": text}, status=1)
    assert cells(results.table("memory_record"), "Component", "Total Reserved(MB)") == [
        ("PTA", "2.0"),
        ("PTA+GE", "2.0"),
    ]
    assert [problem["count"] for problem in results.manifest["problems"]] == [3]
    assert "line 4: Timestamp(us) is 'soon'" in json.dumps(results.manifest)


def test_msprof_s_tables_count_in_kb_and_their_zeros_are_no_release(tmp_path):
    totals = ",".join(
        f"{at} Total {kind}(KB)" for at in ("Allocation", "Release") for kind in ("Allocated", "Reserved")
    )
    tables = {
        "operator_memory_20260101000000.csv": f"Name,Size(KB),Allocation Time(us),Duration(us),{totals},Device\n"
        f"Kept,8,{at(1)},0,1024,2048,0,0,NPU:0\nConv,4,{at(2)},3.5,1024,2048,512,2048,NPU:0\n",
        "npu_mem_20260101000000.csv": "Device_id,event,ddr(KB),hbm(KB),memory(KB),timestamp(us)\n"
        f"0,Device,0,9216,9216,{at(1)}\n0,APP,1024,2048,3072,{at(1)}\n",
    }
    results = exported(tmp_path, tables)
    assert cells(results.table("operator_memory"), "Name", "Duration(us)", "Release Total Allocated(MB)") == [
        ("cann::Conv", "3.500", "0.5"),
        ("cann::Kept", "", ""),
    ]
    assert cells(results.table("memory_record"), "Component", "Total Reserved(MB)") == [("APP", "3.0")]


def test_an_early_table_has_fewer_columns_and_releases_of_unknown_blocks(tmp_path):
    text = (
        f"Name,Size(KB),Allocation Time(us),Release Time(us),Device Type\n,-4,,{at(1)},NPU:0\nAdd,8,{at(2)},{at(5)},CPU"
    )
    rows = exported(tmp_path, {"operator_memory.csv": text}).table("operator_memory")
    assert cells(rows, "Name", "Duration(us)", "Active Duration(us)", "Device Type") == [("Add", "3.000", "", "CPU")]


def test_rows_that_both_a_table_and_a_raw_slice_hold_count_once(tmp_path):
    capture = Capture(tmp_path, framework="torch")
    for path in capture.folder.glob("FRAMEWORK/*"):
        path.unlink()
    capture.add_slices("device_0/data/npu_mem.app.0", [driver_sample(1, 0, 3 * MB)] * 2)
    text = f"{RECORD_HEADER},Stream Ptr,Device Type\n" + f"APP,{at(1)},,3.0,,,NPU:0\n" * 2
    append(capture.folder / "ASCEND_PROFILER_OUTPUT/memory_record.csv", text.encode())
    assert cells(capture.results().table("memory_record"), "Component") == [("APP",)] * 2


def test_a_database_may_spell_its_columns_the_old_way_and_hold_bad_rows(tmp_path):
    folder = tmp_path / "run/a_ascend_pt/ASCEND_PROFILER_OUTPUT"
    append(folder / "kernel_details.csv", KERNELS)
    with closing(sqlite3.connect(folder / "ascend_pytorch_profiler.db")) as database:
        database.executescript(f"""
            CREATE TABLE STRING_IDS (id, value); INSERT INTO STRING_IDS VALUES (1, 'PTA');
            CREATE TABLE MEMORY_RECORD (component, time_stamp, total_allocated, total_reserved, stream_ptr, device_id);
            INSERT INTO MEMORY_RECORD VALUES (1, {START_NS}, {MB}, {2 * MB}, 7, 2), (1, NULL, 1, 1, 7, 2);
        """)
    results = Results.of(folder.parent, tmp_path / "out", status=1)
    assert list(results.table("memory_record")[0].values()) == ["PTA", f"{at(0)}\t", "1.0", "2.0", "", "7", "NPU:2"]
    assert [problem["damage"] for problem in results.manifest["problems"]] == ["bad_time"]
