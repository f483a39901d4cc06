"""MindSpore on GPUs and CPUs."""

import json
import struct

import pytest

from support.commands import Daemon, read_csv
from support.files import write_files
from support.legacy import UNIX_NS, US, Analysed, gpu_job, keyed

PHASES = {"compute": 400, "communication": 150, "bubble": 200, "free": 250}
HOST_INFO = "tid,pid,parent_pid,module_name,event,stage,level,start_end,custom_info,memory_usage(kB),time_stamp(us)\n"


def assert_same(ours, theirs, key, but=()):
    """The vendor adds 32-bit floats, and prints six digits."""
    ours, theirs = keyed(ours, key), keyed(theirs, key)
    assert ours.keys() == theirs.keys()
    for name, row in theirs.items():
        assert list(ours[name]) == list(row)
        for column in row.keys() - set(but):
            if ours[name][column] != row[column]:
                assert float(ours[name][column]) == pytest.approx(float(row[column]), rel=1e-5), (name, column)


@pytest.fixture(scope="module")
def real(captures, tmp_path_factory):
    folder = captures / "ms-gpu-2.2/profiler"
    return folder, Analysed.of(folder, tmp_path_factory.mktemp("out"))


def test_a_real_gpu_capture_without_marks_is_one_span_with_every_kernel_linked(real):
    folder, ours = real
    (span,) = ours.steps
    assert (span.step, span.kernels, span.linked_kernels, ours.problems) == (None, 330, 330, [])
    kernels = read_csv(folder / "gpu_activity_data_0.csv")
    assert span.compute_ns / US == pytest.approx(sum(float(row["total_duration(us)"]) for row in kernels), abs=1)


def test_the_tables_of_a_real_gpu_capture_are_the_vendors(real):
    folder, ours = real
    for name, key, but in (
        ("gpu_op_detail_info_0.csv", "op_full_name", ("cuda_activity_cost_time(us)", "cuda_activity_call_count")),
        ("gpu_op_type_info_0.csv", "op_type", ()),
        ("gpu_activity_data_0.csv", "name", ()),
    ):
        assert_same(ours.table(name), read_csv(folder / name), key, but)
    summary = "gpu_timeline_summary_0.json"
    assert ours.json(summary) == pytest.approx(json.loads((folder / summary).read_text()), abs=0.001)
    # This op made no copies, which the vendor's figures include.
    matmul = keyed(ours.table("gpu_op_detail_info_0.csv"), "op_name")["MatMul-op0"]
    assert (matmul["cuda_activity_cost_time(us)"], matmul["cuda_activity_call_count"]) == ("9.792", "2")


def test_real_host_info_gives_the_vendors_ranges(real):
    folder, ours = real
    theirs = json.loads((folder / "host_info/timeline_0.json").read_text())
    names = {f"{event['cat']}::{event['name']}" for event in theirs}
    ranges = sorted((event["name"], event["dur"]) for event in ours.slices() if event["name"] in names)
    assert ranges == sorted((f"{event['cat']}::{event['name']}", event["dur"]) for event in theirs)


def test_the_tables_of_real_cpu_captures_are_the_profilers(captures, tmp_path):
    details = sorted(captures.glob("ms-cpu-*/*/FRAMEWORK/cpu_op_detail_info_0.csv"))
    assert len(details) > 10
    for detail in details:
        ours, types = Analysed.of(detail.parents[1], tmp_path), detail.with_name("cpu_op_type_info_0.csv")
        assert_same(ours.table(detail.name), read_csv(detail), "full_op_name", but=["pid"])
        assert_same(ours.table(types.name), read_csv(types), "op_type")


def test_nccl_is_communication_and_its_sends_and_receives_are_bubble(tmp_path):
    ours = Analysed.of_files(gpu_job(), tmp_path)
    assert ours.phases_us() == [PHASES] * 3
    assert [(s.step, s.start_ns, s.overlapped_ns, s.kernels) for s in ours.steps] == [
        (step + 1, UNIX_NS + step * 1000 * US, 100 * US, 2) for step in range(3)
    ]
    rows = ours.table("gpu_cluster_analyse_pipeline-parallel_1_1_0.csv")
    assert [list(map(float, row.values())) for row in rows] == [[0.65, 0.35, 0.85, 0.15, 0.2]] * 4
    assert list(rows[0])[2:4] == ["stage_time", "receive_alone_time"]
    launches = {row["op_name"]: row["cuda_activity_cost_time(us)"] for row in ours.table("gpu_op_detail_info_0.csv")}
    assert (launches["Receive-op1"], launches["Send-op4"]) == ("600.0", "150.0")
    assert not list(ours.folder.glob("dynamic_shape_info*"))


