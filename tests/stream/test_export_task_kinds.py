"""A task counts as what it is, and every format of a capture gives the same span."""

import json
import sqlite3
from contextlib import closing

import pytest

from support.commands import Results, analyze
from support.exported_job import MS, START, US, ascend_events, exported, job, kineto_events, read, record, write


def from_events(events, folder):
    (folder / "trace_view.json").write_text(json.dumps(events))
    return read(folder)


def without_marks():
    return [each for each in job(steps=1) if each.kind != "mark"]


def test_kernels_of_the_type_other_are_compute_and_its_copies_are_not(tmp_path):
    records = job(steps=1)
    for place, name in enumerate(["MEMCPY_ASYNC", "EVENT_WAIT", "Notify Wait", "Reduce_Inline", "ReduceSum7", "RMS"]):
        record(records, "kernel", 1, place).name = name
    events = json.loads(json.dumps(ascend_events(records)).replace("AI_CORE", "Other"))
    (step,) = from_events(events, tmp_path)[0].values()
    assert (step.kernels, step.compute_ns, step.complete) == (44, 44 * 120 * US, True)


@pytest.mark.parametrize(
    ("name", "task_type"), [("N/A", "PLACE_HOLDER_SQE"), ("N/A", "SDMA_SQE"), ("wait", "EVENT_WAIT_SQE")]
)
def test_control_tasks_in_a_table_are_no_kernels(name, task_type, tmp_path):
    header = "Op Name,Task Type,Task Start Time(us),Task Duration(us)\n"
    controls = f"{name},{task_type},1750000000000000,5\n{name},{task_type},1750000000000900,5\n"
    for rows, expected in ((controls, (0, 0)), (f"{controls}Add,AI_CORE,1750000000001000,30\n", (1, 30 * US))):
        (tmp_path / "op_summary_1.csv").write_text(header + rows)
        (span,) = read(tmp_path)[0].values()
        assert (span.kernels, span.compute_ns) == expected


@pytest.mark.parametrize(
    "name",
    [
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void aiter::cross_device_reduce_2stage<half, 8>(x)",
        "mscclKernel_Sum_half_LL(x)",
        "NCCLDEVKERNEL_ALLREDUCE_SUM(x)",
    ],
)
def test_other_libraries_collectives_are_communication(name, tmp_path):
    events = [each | {"name": name} if "nccl" in each["name"] else each for each in kineto_events(job(steps=1))]
    (step,) = from_events(events, tmp_path)[0].values()
    assert (step.kernels, step.compute_ns, step.communication_ns) == (48, 5760 * US, 2400 * US)


