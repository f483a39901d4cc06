"""communication.json and communication_matrix.json, and the transfers that they are made from."""

import csv
import io
import json
import re
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import msgspec
import pytest

from stepwatch.exporters.tables.communication import WRITERS
from stepwatch.exporters.tables.step_windows import step_windows
from stepwatch.exporters.writing.output import Options, Output
from stepwatch.stream.columns import external_sort, table
from stepwatch.stream.columns.rows import NEVER, NO_TIME
from stepwatch.stream.simulator import Job
from stepwatch.stream.step_ranges import StepRanges
from support.commands import Results, stepwatch
from support.communication import assert_same, edited, finished, flat, varied, written
from support.engine import files_of, live, one_pass, simulated
from support.files import copy, write_files
from support.vendor import (
    add_msprof_files,
    communication_by_step,
    msprof_analyze_cluster,
    msprof_communication,
    msprof_export,
    ns,
)

TORCH = Job(level=1, framework="torch", layers=2, microbatches=3, jitter=0.05)
JOBS = {
    "ffts": TORCH,
    "mindspore": replace(TORCH, framework="mindspore", run_ahead=1),
    "tasks": replace(TORCH, collectives="tasks"),
    "aicpu": replace(TORCH, collectives="aicpu"),
    "aicpu-wrap": replace(TORCH, collectives="aicpu", first_task_id=65_520),
    "mc2": replace(TORCH, collectives="mc2"),
    "wrap": replace(TORCH, collectives="tasks", first_task_id=65_530),
    "static": replace(TORCH, graph="static", framework="mindspore"),
    "captured": replace(TORCH, graph="captured"),
    "950-aicpu": replace(TORCH, chip="950", collectives="aicpu"),
    # One step only: from the second replay on, msprof books the AI CPU's tasks to the group's last operator.
    "static-aicpu": replace(TORCH, graph="static", collectives="aicpu", steps=1),
    "950": replace(TORCH, chip="950"),
}
ROUNDING = {"ms": 1e-4, "share": 1e-4}  # the vendor's durations have fractions of a nanosecond


def capture_of(job):
    files = files_of(simulated(job, rank=2)[0])
    return varied(files) if (job.chip, job.collectives) == ("910b", "ffts") else files


class Kept(io.BytesIO):
    def close(self):
        pass


def texts(engine, **options):
    files = defaultdict(Kept)
    output = Output(engine, Options(**options), files.__getitem__)
    for writer in WRITERS:
        list(writer.write(output))
    return [file.getvalue().decode() for file in files.values()]


def tables(engine, **options):
    return [json.loads(text) for text in texts(engine, **options)]