def test_the_cluster_table_is_named_after_the_jobs_layout(tmp_path):
    info = {"ms_version": "2.2.14", "rank_id": 5, "parallel_mode": "../x", "stage_num": 2, "rank_size": 8}
    ours = Analysed.of_files(gpu_job(5) | {"profiler_info_5.json": json.dumps(info)}, tmp_path)
    assert ours.path("*cluster*").name == "gpu_cluster_analyse_pipeline-parallel_2_8_5.csv"


def test_the_step_trace_with_a_line_for_each_op_gives_the_same_steps(tmp_path):
    def line(op, start_us, end_us):
        starts = (UNIX_NS // 10 + step * 100_000 for step in range(3))
        return f"{op} " + "".join(f"{start + start_us * 100},{start + end_us * 100} " for start in starts) + "\n"

    runs = (
        ("Default/a-op1", 0, 50),
        ("Default/b-op2", 700, 740),
        ("Default/c-op3", 840, 1000),
        ("AllReduce-op3", 490, 700),
    )
    ours = Analysed.of_files(gpu_job() | {"step_trace_profiling_0.txt": "".join(line(*run) for run in runs)}, tmp_path)
    assert ours.phases_us() == [PHASES] * 3
    row = ours.table("step_trace_raw_0_detail_time.csv")[1]
    assert [row[key] for key in ("total", "fp_and_bp", "tail", "stream_ops_0_AllReduce-op3")] == [
        *("100000", "74000", "26000", "21000")
    ]


def test_each_rank_of_a_shared_folder_is_a_capture(tmp_path):
    files = gpu_job(0, steps=2) | gpu_job(1, steps=4)
    write_files(tmp_path / "run/profiler", {name: text.encode() for name, text in files.items()})
    ranks = Analysed.all(tmp_path / "run", tmp_path / "out")
    assert [(each.manifest.rank, [step.device for step in each.steps]) for each in ranks] == [
        (0, [0] * 2),
        (1, [1] * 4),
    ]
    assert [row["type_occurrences"] for row in ranks[1].table("gpu_op_type_info_1.csv")] == ["4"] * 5


def test_shapes_that_change_give_each_steps_times(tmp_path):
    info = Analysed.of_files(gpu_job(rows=lambda step: 16 << step), tmp_path).json("dynamic_shape_info_0.json")
    matmuls = [next(op for op in ops if op["op_type"] == "MatMul") for ops in info["operator"].values()]
    assert [(op["step"], op["dur"], op["shape_info"][0]) for op in matmuls] == [
        (step + 1, 310, f"input_1:({16 << step}, 8)") for step in range(3)
    ]
    assert info["operator_type"]["2"]["Adam"] == [110, 1, 110]
    assert info["kernel_type"]["3"]["adam_kernel"] == [100, 1, 100, "Default/Adam-op5"]
    assert info["kernel"]["1"][0]["block_dim"] == "128,1,1"


def test_cpu_kernels_move_from_the_monotonic_clock_to_the_gpus(tmp_path):
    files = {
        "start_time_0.txt": f"host_monotonic_raw_time(ns): 5000000000\ngpu_start_time(ns): {UNIX_NS}\n",
        "cpu_op_execute_timestamp_0.txt": "Default/Print-op9;HostCpuOps;5000250000,0.02 \n",
    }
    ours = Analysed.of_files(gpu_job(steps=1) | files, tmp_path)
    starts = {event["name"]: event["ts"] for event in ours.slices()}
    assert starts["Default/Print-op9"] == starts["gemm<float, 4>(float*; int)"]
    assert ours.json("gpu_timeline_summary_0.json")["num_of_streams"] == 2


@pytest.mark.parametrize("origin", [UNIX_NS, 5 * 10**9])
def test_a_cpu_capture_has_steps_and_no_phases(tmp_path, origin):
    lines = (" ".join(f"op,{origin + (step * 100 + at) * US}" for at in (0, 10, 60, 90)) for step in range(2))
    files = {
        "step_trace_profiling_0.txt": "\n".join(lines),
        "cpu_op_execute_timestamp_0.txt": f"Default/Mul-op0;HostCpuOps;{origin + 10 * US},0.05,1 \n",
    }
    steps = Analysed.of_files(files, tmp_path).steps
    assert [(step.device, step.step, step.duration_ns, step.compute_ns) for step in steps] == [
        (None, number, 90 * US, None) for number in (1, 2)
    ]
    assert steps[0].start_ns == (origin if origin == UNIX_NS else None)


def test_host_info_adds_only_the_ranges_that_op_range_lacks(tmp_path):
    def row(stage, edge, us):
        return f"140375784126016,1,1,Dataset,{stage},1,{edge},,0,{UNIX_NS // US + us}\n"

    name = b"Dataset::Pipeline::GetNext"
    body = struct.pack("<3q6Q?", 1_010_000, 1_050_000, 0, 0, 7, 7, 0, 2**64 - 1, 0, False)
    body += struct.pack("<HI", 3, len(name)) + name
    anchor = {
        "start_info": {"start_monotonic": 1},
        "end_info": {"collectionTimeEnd": UNIX_NS, "MonotonicTimeEnd": 10**6},
    }
    edges = ("Pipeline,GetNext", 0, 11), ("Pipeline,GetNext", 1, 49), ("Pipeline,GetNext", 0, 100)
    edges += ("MapOp,Work", 0, 105), ("MapOp,Work", 1, 110), ("Pipeline,GetNext", 1, 120), ("MapOp,Work", 1, 130)
    files = {
        "FRAMEWORK/op_range_0": struct.pack("<HI", 1, len(body)) + body,
        "profiler_info_0.json": json.dumps({"ms_version": "2.3.1", **anchor}),
        "host_info/host_info_0.csv": HOST_INFO + "".join(row(*edge) for edge in edges),
    }
    rows = Analysed.of_files(files, tmp_path).table("dataset.csv")
    assert [tuple(row.values())[:4] for row in rows] == [
        ("Pipeline", "GetNext", "2", "30.0"),
        ("MapOp", "Work", "1", "5.0"),
    ]


def test_bad_lines_are_named_and_the_rest_is_read(tmp_path):
    files = gpu_job()
    for name in ("activity_execute_timestamp", "gpu_op_execute_timestamp", "step_trace_profiling", "gpu_framework"):
        files[f"{name}_0.txt"] += "nonsense,1\n"
    ours = Analysed.of_files(files, tmp_path)
    # The bad line may have been a kernel, and it follows one of the last step.
    assert ours.phases_us() == [PHASES, PHASES, {}]
    assert [(problem.file.split("_")[0], problem.cause.split(":")[0]) for problem in ours.manifest.problems] == [
        *(("activity", "line 16"), ("gpu", "line 4"), ("gpu", "line 6"), ("step", "line 4"))
    ]


def test_an_ops_name_stays_text_in_a_spreadsheet(tmp_path):
    files = {name: text.replace("Default/Adam", "=cmd()") for name, text in gpu_job().items()}
    assert "'=cmd()" in keyed(Analysed.of_files(files, tmp_path).table("gpu_op_type_info_0.csv"), "op_type")


def test_the_daemon_counts_a_gpu_jobs_steps(tmp_path):
    with Daemon(tmp_path) as daemon:
        staged = write_files(tmp_path / "staged/profiler", {name: text.encode() for name, text in gpu_job().items()})
        staged.parent.rename(daemon.root / "run")
        (results,) = daemon.wait_until_closed(1)
        assert daemon.total("steps_total", run="run", device="0") == 3
        assert daemon.total("step_phase_seconds_total", phase="bubble") == pytest.approx(3 * PHASES["bubble"] / 1e6)
    assert len(results.table("gpu_op_type_info_0")) == 5


@pytest.mark.parametrize("times", ["{start};3000000", "{start};-300", "0;300", "{start};n/a"])
def test_a_kernel_with_a_bad_time_harms_only_its_step(times, tmp_path):
    files, start = gpu_job(steps=5), UNIX_NS + 2250 * US
    lines = sorted(files["activity_execute_timestamp_0.txt"].splitlines(True), key=lambda line: line.split(";")[-2])
    files["activity_execute_timestamp_0.txt"] = "".join(lines).replace(f"{start};300", times.format(start=start))
    ours = Analysed.of_files(files, tmp_path)
    assert ours.phases_us() == [PHASES, PHASES, {}, PHASES, PHASES]
    assert [problem.startswith("activity_execute_timestamp_0.txt, ") for problem in ours.problems] == [True]
