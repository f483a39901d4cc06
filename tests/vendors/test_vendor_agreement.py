"""Formats for which no real file is public: the vendor's own readers and ours, on the simulator's files."""

import re
import shutil
from dataclasses import replace

import pytest

from stepwatch.stream.simulator import Job
from support.commands import Results, analyze
from support.jobs import FINISHED_MODES, MODES, write_rank
from support.vendor import add_msprof_files, msprof_export, ns, torch_npu_ops

# The phases of an MC2 kernel, which come from aicpu.data, and the simulator's mstx texts.
NO_TASK = re.compile(r"(StartServer|Task[A-Z]\w+|Finalize|train) \d|batch ready")
_BARE = re.compile("(?<=^Enqueue)@.*")  # torch_npu's reader leaves the op out of an enqueue's name
_NUMBER = r"_(-?\d+)(?=_\d+$)"  # of a collective within its group
EXPORT_FORMATS = "msprof_*.db", "*/msprof_[0-9]*.json"
BUSY = {"stages": 3, "microbatches": 3, "layers": 2, "run_ahead": 1, "fault_every": 2, "seed": 7}


@pytest.mark.parametrize("job", FINISHED_MODES.values(), ids=FINISHED_MODES)
def test_msprof_agrees_on_every_task_collective_and_total(job, tmp_path):
    # A wrap that falls on a mix kernel has its own test.
    job = replace(job, **BUSY, first_task_id=min(job.first_task_id, 65_529))
    # So have a warm-up's collectives that run on after recording has begun.
    job = replace(job, run_ahead=0) if job.warm_up_steps else job
    capture, _ = write_rank(job, tmp_path / "run", rank=2)
    theirs = msprof_export(next(capture.glob("PROF_*"), capture))
    ours = Results.of(capture, tmp_path / "out")
    # The vendor has only its Python path for the 910A, which rounds times through floats.
    tolerance = 0 if theirs.native else 256

    def assert_same(own, expected):
        assert len(own) == len(expected) > 0
        for (*name, start, length), (*their_name, their_start, their_length) in zip(
            *map(sorted, (own, expected)), strict=True
        ):
            assert (name, length) == (their_name, their_length)
            assert abs(start - their_start) <= tolerance

    def tasks(events):
        known = [e for e in events if "Task Id" in e.get("args", {}) and not NO_TASK.match(e["name"])]
        # The 950 logs no stream. For tasks that the AI CPU made, the vendor finds one in aicpu.data.
        return [
            (
                e["args"]["Physic Stream Id"] * (job.chip != "950" or "_SQE" not in e["name"]),
                e["args"]["Task Id"],
                e["name"],
                *extent(e),
            )
            for e in known
        ]

    def extent(event):
        return event["start_ns"], event["end_ns"] - event["start_ns"]

    assert_same(tasks(ours.slices("Ascend Hardware")), tasks(theirs.slices("Ascend Hardware")))
    operators = [e for e in theirs.slices("Communication") if "data_type" in e["args"] and "link type" not in e["args"]]
    assert_same(*([(e["name"], *extent(e)) for e in events] for events in (ours.slices("HCCL"), operators)))
    if job.mstx:
        both = ours.slices("Ascend Hardware"), theirs.slices("Ascend Hardware")
        assert_same(*([(e["name"], *extent(e)) for e in events if NO_TASK.match(e["name"])] for events in both))
    totals = dict.fromkeys(theirs.overlap_ns(), 0)
    for event in ours.slices("Overlap Analysis"):
        if event["name"] in totals:
            totals[event["name"]] += extent(event)[1]
    assert totals == theirs.overlap_ns()