@pytest.fixture(scope="module")
def engine():
    return one_pass(capture_of(TORCH))[0]


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_raw_records_give_what_msprof_and_the_framework_make_of_them(job, tmp_path):
    files = capture_of(job)
    engine = finished(files)
    prof = next(write_files(tmp_path, files).glob("PROF_*"))
    exported = [e for e in msprof_export(prof).slices("Communication") if "link type" in e["args"]]
    (device, timeline), text = *engine.store.devices.items(), engine.store.strings.__getitem__
    transfers = timeline.transfers.between(NO_TIME, NEVER)
    numbers = "stream id", "task id", "context id", "src rank", "dst rank", "size(Byte)"
    words = "link type", "transport type", "data type"
    assert len(exported) > 0
    assert sorted(
        (
            *row[["start", "end", "stream", "task", "context", "source", "target", "bytes"]].tolist(),
            *map(text, row[["name", "link", "transport", "data_type"]].tolist()),
        )
        for row in transfers
    ) == sorted(
        (e["start_ns"], e["end_ns"], *map(e["args"].get, numbers), e["name"], *map(e["args"].get, words))
        for e in exported
    )

    windows = list(zip(*(column.tolist() for column in step_windows(engine, device)[:3]), strict=True))
    ours, theirs = tables(engine), communication_by_step(job.framework, *msprof_communication(prof), windows)
    assert_same(ours[0], theirs[0])
    if job.framework == "mindspore":
        # It knows no type for hcom_send and hcom_receive, so it makes each of them a type of its own.
        for matrix, prefixes in ((ours[1], ("send-", "receive-")), (theirs[1], ("hcom_send", "hcom_receive"))):
            for step in matrix.values():
                step["collective"] = {k: v for k, v in step["collective"].items() if not k.startswith(prefixes)}
    assert_same(ours[1], theirs[1])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_real_trace_gives_the_vendors_files(rank, captures, tmp_path):
    capture = captures / f"pt-2rank-level1/text/rank{rank}_ascend_pt"
    assert_same(written(Results.of(capture, tmp_path).folder), written(capture), **ROUNDING)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_real_database_gives_the_vendors_tables(rank, captures, tmp_path):
    capture = captures / f"pt-2rank-level1/db/rank{rank}_ascend_pt"
    times, matrix = written(Results.of(capture, tmp_path).folder)
    uri = f"{(capture / 'ASCEND_PROFILER_OUTPUT/analysis.db').as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        database.row_factory = sqlite3.Row
        rows = {
            name: database.execute(f"SELECT * FROM CommAnalyzer{name}").fetchall()
            for name in ("Time", "Bandwidth", "Matrix")
        }
    # The group's name holds an address, which was replaced in this capture. So its hash is another.
    (group,) = {key.partition("@")[2] for key in matrix["step50"]["collective"]}
    assert group.isdecimal()

    def entry(table, row):
        return table[row["step"]][row["type"]][f"{row['hccl_op_name']}@{group}"]

    def assert_row(figures, row, **columns):
        expected = {name: row[column] for column, name in columns.items() if row[column] != ""}
        assert_same({name: figures[name] for name in expected}, expected, **ROUNDING)

    moved = {"transit_size": "Transit Size(MB)", "transit_time": "Transit Time(ms)", "bandwidth": "Bandwidth(GB/s)"}
    offsets = []
    for row in rows["Time"]:
        figures = entry(times, row)["Communication Time Info"]
        kinds = "elapse", "transit", "wait", "synchronization", "idle"
        assert_row(figures, row, **{f"{kind}_time": f"{kind.title()} Time(ms)" for kind in kinds})
        offsets.append(row["start_timestamp"] - figures["Start Timestamp(us)"])
    # The vendor's two databases date the same operators a constant apart.
    assert max(offsets) - min(offsets) <= 1
    assert abs(offsets[0]) < 50
    for row in rows["Bandwidth"]:
        figures = entry(times, row)["Communication Bandwidth Info"][row["transport_type"]]
        assert_row(figures, row, **moved, large_packet_ratio="Large Packet Ratio")
        sizes = figures["Size Distribution"].get(str(row["package_size"]), [0, 0])
        assert_same(sizes, [row["count"], row["total_duration"]], **ROUNDING)
    for row in rows["Matrix"]:
        figures = entry(matrix, row)[f"{row['src_rank']}-{row['dst_rank']}"]
        assert_row(figures, row, **moved, transport_type="Transport Type", op_name="Op Name")
    assert len(times["step50"]["collective"]) - 1 == len(rows["Time"]) == 4
    assert sum(map(len, matrix["step50"]["collective"].values())) == len(rows["Matrix"])


