"""Work that an export lacks is not free time, and a launch that never had any work is not lost."""

import json

import pytest

from support.exported_job import (
    MS,
    ON_DEVICE,
    START,
    STEP_NS,
    US,
    WITH_LAUNCHES,
    Record,
    ascend_events,
    exported,
    job,
    kineto_events,
    read,
    record,
)


def without_work(records, *steps):
    return [each for each in records if not (each.kind in ON_DEVICE and each.step in steps)]


def with_calls(folder, *calls):
    """The steps of the job as a Kineto trace, with more calls in step 3 that have no kernel."""
    more = [
        {"ph": "X", "cat": "cuda_runtime", "name": name, "pid": 9, "tid": thread, "dur": duration}
        | {"ts": START // 1000 + 20_000 + at, "args": {"correlation": 3900 + place}}
        for place, (name, thread, at, duration) in enumerate(calls)
    ]
    (folder / "host.pt.trace.json").write_text(json.dumps({"traceEvents": kineto_events(job()) + more}))
    return read(folder)[0]


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
@pytest.mark.parametrize("missing", [(1,), (3,), (5, 6)])
def test_steps_whose_kernels_are_missing_have_lost_tasks_and_no_phases(file_format, missing, tmp_path):
    truth, _ = exported(file_format, job(), tmp_path)
    steps, _ = exported(file_format, without_work(job(), *missing), tmp_path)
    for number in missing:
        step = steps.pop(number)
        assert (step.duration_ns, step.phases(), step.complete) == (STEP_NS, {}, False)
        assert step.lost_tasks >= 70  # the last two are launched just before the capture ends
    assert steps == {number: step for number, step in truth.items() if number not in missing}


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
def test_work_that_was_launched_as_the_capture_ended_is_not_lost(file_format, tmp_path):
    records = job()
    records.remove(record(records, "collective", 6, -1))
    assert all(step.complete for step in exported(file_format, records, tmp_path)[0].values())


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
@pytest.mark.parametrize("has_marks", [True, False])
def test_launches_that_are_left_from_the_warm_up_are_not_lost(file_format, has_marks, tmp_path):
    records = [each for each in job() if has_marks or each.kind != "mark"]
    truth, _ = exported(file_format, records, tmp_path)
    warm_up = [Record("launch", 0, "MatMul", START - 90 * MS + n * 100 * US, 10 * US, n + 1) for n in range(800)]
    steps, manifest = exported(file_format, warm_up + records, tmp_path)
    assert (steps, manifest.problems) == (truth, [])


@pytest.mark.parametrize(
    ("calls", "lost"),
    [
        ([("cuLaunchKernelEx", 9, 100, 5)], 1),
        ([("hipExtModuleLaunchKernel", 8, 100, 5)], 1),
        ([("cudaGraphLaunch", 9, 100, 5)], 1),
        ([("cudaLaunchHostFunc", 9, 100, 5), ("cudaMemsetAsync", 9, 110, 5), ("cudaEventRecord", 9, 120, 5)], 0),
        ([("cudaStreamBeginCapture", 9, 70, 5), ("cudaLaunchKernel", 8, 80, 5), ("cudaStreamEndCapture", 9, 90, 5)], 0),
        ([("cudaStreamBeginCapture", 9, 70, 5), ("cudaStreamEndCapture", 9, 80, 5), ("cudaLaunchKernel", 9, 90, 5)], 1),
        ([("cuLaunchKernel", 9, 32, 5)], 0),  # inside the runtime's call
        ([("cudaLaunchKernelExC", 9, 28, 15)], 0),  # around it
    ],
)
def test_only_calls_that_must_make_a_kernel_can_lose_one(calls, lost, tmp_path):
    assert [step.lost_tasks for step in with_calls(tmp_path, *calls).values()] == [0, 0, lost, 0, 0, 0]


def test_an_op_that_never_has_work_is_not_lost(tmp_path):
    records = job()
    for step in (2, 4):
        for each in records:
            each.link += each.step == step and each.link % 1000 >= 10
        records.append(Record("launch", step, "hcom_broadcast_", record(records, "op", step, 9).start + 90 * US, US))
        records[-1].link = step * 1000 + 10
    assert all(step.complete for step in exported("trace_view", records, tmp_path)[0].values())


def test_iterations_that_were_not_exported_have_a_duration_no_phases_and_a_note(tmp_path):
    steps, manifest = exported("op_summary", without_work(job(), 1, 3, 4, 5, 6), tmp_path)
    assert [(step.duration_ns, step.compute_ns) for step in steps.values()] == [
        (STEP_NS, 5760 * US if number == 2 else None) for number in range(1, 7)
    ]
    assert [step.complete for step in steps.values()] == [False, True, False, False, False, False]
    assert ["no kernels of device 0 in 5 steps" in note for note in manifest.notes] == [True]


@pytest.mark.parametrize("file_format", ["trace_view", "arrows", "database"])
@pytest.mark.parametrize("has_launch", [True, False])
def test_work_of_the_warm_up_that_still_runs_is_no_part_of_the_first_step(file_format, has_launch, tmp_path):
    first_four = {each.link for each in job() if each.kind == "op" and each.link < 1004}
    warm_up = [Record("launch", 0, "Adam", START - MS, US, 1), Record("kernel", 0, "Adam", START - 500 * US, MS, 1)]
    records = warm_up[0 if has_launch else 1 :] + [each for each in job() if each.link not in first_four]
    steps, _ = exported(file_format, records, tmp_path)
    assert (steps[1].duration_ns, steps[1].compute_ns, steps[1].complete) == (9500 * US, 45 * 120 * US, True)


@pytest.mark.parametrize("is_linked", [True, False])
def test_a_graphs_execution_without_its_tasks_is_lost_if_others_have_theirs(is_linked, tmp_path):
    """Each step executes a graph before its other work. In step 3 the graph's tasks are missing."""
    events = ascend_events(job())
    for step in range(1, 7):
        at, link = (START + (step - 1) * STEP_NS) // US, step * 1000 - 1
        call = {"name": "AscendCL@aclmdlRIExecuteAsync", "pid": 2048, "tid": 5, "ts": at + 2}
        events.append({"ph": "X", "dur": 2, "args": {"item_id": "0", "connection_id": link}} | call)
        if step != 3:
            args = {"Task Type": "MODEL_EXECUTE", "Task Id": link} | ({"connection_id": link} if is_linked else {})
            events.append(
                {"ph": "X", "name": "MODEL_EXECUTE", "pid": 2080, "tid": 2, "ts": at + 8, "dur": 2, "args": args}
            )
    (tmp_path / "trace_view.json").write_text(json.dumps(events))
    steps = read(tmp_path)[0].values()
    assert [step.step for step in steps if not (step.complete and step.phases())] == ([3] if is_linked else [])
