"""The memory tables against the vendor's: those of real captures, and what its readers make of simulated files."""

import random
import sqlite3
from contextlib import closing
from decimal import Decimal

import numpy as np
import pytest

from stepwatch.stream.columns.rows import NEVER, NO_TIME, OpKind
from stepwatch.stream.simulator import Job
from support.commands import Results, read_csv
from support.engine import files_in, one_pass
from support.files import append, copy, write_files
from support.jobs import write_rank
from support.memory import (
    ALLOCATE,
    MB,
    MINDSPORE_MEMORY,
    MINDSPORE_TOTALS,
    RELEASE,
    REUSE,
    TORCH_MEMORY,
    Block,
    driver_sample,
    mindspore_totals,
    module_sample,
)
from support.tables import differences
from support.vendor import add_msprof_files, vendor_results

TABLES = "operator_memory", "memory_record", "npu_module_mem"
FILES = "--files", ",".join(TABLES)
RANKS = [f"pt-2rank-level{level}/{{}}/rank{rank}_ascend_pt" for level in (0, 1) for rank in (0, 1)]


@pytest.mark.parametrize("name", [*(name.format("text") for name in RANKS), "pt-pipeline/rank_0_ascend_pt"])
def test_real_tables_come_out_as_they_went_in_with_their_sums_made_anew(captures, name, tmp_path):
    ours = Results.of(captures / name, tmp_path, *FILES)
    for table in TABLES:
        theirs = read_csv(captures / name / f"ASCEND_PROFILER_OUTPUT/{table}.csv")
        assert differences(ours.table(table), theirs) == []


def query(capture, sql):
    with closing(sqlite3.connect(next(capture.glob("*/ascend_pytorch*.db")))) as connection:
        return connection.executescript(sql) if sql.startswith("DROP") else connection.execute(sql).fetchall()


def exact(rows, *columns):
    """Cells as the database has them: bytes, ns, and None."""

    def value(text, column):
        unit = {"(KB)": 1024, "(MB)": MB, "(us)": 1000}.get(column[-4:])
        return (round(Decimal(text) * unit) if text else None) if unit else text.removeprefix("cann::")

    return [tuple(value(row[column].strip(), column) for column in columns) for row in rows]


@pytest.mark.parametrize("name", [name.format("db") for name in RANKS])
def test_a_real_database_gives_its_rows_and_ge_s_are_paired_as_torch_npu_paired_them(captures, name, tmp_path):
    capture = copy(captures / name, tmp_path / "run/rank_ascend_pt")
    ours = Results.of(capture, tmp_path / "whole", *FILES)
    allocations, records = ours.table("operator_memory"), ours.table("memory_record")
    totals = [f"{at}Total{kind}" for at in ("allocation", "release") for kind in ("Allocated", "Reserved", "Active")]
    stated = "value, size, allocationTime, releaseTime, activeReleaseTime, duration, activeDuration, " + ",".join(
        totals
    )
    assert exact(allocations, *list(allocations[0])[:13]) == query(
        capture, f"SELECT {stated} FROM OP_MEMORY JOIN STRING_IDS ON id = name ORDER BY OP_MEMORY.rowid"
    )
    assert exact(records, *list(records[0])[:5]) == query(
        capture,
        """SELECT 'APP', timestampNs, NULL, ddr + hbm, NULL
        FROM NPU_MEM JOIN STRING_IDS ON id = type WHERE value = 'app'
        UNION ALL SELECT value, timestamp, totalAllocated, totalReserved, IIF(value = 'GE', NULL, totalActive)
        FROM MEMORY_RECORD JOIN STRING_IDS ON id = component""",
    )
    assert exact(ours.table("npu_module_mem"), "Component", "Timestamp(us)", "Total Reserved(MB)") == query(
        capture,
        "SELECT name, timestampNs, totalReserved FROM NPU_MODULE_MEM JOIN ENUM_MODULE ON id = moduleId ORDER BY id, 2",
    )

    query(capture, "DROP TABLE OP_MEMORY; DROP TABLE MEMORY_RECORD")
    of_cann = Results.of(capture, tmp_path / "cann", *FILES)
    assert of_cann.table("operator_memory") == [row for row in allocations if row["Name"].startswith("cann::")] != []
    assert [row for row in of_cann.table("memory_record") if row["Component"] != "PTA+GE"] == [
        row for row in records if row["Component"] in ("APP", "GE")
    ]


def test_mindspore_s_real_totals_are_what_its_own_viewer_makes_of_them(captures, tmp_path):
    capture = copy(next(captures.glob("ms-cpu-2.10.0-pynative-memory/*_ascend_ms")), tmp_path / "run/a_ascend_ms")
    ours = Results.of(capture, tmp_path / "out", *FILES).table("memory_record")
    assert list(ours[0].values()) == ["MindSpore", "1798802882444588.641", "0.0465", "1048.576", "0.0465", "CPU"]
    theirs = vendor_results("mindspore", capture)["memory_record"]
    assert differences(ours, theirs, ignore=["Device Type"]) == []


def history(moments, releases, seed):
    """Blocks at `(time, thread)` that come and go at a few addresses. `releases` are the ways in which one can end."""
    choice, due, total = random.Random(seed), {}, 0
    for time, thread in moments:
        address = 0x1240_0000_0000 + 4096 * choice.randrange(12)
        size, name, actions = due.get(address) or (512 * choice.randrange(1, 9000), f"Op{choice.randrange(5)}", ())
        action, *rest = actions or (ALLOCATE, *choice.choice(releases))
        due[address] = rest and (size, name, rest)
        total += size * {ALLOCATE: 1, RELEASE: -1, REUSE: 0}[action]
        yield Block(time, action, address, size, total + 100 * MB, 4096 * MB, thread, name=name)