def test_a_database_and_a_trace_have_the_vendors_window(tmp_path):
    """It takes in copies and events, but not the tasks that switch the profiler on and off."""
    extra = {"PROFILING_ENABLE": START - 900 * US, "MEMCPY_ASYNC": START - 500 * US, "EVENT_RECORD": START + 10 * MS}
    with closing(sqlite3.connect(next(write("database", without_marks(), tmp_path / "a").iterdir()))) as database:
        for number, (name, start) in enumerate(extra.items(), 9000):
            database.execute("INSERT INTO STRING_IDS VALUES (?, ?)", (name, number))
            database.execute("INSERT INTO TASK VALUES (?, ?, 0, -1, ?, ?, 2, ?)", (start, start + US, *[number] * 3))
        database.commit()
    tasks = [
        {"ph": "X", "name": name, "pid": 2080, "tid": 2, "ts": start // 1000, "dur": 1, "args": {"Task Type": name}}
        for name, start in extra.items()
    ]
    (tmp_path / "b").mkdir()
    for steps, _ in (read(tmp_path / "a"), from_events(ascend_events(without_marks()) + tasks, tmp_path / "b")):
        assert (steps[None].start_ns, steps[None].duration_ns) == (START - 500 * US, 10_501 * US)


def test_arrows_link_the_kernels_of_a_trace_that_has_other_calls_but_no_launches(tmp_path):
    truth, _ = exported("arrows", job(), tmp_path)
    call = {"ph": "X", "name": "AscendCL@aclrtMemcpy", "pid": 2048, "tid": 5, "ts": START // 1000, "dur": 1}
    events = [call | {"args": {"item_id": "0", "connection_id": 1}}, *ascend_events(job(), arrows=True)]
    assert from_events(events, tmp_path)[0] == truth


@pytest.mark.parametrize("rename", [lambda rank, pid: f"[TP0{rank}] {pid}", lambda rank, pid: pid + 100 * rank])
def test_a_trace_of_merged_ranks_is_refused(rename, tmp_path):
    events = [each | {"pid": rename(rank, each["pid"])} for rank in (0, 1) for each in kineto_events(job(steps=1))]
    steps, manifest = from_events(events, tmp_path)
    assert (steps, ["merges the traces of several ranks" in each.cause for each in manifest.problems]) == ({}, [True])


def test_a_rank_with_only_its_step_table_has_the_steps_of_that(tmp_path):
    header = "Device_id,Step,Computing,Communication(Not Overlapped),Overlapped,Free,Bubble,Preparing\n"
    write("kernel_details", job(steps=2), tmp_path / "rank_0_ascend_pt/ASCEND_PROFILER_OUTPUT")
    for rank in (0, 1):
        (output := tmp_path / f"rank_{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True, exist_ok=True)
        (output.parent / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": rank}))
        (output / "step_trace_time.csv").write_text(
            f"{header}{rank},1,400.5,300,20,100,50,7\n{rank},2,400,300,0,90,0,0\n"
        )
    steps = analyze(tmp_path)
    assert [(step["rank"], step["step"], step["kernels"]) for step in steps] == [
        (0, 1, 48),
        (0, 2, 48),
        (1, 1, None),
        (1, 2, None),
    ]
    names = "device", "duration_ns", "compute_ns", "communication_ns", "bubble_ns", "free_ns"
    assert [steps[2][name] for name in names] == [1, 807_500, 400_500, 250_000, 50_000, 107_000]


def test_matrix_products_on_a_gpu_share_a_type(tmp_path):
    types = {
        "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x128_16x4_nn_align4>(x::Params)": "Gemm",
        "void cutlass::Kernel2<cutlass_80_wmma_tensorop_bf16_s161616gemm_bf16_32x32_tn>(x::Params)": "Gemm",
        "ampere_sgemm_32x128_tn": "Gemm",
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT": "Gemm",
        "Cijk_Ailk_Bljk_BBS_BH_MT256x128x64": "Gemm",
        "std::enable_if<!(false), void>::type internal::gemvx::kernel<int, int, float>(x)": "Gemv",
        "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32": "Conv",
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<cute::gemm>>>(x)": "Attention",
        "void cutlass::Kernel<my::row_sum<8>>(x)": "RowSum",
        "void fbgemm_gpu::permute_kernel<int>(x)": "PermuteKernel",
    }
    records = job(steps=1)
    for place, name in enumerate(types):
        record(records, "kernel", 1, place).name = name
    rows = Results.of(write("kineto", records, tmp_path / "run/capture"), tmp_path / "out").table("kernel_details")
    assert {row["Name"]: row["Type"] for row in rows if row["Name"] in types} == types


def test_a_graphs_execution_links_its_kernels_though_it_has_no_arrow(tmp_path):
    events = ascend_events([each for each in job(steps=1) if each.kind in ("mark", "op", "kernel")])
    for event in events:
        event["args"] |= {"Model Id": 1} if "Task Type" in event["args"] else {}
    execution = {"ph": "X", "tid": 5, "ts": START // 1000 + 1, "dur": 1}
    events += [
        execution | {"pid": 2048, "name": "AscendCL@aclmdlRIExecuteAsync", "args": {"item_id": 0, "connection_id": 7}},
        execution | {"pid": 2080, "name": "MODEL_EXECUTE", "args": {"Task Type": "MODEL_EXECUTE", "connection_id": 7}},
        {"ph": "s", "cat": "HostToDevice", "id": 1, "pid": 2048, "tid": 5, "ts": START // 1000 - 5},
    ]
    assert from_events(events, tmp_path)[0][1].linked_kernels == 48
