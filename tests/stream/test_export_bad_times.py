"""A bad time in an export harms one step, and is reported. What only looks like one harms nothing."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

from stepwatch.stream.formats.staged_rows import MAX_AT_ONE_TIME
from support.exported_job import (
    FORMATS,
    MS,
    START,
    STEP_NS,
    US,
    WITH_LAUNCHES,
    ascend_events,
    exported,
    job,
    kineto_events,
    read,
    record,
    write,
)

YEAR = 365 * 86_400 * 10**9
BAD_TIMES = {
    "zero start": {"start": 0},
    "negative start": {"start": -5 * US},
    "a year late": {"start": START + YEAR},
    "a minute early": {"start": START - 60_000 * MS},
    "negative duration": {"duration": -100 * US},
    "zero duration": {"duration": 0},
    "three seconds": {"duration": 3000 * MS},
    "three steps": {"duration": 3 * STEP_NS},
    "ten years": {"duration": 10 * YEAR},
}


def damaged(kind, times, place=0):
    records = job()
    vars(record(records, kind, 3, place)).update(times)
    return records


def from_events(events, folder):
    folder.mkdir(exist_ok=True)
    (folder / "trace_view.json").write_text(json.dumps(events))
    return read(folder)


def assert_only_step_3_is_harmed(steps, truth):
    assert {number: step for number, step in steps.items() if number != 3} == {n: truth[n] for n in (1, 2, 4, 5, 6)}
    assert (steps[3].complete, steps[3].phases()) == (False, {})
    assert (steps[3].start_ns, steps[3].duration_ns) == (truth[3].start_ns, truth[3].duration_ns)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("kind", ["kernel", "collective"])
def test_bad_work_voids_only_its_step(file_format, kind, tmp_path):
    truth, _ = exported(file_format, job(), tmp_path)
    for case, times in BAD_TIMES.items():
        steps, manifest = exported(file_format, damaged(kind, times, place=10), tmp_path)
        assert_only_step_3_is_harmed(steps, truth)
        (problem,) = manifest.problems
        assert (problem.damage, (tmp_path / problem.file).exists()) == ("bad_time", True), case
        assert re.match(r"line \d+: |the (task|collective|launch arrow) .*at -?\d+ us", problem.cause)


@pytest.mark.parametrize("file_format", [*WITH_LAUNCHES, "op_summary"])
def test_a_bad_step_mark_is_put_back_between_its_neighbours(file_format, tmp_path):
    truth, _ = exported(file_format, job(), tmp_path)
    for case, times in BAD_TIMES.items():
        steps, manifest = exported(file_format, damaged("mark", times), tmp_path)
        assert_only_step_3_is_harmed(steps, truth)
        assert [problem.damage for problem in manifest.problems] == ["bad_time"], case


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
@pytest.mark.parametrize("start", [0, START + YEAR, START + 2 * MS, START + 45 * MS])
def test_a_bad_launch_does_not_stretch_the_step_that_it_falls_in(file_format, start, tmp_path):
    truth, _ = exported(file_format, job(), tmp_path)
    steps, manifest = exported(file_format, damaged("launch", {"start": start}, place=10), tmp_path)
    assert_only_step_3_is_harmed(steps, truth)
    assert [problem.damage for problem in manifest.problems] == ["bad_time"]


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
@pytest.mark.parametrize("case", ["zero start", "a year late", "negative duration", "ten years"])
def test_a_bad_host_op_is_left_out_and_costs_no_phases(file_format, case, tmp_path):
    truth, _ = exported(file_format, job(), tmp_path)
    steps, manifest = exported(file_format, damaged("op", BAD_TIMES[case]), tmp_path)
    truth[3].host_ops -= 1
    assert steps == truth
    assert [problem.cause.startswith("the op 'aten::op' at ") for problem in manifest.problems] == [True]


def test_the_report_names_the_record_as_its_file_has_it(tmp_path):
    records = damaged("kernel", {"duration": 3 * STEP_NS})
    for each in records:
        each.start -= START - 5000 * MS
    trace = {"baseTimeNanoseconds": START, "traceEvents": kineto_events(records)}
    assert [str(problem) for problem in from_events(trace, tmp_path)[1].problems] == [
        "trace_view.json, offset 0: the task 'MatMul' on stream 7 at 5020050 us, lasting 30000 us, has an impossible "
        "time: later work ran on its stream before it ended"
    ]


def test_most_kernels_at_time_zero_leave_the_other_steps_their_date(tmp_path):
    truth, _ = exported("kineto", records := job(), tmp_path / "a")
    for each in records:
        each.start = 0 if each.kind == "kernel" and each.step > 2 else each.start - (START - 50_000 * MS)
    trace = {"baseTimeNanoseconds": START - 50_000 * MS, "traceEvents": kineto_events(records)}
    steps, _ = from_events(trace, tmp_path / "b")
    assert [steps[1], steps[2]] == [truth[1], truth[2]]
    assert [(step.duration_ns, step.lost_tasks, step.phases()) for step in steps.values()][2:] == [
        (STEP_NS, 48, {})
    ] * 4


def test_a_kernel_that_never_ends_voids_its_step_in_every_format(tmp_path):
    def never_ends(file_format, change):
        truth, _ = exported(file_format, job(), tmp_path / file_format)
        change(next((tmp_path / file_format).iterdir()))
        steps, manifest = read(tmp_path / file_format)
        assert_only_step_3_is_harmed(steps, truth)
        assert len(manifest.problems) == 1

    def in_database(path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE TASK SET endNs = NULL WHERE connectionId = 3001")

    def in_trace(path):
        events = json.loads(path.read_text())
        del next(event for event in events if event["args"].get("Task Id") == 3001)["dur"]
        path.write_text(json.dumps(events))

    def in_table(path):
        path.write_text(path.read_text().replace("20186.000\t,120.000", "20186.000\t,N/A"))

    never_ends("database", in_database)
    never_ends("trace_view", in_trace)
    never_ends("kernel_details", in_table)


@pytest.mark.parametrize("file_format", FORMATS)
def test_real_overlaps_and_real_waits_are_no_damage(file_format, tmp_path):
    records = job()
    record(records, "kernel", 2).duration += 150 * US  # it ends 14 us after the next one on its stream
    waiting = record(records, "collective", 4, 5)
    for each in records:
        each.start += 5000 * MS * (each.start > waiting.start)
    waiting.duration += 5000 * MS
    record(records, "mark", 4).duration += 5000 * MS
    steps, manifest = exported(file_format, records, tmp_path)
    assert (manifest.problems, steps[4].communication_ns) == ([], 5000 * MS + 2400 * US)


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
def test_a_device_clock_that_runs_ahead_is_no_damage(file_format, tmp_path):
    records = job()
    for each in records:
        each.start -= (4 * MS + each.link % 50) * (each.kind in ("kernel", "collective"))
    steps, manifest = exported(file_format, records, tmp_path)
    assert (manifest.problems, {(s.complete, s.compute_ns) for s in steps.values()}) == ([], {(True, 5760 * US)})


def test_the_kernels_of_one_graph_may_run_inside_each_other(tmp_path):
    records = job()
    long, short = record(records, "kernel", 2, 0), record(records, "kernel", 2, 1)
    records.remove(record(records, "launch", 2, 1))
    long.duration, short.link = 380 * US, long.link
    assert exported("kineto", records, tmp_path)[1].problems == []


def test_a_table_in_another_order_is_no_damage(tmp_path):
    truth, _ = exported("kernel_details", records := job(), tmp_path)
    for key in (lambda each: each.name, lambda each: -each.start, lambda each: each.link % 7):
        steps, manifest = exported("kernel_details", sorted(records, key=key), tmp_path)
        assert (steps, manifest.problems) == (truth, [])


def test_a_queue_op_at_a_wrong_time_does_not_move_its_kernel(tmp_path):
    records = job()
    events = ascend_events(records)
    for launch in [event for event in events if event["name"] == "Node@launch"]:
        launch["tid"], link = 6, launch["args"]["connection_id"]
        queued = {"ph": "X", "pid": 1, "ts": launch["ts"], "args": {"correlation_id": link}}
        events.append(queued | {"cat": "dequeue", "name": "Dequeue@op", "tid": 6, "dur": 12})
        events.append(queued | {"cat": "enqueue", "name": "Enqueue@op", "tid": 5, "dur": 1})
    truth, _ = from_events(events, tmp_path)
    events[-1]["ts"] = f"{START // 1000 + 1500}.000"
    steps, manifest = from_events(events, tmp_path)
    assert (steps, [problem.damage for problem in manifest.problems]) == (truth, ["bad_time"])


@pytest.mark.parametrize("name", ["C:\\site\\x.py(3): f", 'getattr("a"}, x)', "\x01\\"])
@pytest.mark.parametrize("is_last", [False, True])
def test_python_frames_that_are_not_escaped_cost_no_phases(name, is_last, tmp_path):
    truth, _ = read(write("kineto", job(), tmp_path))
    frame = f'{{"ph": "X", "cat": "python_function", "name": "{name}", "pid": 9, "tid": 9, "ts": 5, "args": {{}}}}'
    parts = [json.dumps(kineto_events(job()))[1:-1], *[frame] * 3000]
    events = ",\n".join(parts if is_last else parts[::-1])
    (tmp_path / "host.pt.trace.json").write_text(f'{{"traceEvents": [{events}\n], "traceName": "x"}}')
    steps, manifest = read(tmp_path)
    assert steps == truth
    assert [(problem.count, "Python frame" in problem.cause) for problem in manifest.problems] == [(3000, True)]


def test_more_kernels_at_time_zero_than_fit_one_time_harm_only_their_step(tmp_path):
    truth, _ = exported("kineto", records := job(), tmp_path)
    events = kineto_events(records)
    at_zero = next(each for each in events if each["cat"] == "kernel" and each["args"]["correlation"] == 3000)
    at_zero["ts"] = "0.000"
    (tmp_path / "host.pt.trace.json").write_text(json.dumps(events + [at_zero] * MAX_AT_ONE_TIME))
    assert_only_step_3_is_harmed(read(tmp_path)[0], truth)


@pytest.mark.parametrize("file_format", ["kineto", "trace_view", "kernel_details"])
def test_work_with_no_stream_to_judge_it_by_cannot_swallow_the_next_step(file_format, tmp_path):
    def alone_on_its_stream(records):
        last = record(records, "collective", 3, 10)
        return [each for each in records if each.link % 1000 % 3 != 2 or each.link == last.link]

    truth, _ = exported(file_format, alone_on_its_stream(job()), tmp_path)
    records = alone_on_its_stream(damaged("collective", {"duration": 2 * STEP_NS}, place=10))
    steps, manifest = exported(file_format, records, tmp_path)
    assert_only_step_3_is_harmed(steps, truth)
    assert ["the whole of the next step" in problem.cause for problem in manifest.problems] == [True]


@pytest.mark.parametrize(("overlapping", "problems"), [([3], 1), ([1, 2, 3, 4, 5, 6], 0)])
def test_a_long_overlap_is_damage_only_if_the_kernel_does_not_always_overlap(overlapping, problems, tmp_path):
    records = [each for each in job() if each.link % 1000 < 2]
    for step in range(1, 7):
        record(records, "kernel", step, 1).duration = 2 * MS
        record(records, "kernel", step, 0).duration = MS if step in overlapping else 100 * US
    assert len(exported("kineto", records, tmp_path)[1].problems) == problems


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
def test_work_between_a_programs_own_marks_is_no_damage(file_format, tmp_path):
    records = job()
    for step in range(1, 7):
        record(records, "mark", step).duration = 7 * MS
    steps, manifest = exported(file_format, records, tmp_path)
    assert not manifest.problems
    assert all(step.complete and step.phases() for step in steps.values())


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
def test_a_collective_may_outlast_the_next_step_if_its_stream_waits_for_it(file_format, tmp_path):
    records = job()
    record(records, "collective", 2, -1).duration += 25 * MS
    for each in records:
        each.start += 25 * MS * (each.kind == "collective" and each.step > 2)
    steps, manifest = exported(file_format, records, tmp_path)
    assert not manifest.problems
    assert all(step.complete for step in steps.values())