def add_cann_s_files(capture, clock, start, version):
    prof, tick = next(capture.glob("PROF_*")), to_ticks(clock, start)
    blocks = history(((tick + 1237 * n, 1) for n in range(150)), [(RELEASE,)], seed=2)
    streams = {
        "host/data/aging.additional.task_memory_info": (each.ge(2**63 + int(each.name[2:])) for each in blocks),
        "device_0/data/npu_mem.app.0": (driver_sample(20_000 * n, 0, n * MB, 4096, version) for n in range(1, 9)),
        "device_0/data/npu_mem.data.0": (driver_sample(20_000 * n, 1, 9 * n * MB, 0, version) for n in range(1, 9)),
        "device_0/data/npu_module_mem.data.0": (
            module_sample(module, tick + 5000 * n, module * n * 1024) for n in range(6) for module in (0, 3, 33, 77)
        ),
    }
    for name, records in streams.items():
        data = b"".join(records)
        append(prof / f"{name}.slice_0", data)
        append(prof / f"{name}.slice_0.done", b"filesize:%d\n" % len(data))
    append(
        next(prof.glob("host/data/unaging.*hash_dic.slice_0")),
        b"".join(b"%d:Op%d\n" % (2**63 + n, n) for n in range(5)),
    )
    for info in prof.glob("*/info.json*"):
        info.write_bytes(info.read_bytes().replace(b'"1.0"', f'"{version}"'.encode()))


def to_ticks(clock, time):
    return clock.anchor_ticks + clock.ticks_in(int(time) - clock.anchor_ns)


def simulated_capture(framework, root, version="1.0"):
    capture, steps = write_rank(Job(stages=1, replicas=1, steps=3, framework=framework), root)
    store = one_pass(files_in(capture))[0].store
    add_cann_s_files(capture, store.clock, steps[0].start_ns, version)
    return capture, store


def assert_agreement(framework, capture, tmp_path):
    ours = Results.of(capture, tmp_path / "out", *FILES)
    exported = copy(capture, tmp_path / "vendor" / capture.name)
    add_msprof_files(next(exported.glob("PROF_*")), "mindstudio_profiler_output/*.*")
    theirs = vendor_results(framework, exported)
    for row in theirs["operator_memory"]:
        if row["Name"].startswith("cann::") and row["Release Total Reserved(MB)"] == "0.0":
            row.update({column: "" for column in row if column.startswith(("Release", "Duration"))})
    for table in TABLES:
        assert differences(ours.table(table), theirs[table]) == []
    return ours, exported


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_torch_npu_and_msprof_agree_on_raw_files(version, tmp_path):
    capture, store = simulated_capture("torch", tmp_path / "run", version)
    ranges = np.concatenate([table.between(NO_TIME, NEVER) for table in (store.ops, store.queue_ops)])
    ranges = ranges[np.isin(ranges["kind"], (OpKind.WORK, OpKind.DEQUEUE))]
    middles = {to_ticks(store.clock, (row["start"] + row["end"]) // 2): int(row["thread"]) for row in ranges}
    process = int(capture.name.split("_")[-4])
    blocks = history(sorted(middles.items()), [(RELEASE, REUSE), (REUSE, RELEASE), (RELEASE,), (REUSE,), ()], seed=1)
    kinds = [{}] * 8 + [{"is_workspace": True}, {"is_external": True}, {"device_type": 0}]
    records = (block._replace(process=process, **kinds[place % len(kinds)]) for place, block in enumerate(blocks))
    append(capture / TORCH_MEMORY, b"".join(record.torch() for record in records))
    ours, _ = assert_agreement("torch", capture, tmp_path)
    assert len({row["Name"] for row in ours.table("operator_memory")}) > 8
    assert {row["Component"] for row in ours.table("memory_record")} == {"APP", "PTA", "GE", "PTA+GE", "WORKSPACE"}


def test_mindspore_and_msprof_agree_on_raw_files_and_their_exports_are_read_back(tmp_path):
    capture, store = simulated_capture("mindspore", tmp_path / "run")
    start = store.marks.extent()[0]
    blocks = list(history(((start + 3 + 9973 * n, 1) for n in range(200)), [(RELEASE,)], seed=3))
    totals = mindspore_totals((block.time, block.allocated, block.reserved, block.allocated + 1) for block in blocks)
    write_files(capture, {MINDSPORE_MEMORY: b"".join(map(Block.mindspore, blocks)), MINDSPORE_TOTALS: totals})
    ours, exported = assert_agreement("mindspore", capture, tmp_path)

    prof = next(exported.glob("PROF_*"))
    raw = Results.of(copy(next(capture.glob("PROF_*")), tmp_path / "raw/PROF_1"), tmp_path / "from_raw", *FILES)
    copy(prof / "mindstudio_profiler_output", tmp_path / "tables/PROF_1/mindstudio_profiler_output")
    for database in (tmp_path / "tables").rglob("*.db"):
        database.unlink()
    from_tables = Results.of(tmp_path / "tables/PROF_1", tmp_path / "from_tables", *FILES)
    for table in TABLES:
        assert differences(from_tables.table(table), raw.table(table)) == []
    assert ours.table("operator_memory")[0]["Active Duration(us)"] == "N/A"
