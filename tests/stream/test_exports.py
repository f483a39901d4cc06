"""Real exported captures, against the vendor's own tables."""

import gzip
import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pytest

from support.commands import Results, analyze, read_csv
from support.files import copy
from support.tables import differences
from support.traces import load
from support.vendor import Export, ns

OUTPUT = "ASCEND_PROFILER_OUTPUT"
RANKS = [f"pt-2rank-level{level}/{{}}/rank{rank}_ascend_pt" for level in (0, 1) for rank in (0, 1)]
KEYS = {
    "op_statistic": lambda row: (row["OP Type"], row["Core Type"]),
    "api_statistic": lambda row: (row["API Name"], row["Level"]),
}
PHASES = "compute_ns", "communication_ns", "bubble_ns", "free_ns"
FIGURES = "step", "start_ns", "duration_ns", *PHASES, "kernels"


def figures(steps, names=FIGURES):
    return [[step[name] for name in names] for step in steps]


def only(capture, target, *patterns):
    """A copy with its profiler_info and just these files."""
    for path in copy(capture, target).rglob("*.*"):
        if not (path.name.startswith("profiler_") or any(map(path.match, patterns))):
            path.unlink()
    return target


@pytest.mark.parametrize("name", [*(rank.format("text") for rank in RANKS), "pt-5step/*_pt", "pt-pipeline/*_pt"])
def test_tables_equal_the_vendors(captures, name, tmp_path):
    capture = next(captures.glob(name))
    # Without the vendor's results at hand, none of them can have been passed on.
    needed = "trace_view.json", "kernel_details.csv", *["step_trace_time.csv"] * ("pipeline" in name)
    ours = Results.of(only(capture, tmp_path / "run/capture", *needed), tmp_path / "out")
    tables = ["step_trace_time", "kernel_details", "op_statistic", *["api_statistic"] * ("pipeline" not in name)]
    compared = [table for table in tables if (capture / OUTPUT / f"{table}.csv").exists()]
    for table in compared:
        assert differences(ours.table(table), read_csv(capture / OUTPUT / f"{table}.csv"), KEYS.get(table)) == []
    assert len(compared) >= 2
    assert ours.manifest["complete"]


@pytest.mark.parametrize("name", [*(rank.format("text") for rank in RANKS), "pt-5step/*_pt"])
def test_operator_details_differ_only_by_the_copies_that_the_vendor_loses(captures, name, tmp_path):
    capture = next(captures.glob(name))
    events = load(capture / OUTPUT / "trace_view.json")
    # Of two copies that one call made, it counts only the first.
    copies = sorted((e for e in events if e["name"] == "MEMCPY_ASYNC"), key=lambda e: e["ts"])
    lost = [b for a, b in pairwise(copies) if a["args"]["connection_id"] == b["args"]["connection_id"]]
    assert len(lost) == 5 * ("2rank" in name)
    folder = only(capture, tmp_path / "run/capture", "kernel_details.csv")
    (folder / OUTPUT / "trace_view.json").write_text(
        json.dumps([e for e in events if not any(e is each for each in lost)])
    )
    theirs = read_csv(capture / OUTPUT / "operator_details.csv")
    assert differences(Results.of(folder, tmp_path / "out").table("operator_details"), theirs) == []


@pytest.mark.parametrize("name", ["qwen-910b-level0", "eye-910b-level1", "addcmul-310b-level1"])
def test_statistics_of_raw_captures_equal_the_vendors(captures, name, tmp_path):
    ours = Results.of(next((captures / name).glob("PROF_*")), tmp_path)
    for path in (captures / name).glob("expected/analyser*/*_statistic.csv"):
        # msprof's Python path puts the device's number where its C++ path says "host", and rounds each time first.
        ignore = ("Device_id", "Variance") if "addcmul" in name else ()
        assert differences(ours.table(path.stem), read_csv(path), KEYS[path.stem], ignore) == []


@pytest.mark.parametrize("rank", RANKS)
def test_a_database_gives_the_vendors_step_and_the_work_of_its_text_twin(captures, rank, tmp_path):
    """The two formats of a rank were recorded in different runs, so only their counts can be the same."""
    capture = captures / rank.format("db")
    ours = Results.of(capture, tmp_path)
    with closing(sqlite3.connect(f"file:{capture / OUTPUT / 'analysis.db'}?immutable=1", uri=True)) as results:
        (theirs,) = results.execute("SELECT * FROM StepTraceTime")
    (row,) = ours.table("step_trace_time")
    assert [float(value) for value in list(row.values())[1:]] == pytest.approx(list(map(float, theirs)), abs=1)
    counts = "device", "rank", "step", "kernels", "linked_kernels", "host_ops", "complete"
    assert figures(analyze(capture), counts) == figures(analyze(captures / rank.format("text")), counts)


