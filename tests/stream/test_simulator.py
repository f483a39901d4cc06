"""The simulator keeps its promises, and the vendor's readers find in its files what it meant."""

import json
import re
import struct
from dataclasses import replace
from itertools import islice, pairwise

import pytest

from stepwatch.stream.simulator import LAYOUTS, Fault, Job, TrueStep, simulate
from support.jobs import FINISHED_MODES, MODES, steps_of, write_rank, writes_of
from support.vendor import msprof_export, ns, torch_npu_ops

MS = 1_000_000


def export(job, root):
    capture, steps = write_rank(job, root)
    return msprof_export(next(capture.glob("PROF_*"), capture)), steps


@pytest.mark.parametrize("job", MODES.values(), ids=MODES)
def test_items_come_in_time_order_and_phases_add_up(job):
    job = replace(job, steps=4, stages=3, microbatches=4, windows=2, gap_steps=3, run_ahead=2, fault_every=2)
    items = list(simulate(job))
    assert all(a.at_ns <= b.at_ns for a, b in pairwise(items))
    for rank in range(job.ranks):
        steps = [item for item in items if isinstance(item, TrueStep) and item.rank == rank]
        assert [step.step for step in steps] == [1, 2, 3, 4, 8, 9, 10, 11]
        assert len({step.capture for step in steps}) == 2
        assert all(a.at_ns <= b.start_ns for a, b in pairwise(steps))
        for step in steps:
            phases = (step.compute_ns, step.communication_ns, step.bubble_ns, step.free_ns)
            assert min(phases) > 0
            assert sum(phases) == step.duration_ns


@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("microbatches", [1, 3, 6])
def test_every_pipeline_shape_finishes(stages, microbatches):
    steps = steps_of(Job(stages=stages, replicas=1, microbatches=microbatches, steps=2))
    assert [step.bubble_ns > 0 for step in steps] == [stages > 1] * 2


def test_the_seed_alone_decides_the_bytes():
    assert list(simulate(Job())) == list(simulate(Job()))
    assert list(simulate(Job())) != list(simulate(Job(seed=1)))


@pytest.mark.parametrize("job", [Job(windows=0), Job(steps=10**12)])
def test_an_endless_job_is_lazy(job):
    assert len(list(islice(simulate(job), 3000))) == 3000


@pytest.mark.parametrize(("kind", "phase"), [("slow", "compute_ns"), ("bubble", "bubble_ns"), ("stall", "free_ns")])
def test_a_fault_lands_in_its_phase(kind, phase):
    before = steps_of(Job(), rank=1)[2]
    after = steps_of(Job(faults=(Fault(3, 1, kind, 50 * MS),)), rank=1)[2]
    # The peer may already be waiting, which takes a little off the transfers that follow.
    assert getattr(after, phase) - getattr(before, phase) == pytest.approx(50 * MS, abs=3 * MS)


def test_skew_changes_the_device_files_but_not_the_truth():
    early, late = Job(skew_ns=40_000), Job(skew_ns=-40_000)
    assert steps_of(early) == steps_of(late)
    assert writes_of(early, "task_track") == writes_of(late, "task_track")
    assert writes_of(early, "stars_soc") != writes_of(late, "stars_soc")


def test_device_slices_land_whole_and_cut_records():
    writes = writes_of(Job(stages=1, replicas=1, slice_bytes=4096), "stars_soc")
    slices = writes[::2]
    assert [write.path for write in writes[1::2]] == [f"{write.path}.done" for write in slices]
    assert len(slices) > 3
    assert all(len(write.data) >= 4096 and len(write.data) % 64 for write in slices[:-1])
    counters = [head >> 6 & 15 for (head,) in struct.iter_unpack("<H62x", b"".join(write.data for write in slices))]
    assert counters == [number % 16 for number in range(len(counters))]


def joined(job, part):
    return b"".join(write.data for write in writes_of(job, part) if not write.path.endswith(".done"))


def test_a_warm_up_keeps_its_launches_and_loses_the_device_slices_that_fill():
    whole = Job(stages=1, replicas=1, framework="torch")
    cut = replace(whole, slice_bytes=2048)
    assert steps_of(cut) == steps_of(whole)
    assert [step.step for step in steps_of(cut)] == [1, 2, 3, 4]

    recording_began = writes_of(cut, "start_info")[0].at_ns
    assert writes_of(cut, "task_track")[0].at_ns < recording_began < steps_of(cut)[0].start_ns
    assert joined(cut, "task_track") == joined(whole, "task_track")
    assert joined(cut, "op_range").count(b"DataLoader)") == 4

    first = writes_of(cut, "stars_soc")[0]
    assert first.path.endswith("slice_0")
    assert first.at_ns >= recording_began
    log, kept = joined(whole, "stars_soc"), joined(cut, "stars_soc")
    assert log.endswith(kept)
    assert len(log) - len(kept) == len(first.data)
    assert len(kept) % 64


@pytest.mark.parametrize(("gap_steps", "wait", "second"), [(0, 0, 4), (1, 0, 4), (3, 2, 6)])
def test_a_warm_up_step_is_part_of_the_gap_between_windows(gap_steps, wait, second):
    job = Job(framework="torch", steps=2, windows=2, gap_steps=gap_steps)
    assert [step.step for step in steps_of(job)] == [1, 2, second, second + 1]
    schedule = json.loads(writes_of(job, "profiler_info")[0].data)["config"]["common_config"]["schedule"]
    assert (schedule["wait"], schedule["warmup"], schedule["active"]) == (wait, 1, 2)


