"""The vendor's tables, against a plain reading of the vendors' definitions."""

import json
import random
import struct
from collections import Counter

import pytest

from stepwatch.exporters.writing.output import cells
from stepwatch.stream.simulator import Job
from support.commands import Results
from support.jobs import write_rank
from support.vendor import ns

TRACKS = ["Computing", "Communication(Not Overlapped)", "Communication", "Free"]


def length(events):
    return sum(e["end_ns"] - e["start_ns"] for e in events)


@pytest.fixture
def results(request, tmp_path):
    job = Job(framework=request.param, stages=3, run_ahead=1, level=1, warm_up=False)
    capture, _ = write_rank(job, tmp_path / "run", rank=4)
    return Results.of(capture, tmp_path / "out")


@pytest.mark.parametrize("results", ["mindspore"], indirect=True)
def test_mindspore_books_intervals_to_the_host_mark_in_which_they_start(results):
    marks = [e for e in results.slices("MindSpore") if "ProfilerStep#" in e["name"]][:-1]
    overlap, collectives = (
        results.slices("Overlap Analysis"),
        sorted(results.slices("HCCL"), key=lambda e: e["start_ns"]),
    )
    for mark, row in zip(marks, results.table("step_trace_time"), strict=True):
        low, high = mark["start_ns"], mark["end_ns"]
        for track in TRACKS[:3]:
            assert ns(row[track]) == length(e for e in overlap if e["name"] == track and low <= e["start_ns"] <= high)
        free = [min(high, e["end_ns"]) - max(low, e["start_ns"]) for e in overlap if e["name"] == "Free"]
        assert ns(row["Free"]) == sum(each for each in free if each > 0)
        own = [e for e in collectives if low <= e["start_ns"] <= high]
        bubble = length(e for e in own if "allReduce" not in e["name"])
        assert ns(row["Bubble"]) == bubble
        assert ns(row["Stage"]) == (own[-1]["end_ns"] - own[0]["start_ns"] - bubble if own else 0)
        busy = [e["start_ns"] for e in overlap if e["name"] in ("Computing", "Communication") and e["start_ns"] >= low]
        assert ns(row["Preparing"]) == min(busy) - low
    kernel = next(row for row in results.table("kernel_details") if "MatMul" in row["Type"])
    assert (kernel["Step ID"], "Device_id" in kernel) == ("1", False)
    assert kernel["Name"].startswith("PynativeFramework::PyNativeLaunchTask::Default/")


@pytest.mark.parametrize("results", ["torch"], indirect=True)
def test_torch_npu_counts_only_receives_as_bubble(results):
    rows, kernels = results.table("step_trace_time"), results.table("kernel_details")
    assert [(row["Device_id"], row["Step"]) for row in rows] == [("4", str(step)) for step in (1, 2, 3, 4)]
    receives = [e for e in results.slices("HCCL") if e["name"].startswith("hcom_receive")]
    assert sum(ns(row["Bubble"]) for row in rows) == length(receives) > 0
    for row in rows:
        own = [k for k in kernels if k["Step Id"] == row["Step"] and k["Accelerator Core"] != "COMMUNICATION"]
        assert ns(row["Computing"]) == sum(ns(kernel["Duration(us)"]) for kernel in own)
        assert ns(row["Overlapped"]) == ns(row["Communication"]) - ns(row[TRACKS[1]])


def test_a_name_stays_text_in_a_spreadsheet():
    assert cells("=cmd()", "+1", "@x", 'a,"b"\n', 7).decode() == "'=cmd(),'+1,'@x," + '"a,""b""\n",7'


def test_mindspores_operator_details_are_its_recorded_shapes(tmp_path):
    def field(kind, data):
        return struct.pack("<HI", kind, len(data)) + data

    records = [field(3, field(0, name) + field(1, b"2,3;3,4") + field(2, b"Float32")) for name in (b"MatMul", b"=x")]
    capture, _ = write_rank(Job(stages=1, replicas=1), tmp_path / "run")
    (capture / "FRAMEWORK/mindspore.record_shapes").write_bytes(b"".join(records) + records[0][:9])
    results = Results.of(capture, tmp_path / "out", status=1)
    assert results.table("operator_details") == [
        {"Name": name, "Input Shapes": "2,3;3,4"} for name in ("MatMul", "'=x")
    ]
    assert [(p["offset"], p["damage"]) for p in results.manifest["problems"]] == [(len(b"".join(records)), "torn_tail")]


def test_an_ops_time_is_split_between_it_and_its_children_across_batches(tmp_path):
    """The outer op outlasts several of the table's slices."""
    count, begin = 40_000, 1_750_000_000_000_000
    inner = [{"name": "inner", "ts": begin + 10 * place, "dur": 4} for place in range(count)]
    ops = [{"name": "outer", "ts": begin, "dur": 10 * count}, {"name": "other", "ts": begin + 1, "dur": 2, "tid": 2}]
    calls = [op | {"cat": "cuda_runtime", "dur": 1, "args": {"correlation": n}} for n, op in enumerate(inner)]
    kernels = [call | {"cat": "kernel", "pid": 0, "dur": 3} for call in calls]
    events = [{"ph": "X", "cat": "cpu_op", "pid": 9, "tid": 1} | event for event in ops + inner + calls + kernels]
    random.Random(1).shuffle(events)
    (tmp_path / "trace.json").write_text(json.dumps(events))
    rows = Results.of(tmp_path / "trace.json", tmp_path / "out").table("operator_details")
    found = Counter((row["Name"], *map(float, list(row.values())[3:7])) for row in rows)
    assert found == {
        ("outer", 6 * count, 10 * count, 0, 3 * count): 1,
        ("other", 2, 2, 0, 0): 1,
        ("inner", 4, 4, 3, 3): count,
    }
