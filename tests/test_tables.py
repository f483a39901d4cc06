"""The vendor's tables, against a plain reading of the vendors' definitions."""

import pytest
from test_simulator import write_rank

from stepwatch.exporters.output import cells
from stepwatch.stream.simulator import Job
from support.commands import Results
from support.vendor import ns

TRACKS = ["Computing", "Communication(Not Overlapped)", "Communication", "Free"]


def length(events):
    return sum(e["end_ns"] - e["start_ns"] for e in events)


@pytest.fixture
def results(request, tmp_path):
    capture, _ = write_rank(Job(framework=request.param, stages=3, run_ahead=1, level=1), tmp_path / "run", rank=4)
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
    assert cells("=cmd()", "+1", "@x", 'a,"b"\n', 7) == "'=cmd(),'+1,'@x," + '"a,""b""\n",7'