def test_msprof_analyze_finds_in_our_files_what_it_finds_in_the_vendors(captures, tmp_path):
    vendor = copy(captures / "pt-2rank-level1/text", tmp_path / "text")
    stepwatch("analyze", vendor, "--output", tmp_path / "out")
    ours = msprof_analyze_cluster(tmp_path / "out/text", tmp_path / "ours")
    theirs = msprof_analyze_cluster(vendor, tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    for name in ("cluster_communication.json", "cluster_communication_matrix.json", "communication_group.json"):
        assert_same(json.loads(ours[name]), json.loads(theirs[name]), **ROUNDING)
    steps = (list(csv.DictReader(files["cluster_step_trace_time.csv"].splitlines())) for files in (ours, theirs))
    for own, expected in zip(*steps, strict=True):
        assert own.pop("Type") == expected.pop("Type")
        assert own.keys() == expected.keys()
        assert all(abs(ns(own[column]) - ns(expected[column])) < 1000 for column in own)


def test_a_mesh_is_timed_on_its_first_plane_that_meets_a_peer():
    def on_planes(record):
        context = record[68]
        record[64] = min(context, 1)
        yield record

    plain = files_of(simulated(TORCH, rank=2)[0])
    usual, mesh = (flat(tables(one_pass(files)[0])[0]) for files in (plain, edited(plain, "hccl_info", 256, on_planes)))
    waits_and_moves = [path for path in usual if path[-1] in ("Wait Time(ms)", "Transit Time(ms)") and usual[path]]
    assert waits_and_moves
    assert all(mesh[path] == usual[path] for path in waits_and_moves)


def test_options_choose_steps_level_and_indentation(engine):
    whole = tables(engine)
    assert [list(table) for table in whole] == [["step1", "step2", "step3", "step4"]] * 2
    assert tables(engine, steps=StepRanges([(2, 3)])) == [
        {step: table[step] for step in ("step2", "step3")} for table in whole
    ]
    assert tables(engine, steps=StepRanges([(9, 9)])) == [{}, {}]
    assert texts(engine, level=0) == []
    assert texts(engine, indent=True) == [msgspec.json.format(text) for text in texts(engine)]


def test_level0_has_no_transfers_and_no_files():
    engine, _ = one_pass(files_of(simulated(replace(TORCH, level=0))[0]))
    assert [len(timeline.collectives) > 0 == len(timeline.transfers) for timeline in engine.store.devices.values()] == [
        1
    ]
    assert texts(engine) == []


@pytest.mark.parametrize(("framework", "name"), [("torch", "step"), ("mindspore", "step0"), ("none", "step")])
def test_without_marks_all_operators_are_in_one_step(framework, name):
    engine, _ = one_pass(capture_of(replace(TORCH, framework=framework, marks="none")))
    times, matrix = tables(engine)
    (timeline,) = engine.store.devices.values()
    assert list(times) == list(matrix) == [name]
    assert sum("@" in key for kind in times[name].values() for key in kind) == len(timeline.collectives)


@pytest.mark.parametrize("mode", ["ffts", "tasks", "static", "captured"])
def test_small_batches_and_live_reading_give_the_same_files(mode, monkeypatch):
    writes, _ = simulated(replace(JOBS[mode], slice_bytes=4096), rank=2)
    expected = texts(one_pass(files_of(writes))[0])
    monkeypatch.setattr(table, "BLOCK_ROWS", 16)
    for name, value in (("RUN_BYTES", 512), ("SAMPLE_ROWS", 2), ("BATCH_ROWS", 8)):
        monkeypatch.setattr(external_sort, name, value)
    engine, _ = live(writes, tick_ns=2_000_000)
    assert len(expected) == 2
    assert texts(engine) == expected


def test_side_streams_of_a_trace_go_to_the_collective_in_which_they_end(tmp_path):
    prof = next(write_files(tmp_path / "raw", capture_of(JOBS["tasks"])).glob("PROF_*"))

    def with_short_groups(capture, output):
        text = json.dumps(written(Results.of(capture, output).folder))
        return json.loads(re.sub(r"@[0-9]*([0-9]{3})\b", r"@\1", text))

    expected = with_short_groups(prof, tmp_path / "from-raw")
    add_msprof_files(prof, "mindstudio_profiler_output/*.*")
    exported = copy(prof / "mindstudio_profiler_output", tmp_path / "PROF_1/mindstudio_profiler_output")
    assert_same(with_short_groups(exported.parent, tmp_path / "from-trace"), expected)


def test_absurd_details_still_give_valid_files():
    def absurd(record):
        yield record[:24] + b"\xff" * 44 + record[68:72] + b"\xff" * 56 + bytes(4) + b"\x01\0\0\0" * 2 + record[140:]

    times, matrix = tables(one_pass(edited(files_of(simulated(TORCH)[0]), "hccl_info", 256, absurd))[0])
    assert len(times) == 4
    assert all(step == {"p2p": {}, "collective": {}} for step in matrix.values())
