"""One step, or a capture without marks, that is larger than a trace file may be."""

from collections import Counter

import pytest

from stepwatch.stream.simulator import Job
from support.commands import Results
from support.files import append, torch_range
from support.jobs import write_rank
from support.perfetto import assert_loads_whole

JOBS = {
    "one step": Job(framework="torch", level=1, steps=1, layers=6),
    "the host runs ahead": Job(level=1, steps=3, layers=4, run_ahead=1),
    "no marks": Job(framework="none", marks="none", level=1, steps=2, layers=4),
    "device marks": Job(graph="static", marks="device", level=1, steps=2, layers=6),
}
SUMMED_LAYERS = "Overlap Analysis", "Scope Layer"  # a slice of these may be cut in two at the edge of a part


def parts_of(results):
    paths = results.trace_path.parent.glob("trace_view*.json")
    for results.trace_path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        yield results


def events_in(parts):
    events, summed, arrows = Counter(), Counter(), 0
    for event in (event for part in parts for event in part.events()):
        if event["ph"] in "sf":
            arrows += 1
        elif event["layer"] == "Overlap Analysis":
            summed[event["name"]] += event["end_ns"] - event["start_ns"]
        elif event["layer"] not in SUMMED_LAYERS:
            events[event["layer"], event["name"], event["start_ns"], event["end_ns"]] += 1
    return events, summed, arrows


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_each_event_is_in_exactly_one_part(job, tmp_path):
    capture, _ = write_rank(job, tmp_path / "run")
    whole = Results.of(capture, tmp_path / "whole")
    limit = whole.trace_path.stat().st_size // (4 * job.steps)
    split = Results.of(capture, tmp_path / "split", "--max-trace-mb", limit / 1e6)
    sizes = [part.trace_path.stat().st_size for part in parts_of(split)]
    assert max(sizes) <= limit
    assert len(sizes) <= 10 * job.steps
    events, summed, arrows = events_in(parts_of(split))
    all_events, all_summed, all_arrows = events_in([whole])
    assert (events, summed) == (all_events, all_summed)
    # All tasks of a static graph have one launch, so most of them are in another part than that.
    assert (0 if job.graph == "static" else 0.75 * all_arrows) <= arrows <= all_arrows


def test_each_part_loads_in_perfetto(tmp_path, perfetto):
    capture, _ = write_rank(JOBS["one step"], tmp_path / "run")
    limit = Results.of(capture, tmp_path / "whole").trace_path.stat().st_size / 2.5
    split = Results.of(capture, tmp_path / "split", "--max-trace-mb", limit / 1e6)
    assert len([assert_loads_whole(perfetto, part) for part in parts_of(split)]) >= 3


def test_only_events_of_one_moment_are_never_parted(tmp_path):
    ops = [torch_range("aten::add", 10 * n, 10 * n + 5) for n in range(1, 2000)]
    ops += [torch_range("aten::crowd", 7003, 7004, thread=2)] * 1000 + [torch_range("ProfilerStep#1", 1, 30_000)]
    append(tmp_path / "run/h_1_20260101000000000_ascend_pt/FRAMEWORK/torch.op_range", b"".join(ops))
    split = Results.of(tmp_path / "run", tmp_path / "out", "--counter-mhz", 1000, "--max-trace-mb", 0.05)
    too_large = [part.events() for part in parts_of(split) if part.trace_path.stat().st_size > 50_000]
    assert [Counter(event["name"] for event in events) for events in too_large] == [{"aten::crowd": 1000}]
    assert events_in(parts_of(split))[0].total() == len(ops)