def test_msprof_numbers_the_warm_ups_collectives_that_run_late_and_we_do_not(tmp_path):
    """Numbers that start at the first recorded launch are the same on all ranks."""
    capture, truth = write_rank(replace(MODES["ffts-level1"], **BUSY), tmp_path / "run", rank=2)
    theirs = [e for e in msprof_export(next(capture.glob("PROF_*"))).slices("Communication") if "count" in e["args"]]
    ours = Results.of(capture, tmp_path / "out").slices("HCCL")
    theirs, ours = ([e for e in events if "allReduce" in e["name"]] for events in (theirs, ours))
    late = sum(e["start_ns"] < truth[0].start_ns for e in theirs)
    assert late > 0
    their_numbers, our_numbers = ([int(re.search(_NUMBER, e["name"])[1]) for e in each] for each in (theirs, ours))
    assert their_numbers == list(range(len(theirs)))
    assert our_numbers == [*range(-1, -late - 1, -1), *range(len(theirs) - late)]


def test_msprof_loses_a_mix_kernel_on_which_the_ids_wrap(tmp_path):
    capture, truth = write_rank(replace(MODES["aicpu-level1-wrap"], **BUSY), tmp_path / "run", rank=2)
    theirs = msprof_export(next(capture.glob("PROF_*")))
    assert [step["compute_ns"] for step in analyze(capture)] == [step.compute_ns for step in truth]
    assert [e["args"]["Task Id"] for e in theirs.slices("Ascend Hardware") if e["name"] == "MIX_AIC"] == [0]


@pytest.mark.parametrize("mode", ["static", "950-static", "910a-static"])
def test_msprof_agrees_on_the_step_trace(mode, tmp_path):
    capture, _ = write_rank(MODES[mode], tmp_path / "run")
    rows = msprof_export(next(capture.glob("PROF_*"))).tables["step_trace"]
    # The vendor's table ends an iteration one task before the model does.
    expected = [(int(row["Iteration ID"]), ns(row["Iteration Time(us)"]) + 600) for row in rows]
    assert [(step["step"], step["duration_ns"]) for step in analyze(capture)] == expected


def test_torch_npu_agrees_on_every_op_and_queue_range(tmp_path):
    capture, _ = write_rank(Job(framework="torch", details=True), tmp_path / "run")
    theirs = torch_npu_ops(capture)
    events = Results.of(capture, tmp_path / "out").slices("Python")
    for kind, category in (("ops", "cpu_op"), ("enqueues", "enqueue"), ("dequeues", "dequeue")):
        ours = sorted(
            (e["start_ns"], e["end_ns"], e["tid"], _BARE.sub("", e["name"])) for e in events if e["cat"] == category
        )
        assert ours == sorted((r["start_ns"], r["end_ns"], r["tid"], r["name"]) for r in theirs[kind])
    own, op = (next(e for e in each if e["name"] == "aten::matmul") for each in (events, theirs["ops"]))
    for key in ("Input Dims", "Input type", "Call stack", "Sequence number"):
        assert str(own["args"][key]) == str(op["args"][key]).replace("\r\n", "")


@pytest.mark.parametrize("job", FINISHED_MODES.values(), ids=FINISHED_MODES)
def test_msprofs_exports_give_the_steps_of_the_raw_files(job, tmp_path):
    job = replace(job, **BUSY, first_task_id=min(job.first_task_id, 65_529))
    capture, _ = write_rank(job, tmp_path / "run", rank=2)
    raw, prof = analyze(capture), next(capture.glob("PROF_*"), capture)
    add_msprof_files(prof, *EXPORT_FORMATS)
    for folder in prof.glob("*/data"):
        shutil.rmtree(folder)
    names = "step", "duration_ns", "compute_ns", "communication_ns", "bubble_ns", "kernels"
    for form in EXPORT_FORMATS:
        for path in prof.glob(form):
            exported = [step[name] for step in analyze(capture) for name in names]
            expected = [step[name] for step in raw for name in names]
            # In an export, the first step also gets the last event tasks of the warm-up.
            assert exported == pytest.approx(expected, abs=1000 + 500 * job.warm_up_steps, rel=0), form
            path.unlink()