@pytest.mark.parametrize("name", ["qwen-910b-level0", "eye-910b-level1"])
@pytest.mark.parametrize("form", ["msprof.json", "msprof.db", "op_summary.csv"])
def test_each_format_gives_the_kernels_of_the_raw_files(captures, name, form, tmp_path):
    raw = Results.of(next((captures / name).glob("PROF_*")), tmp_path / "raw")
    source = next((captures / name).glob(f"expected/analyser*/{form}*"))
    path = tmp_path / "run/any name" / form.replace(".", "_20260101000000.")
    path.parent.mkdir(parents=True)
    path.write_bytes(gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes())
    ours = Results.of(path.parent, tmp_path / "out")
    # A database has no cube_utilization, and a timeline no types.
    ignore = ["cube_utilization(%)"] + ["Type", "Accelerator Core"] * (form == "msprof.json")
    columns = ours.table("kernel_details")[0].keys() if form == "msprof.json" else raw.table("kernel_details")[0].keys()
    theirs = [{key: row[key] for key in columns if key in row} for row in raw.table("kernel_details")]
    assert differences(ours.table("kernel_details"), theirs, ignore=ignore) == []
    if form != "op_summary.csv":
        assert differences(ours.table("step_trace_time"), raw.table("step_trace_time")) == []
        assert ours.manifest["counts"] == raw.manifest["counts"]


def test_a_pipeline_has_its_bubble_from_tables_alone(captures, tmp_path):
    (step,) = analyze(captures / "pt-pipeline")
    assert (step["step"], step["rank"], step["bubble_ns"], step["compute_ns"]) == (13, 0, 313_877_800, 231_290_100)
    (config := tmp_path / "config.toml").write_text('not_pipeline_groups = ["group_name_19"]')
    (other,) = analyze(captures / "pt-pipeline", "--config", config)
    assert (other["bubble_ns"], other["communication_ns"]) == (0, 420_174_260)


def test_one_file_for_each_iteration_gives_the_vendors_totals(captures):
    steps = analyze(captures / "ms-910a-2023")
    assert [step["step"] for step in steps] == list(range(1, 11))
    for step in steps:
        path = next(captures.glob(f"ms-910a-2023/*/*/*/timeline/msprof_0_2_{step['step']}.json"))
        theirs = Export(load(path), {}, False).overlap_ns()
        assert step["compute_ns"] == pytest.approx(theirs["Computing"], abs=1000)
        assert step["communication_ns"] + step["overlapped_ns"] == pytest.approx(theirs["Communication"], abs=1000)
        assert 1692340024 * 10**9 < step["start_ns"] < 1692340083 * 10**9


def test_the_richest_format_is_used_once(captures, qwen, tmp_path):
    capture = next(captures.glob("pt-5step/*_pt"))
    whole = Results.of(capture, tmp_path / "whole")
    assert whole.manifest["counts"]["kernels"] == 35
    assert not any("PROF_" in source["name"] for source in whole.manifest["sources"])

    folder = copy(qwen, tmp_path / "run/qwen_ascend_pt/PROF_1").parent
    before = Results.of(folder, tmp_path / "before").contents()
    shutil.copytree(qwen.parent / "expected/analyser-9ba1ac7be", folder / "PROF_1/mindstudio_profiler_output")
    assert Results.of(folder, tmp_path / "after").contents() == before


def test_raw_tasks_take_their_steps_from_a_trace_whose_raw_ops_were_deleted(captures, qwen, tmp_path):
    folder = copy(qwen, tmp_path / "run/qwen_ascend_pt/PROF_1").parent
    events = load(qwen.parent / "expected/cann-8.5.0/trace_view.json.gz")
    mark = {
        "ph": "X",
        "name": "ProfilerStep#7",
        "cat": "cpu_op",
        "pid": 1,
        "tid": 1,
        "ts": "1780496172764000.000",
        "dur": 80_000,
    }
    (folder / OUTPUT).mkdir()
    (folder / OUTPUT / "trace_view.json").write_text(json.dumps([*events, mark]))
    (step,) = analyze(folder)
    assert (step["step"], step["kernels"], step["compute_ns"]) == (7, 3957, 44_875_880)


def test_a_format_that_lacks_the_tasks_leaves_them_to_the_next(captures, tmp_path):
    capture = next(captures.glob("pt-5step/*_pt"))
    folder = copy(capture, tmp_path / "run/capture")
    host = [event for event in load(capture / OUTPUT / "trace_view.json") if event["pid"] == 59186]
    (folder / OUTPUT / "trace_view.json").write_text(json.dumps(host))
    assert figures(analyze(folder)) == figures(analyze(capture))