@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_a_context_parallel_ring_is_communication_in_unlisted_groups(replicas):
    job = Job(stages=1, replicas=replicas, framework="torch", context_parallel=True)
    for ring, plain in zip(steps_of(job), steps_of(replace(job, context_parallel=False)), strict=True):
        assert ring.bubble_ns == 0
        assert ring.communication_ns > plain.communication_ns
    pairs = set(re.findall(rb":group\d+_p2p_(\d)_(\d)\n", joined(job, "hash_dic")))
    assert pairs == {tuple(sorted((b"%d" % rank, b"%d" % ((rank + 1) % replicas)))) for rank in range(replicas)}
    metadata = writes_of(job, "profiler_metadata")[0].data
    assert b"p2p" not in metadata
    assert json.loads(metadata)["distributed_args"]["context_parallel_size"] == replicas


@pytest.mark.parametrize("name", LAYOUTS)
def test_op_range_has_its_layout_and_its_bursts(name):
    layout = LAYOUTS[name]
    job = Job(stages=1, replicas=1, framework=layout.framework, layout=name, details=True, queue_records=100)
    writes = writes_of(job, "op_range")
    data = b"".join(write.data for write in writes)
    edges = [0]
    while edges[-1] < len(data):
        _, length, field = struct.unpack_from(f"<HI{layout.fixed_bytes}xH", data, edges[-1])
        assert field == layout.name_field
        edges.append(edges[-1] + 6 + length)
    assert edges[-1] == len(data)
    assert len(writes) > 1
    assert (len(writes[0].data) in edges) != layout.torn


def test_groups_are_known_only_at_stop():
    job = Job()
    metadata = writes_of(job, "profiler_metadata")
    assert min(write.at_ns for write in metadata) > steps_of(job, rank=3)[-1].at_ns
    groups = json.loads(next(write.data for write in metadata if steps_of(job)[0].capture in write.path))
    ranks = {group["group_name"]: group["global_ranks"] for group in groups["parallel_group_info"].values()}
    assert ranks == {"default_group": [0, 1, 2, 3], "dp": [0, 1], "pp": [0, 2]}


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 0},
        {"chip": "310"},
        {"layout": "torch-6.0"},
        {"chip": "910a", "collectives": "mc2"},
        {"flat": True},
        {"warm_up": True},
        {"context_parallel": True},
        {"faults": (Fault(1, 4, "slow", MS),)},
        {"stages": 1, "faults": (Fault(1, 0, "bubble", MS),)},
    ],
)
def test_impossible_jobs_are_refused(settings):
    with pytest.raises(ValueError):
        Job(**settings)


@pytest.mark.parametrize("job", FINISHED_MODES.values(), ids=FINISHED_MODES)
def test_msprof_finds_the_true_totals(job, tmp_path):
    # A host that runs ahead leaves warm-up work in the export, and that work is in no true step.
    found, steps = export(replace(job, warm_up=False) if job.run_ahead else job, tmp_path)
    assert found.native == (job.chip != "910a")
    totals = found.overlap_ns()
    exposed = sum(step.communication_ns + step.bubble_ns for step in steps)
    assert totals["Computing"] == sum(step.compute_ns for step in steps)
    assert totals["Communication(Not Overlapped)"] == exposed
    assert totals["Communication"] == exposed + sum(step.overlapped_ns for step in steps)
    kernels = [
        row
        for row in found.tables["op_summary"]
        if not row["Op Name"].startswith("hcom_") and "AicpuKernel" not in row["Op Name"]
    ]
    assert len(kernels) == sum(step.kernels for step in steps)


def test_msprof_finds_the_true_iterations(tmp_path):
    found, steps = export(MODES["static"], tmp_path)
    rows = found.tables["step_trace"]
    assert [int(row["Iteration ID"]) for row in rows] == [step.step for step in steps]
    # The table ends an iteration at its "iteration end" tag, one task before the "model end" that ends a step.
    assert [ns(row["Iteration Time(us)"]) for row in rows] == [step.duration_ns - 600 for step in steps]


def test_torch_npu_finds_the_true_steps_and_queue_pairs(tmp_path):
    capture, steps = write_rank(Job(framework="torch", details=True), tmp_path)
    found = torch_npu_ops(capture)
    marks = [(op["name"], op["start_ns"], op["end_ns"]) for op in found["ops"] if "ProfilerStep#" in op["name"]]
    assert marks[:-1] == [(f"ProfilerStep#{step.step}", step.start_ns, step.at_ns) for step in steps]
    ids = [[record["args"]["correlation_id"] for record in found[side]] for side in ("enqueues", "dequeues")]
    assert ids[0] == ids[1] == list(range(ids[0][0], ids[0][-1] + 1))
    assert sum("@aclnn" in record["name"] for record in found["dequeues"]) == sum(step.kernels for step in steps)
    matmul = next(op for op in found["ops"] if op["name"] == "aten::matmul")
    assert matmul["args"]["Input Dims"].startswith("8,2048,4096")