def test_slices_and_a_second_export_count_once(captures, tmp_path):
    source = captures / "qwen-910b-level0/expected/analyser-9ba1ac7be/msprof.json.gz"
    events = load(source)
    labels, timed = ([e for e in events if (e["ph"] == "M") == is_label] for is_label in (True, False))
    timed.sort(key=lambda event: event["ts"])
    (tmp_path / "msprof_20260101000000.json").write_text(json.dumps(labels + timed[:100]))
    for number in range(12):
        own = timed[number * 3000 : (number + 1) * 3000 + 50]
        (tmp_path / f"msprof_slice_{number}_202601020000{number:02}.json").write_text(json.dumps(labels + own))
    assert figures(analyze(tmp_path)) == figures(analyze(source))


def test_iterations_come_from_the_step_trace_table(captures, tmp_path):
    shutil.copyfile(
        captures / "qwen-910b-level0/expected/analyser-9ba1ac7be/op_summary.csv", tmp_path / "op_summary_1.csv"
    )
    header = "Device_id,Iteration ID,FP Start(us),BP End(us),Iteration End(us),Iteration Time(us),Model ID\n"
    rows = "0,1,N/A,N/A,1780496172800000.000\t,40000,2\n0,2,N/A,N/A,1780496172840000.000\t,40000,2\n"
    (tmp_path / "step_trace_1.csv").write_text(header + rows + "0,1,N/A,N/A,1780496172700000.000\t,10,1\n")
    steps = analyze(tmp_path)
    assert figures(steps, ("step", "duration_ns")) == [[1, 40_000_000], [2, 40_000_000]]
    assert [sum(step[name] for step in steps) for name in ("kernels", "compute_ns")] == [3957, 44_875_880]


@pytest.mark.parametrize("name", ["ms-cpu-2.10.0-pynative", "ms-cpu-2.5.0.dev20250119-graph"])
def test_mindspores_trace_gives_the_steps_of_its_op_range(captures, name):
    raw = analyze(min((captures / name).glob("*_ascend_ms")), "--counter-mhz", "2445.41")
    exported = analyze(captures / name / "expected/trace_view.json")
    assert figures(exported, ("step", "host_ops")) == figures(raw, ("step", "host_ops"))
    assert [step["duration_ns"] for step in exported] == pytest.approx([step["duration_ns"] for step in raw], abs=2)


def test_the_trace_keeps_every_slice_of_an_export(captures, tmp_path):
    capture = captures / RANKS[2].format("text")
    theirs, ours = Export(load(capture / OUTPUT / "trace_view.json"), {}, True), Results.of(capture, tmp_path).events()
    for layer in ("Python", "CANN", "Ascend Hardware", "HCCL"):
        own = Counter((e["name"], e["end_ns"] - e["start_ns"]) for e in ours if e["layer"] == layer and e["ph"] in "Xi")
        expected = Counter((e["name"], ns(e["dur"])) for e in theirs.slices(layer))
        assert Counter(name for name, _ in own.elements()) == Counter(name for name, _ in expected.elements())
        assert sum(length for _, length in own.elements()) == pytest.approx(
            sum(length for _, length in expected.elements()), abs=100
        )


@pytest.mark.parametrize(("name", "share"), [("pt-5step/*_pt", 0.95), (RANKS[2].format("text"), 0.5)])
def test_a_cut_trace_leaves_its_tasks_to_a_whole_file(captures, name, share, tmp_path):
    capture = next(captures.glob(name))
    trace = copy(capture, tmp_path / "run/capture") / OUTPUT / "trace_view.json"
    trace.write_bytes(trace.read_bytes()[: int(trace.stat().st_size * share)])
    steps, names = analyze(tmp_path, status=1), ("step", "kernels")
    assert figures(steps, names) == figures(analyze(capture), names)
    assert all(step["compute_ns"] and not step["complete"] for step in steps)


def test_ops_without_a_category_are_ops(captures, tmp_path):
    source = next(captures.glob(f"pt-5step/*/{OUTPUT}/trace_view.json"))
    bare = [e | {"cat": ""} if e.get("cat") in ("cpu_op", "enqueue", "dequeue") else e for e in load(source)]
    (tmp_path / "trace_view.json").write_text(json.dumps(bare))
    assert figures(analyze(tmp_path)) == figures(analyze(source))


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE PYTORCH_API DROP COLUMN callchainId",
        "ALTER TABLE TASK DROP COLUMN modelId",
        "DELETE FROM PYTORCH_API WHERE type != 50001; ALTER TABLE PYTORCH_API DROP COLUMN type",
        "UPDATE PYTORCH_API SET endNs = 0",
        "DROP TABLE PYTORCH_API",
    ],
)
def test_a_database_that_lacks_something_gives_the_rest(captures, change, tmp_path):
    capture = captures / RANKS[2].format("db")
    path = next(copy(capture, tmp_path / "run/capture").glob("*/ascend*.db"))
    with closing(sqlite3.connect(path)) as database:
        database.executescript(change)
    names = "step", "kernels", "compute_ns", "communication_ns"
    status = int("endNs = 0" in change)  # bad times are reported
    assert figures(analyze(tmp_path, status=status), names) == figures(analyze(capture), names)
