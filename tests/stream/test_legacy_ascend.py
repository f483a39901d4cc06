"""Jobs of MindSpore up to 2.0 on the Ascend 910, raw and analysed."""

import json
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.exporters.tables import legacy
from stepwatch.exporters.writing.output import Options, Output
from stepwatch.stream.formats.legacy.notes import legacy_notes
from stepwatch.stream.simulator import Job
from stepwatch.stream.step_ranges import StepRanges
from support.commands import read_csv
from support.files import anchor, write_files, write_job
from support.legacy import UNIX_NS, Analysed, gpu_job, hwts, keyed, task_descriptions, tensor_data, training_trace

HWTS, NAMES = "data/hwts.data.0.slice_0", "data/Framework.task_desc_info.0.slice_0"
TRACE = "data/training_trace.46.dev.profiler_default_tag.0.slice_0"
OPS = "Default/Receive-op1", "Default/MatMul-op2", "Default/StreamRecv-op3", "Default/AllReduce-op4"


def job(steps=3):
    """Steps of 100 us: receive 0..20, MatMul 20..60, a wait 60..70, all-reduce 50..90 (traced, and a task too)."""
    starts = [10**9 + step * 10_000 for step in range(steps)]
    runs = (1, 1, 0, 2000), (2, 1, 2000, 6000), (2, 2, 6000, 7000), (3, 1, 5000, 9000)
    tags = (0, 2, 0), (1, 2, 0), (3, 3, 5000), (2, 2, 7000), (4, 3, 9000), (255, 2, 10_000)
    return {
        NAMES: task_descriptions(*((stream, task, op) for (stream, task, _, _), op in zip(runs, OPS, strict=True))),
        "data/Framework.vm.point.0.slice_0": f"3 {OPS[3]}\n4 {OPS[3]}\n".encode(),
        HWTS: hwts(*((stream, task, start + a, start + b) for start in starts for stream, task, a, b in runs)),
        TRACE: training_trace(*((tag, stream, start + at) for start in starts for tag, stream, at in tags)),
    }


def finished_engine(folder):
    """Its scratch files stay open for as long as the test runs."""
    reading = Analysis(find_captures(folder)[0]).reading
    for _ in (*reading.read_once(), *reading.finish()):
        pass
    return reading.engine


def words(path):
    return [line.split() for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def insight(captures):
    return captures / "ms-1x-mindinsight"


@pytest.fixture(scope="module")
def job3(insight, tmp_path_factory):
    """The raw job, and the folder of the vendor's analysis of it."""
    return Analysed.of(insight / "JOB3", tmp_path_factory.mktemp("out")), insight / "run_1/normal_run/profiler"


def test_every_real_folder_is_found_and_read_without_damage(captures, tmp_path):
    found = [each for name in ("mindinsight", "unit") for each in Analysed.all(captures / f"ms-1x-{name}", tmp_path)]
    assert [problem for each in found for problem in each.problems] == []
    assert [len(each.steps) for each in found] == [20, 0, 322, 0, 1, 0, 322, 1, 1, 1, 20, 0, 1, 1, 0, 0, 20, 0, 2, 40]
    assert all(step.start_ns is None for each in found for step in each.steps)


def test_a_real_hwts_log_gives_the_vendors_timeline(job3):
    ours, theirs = job3
    runs = [line.split(",") for line in (theirs / "output_timeline_data_1.txt").read_text().splitlines()[1:]]
    assert Counter(
        (row["Name"], row["Stream ID"], round(float(row["Start Time(us)"]), 2), round(float(row["Duration(us)"]), 2))
        for row in ours.table("kernel_details.csv")
        if row["Accelerator Core"] == "AI_CORE"
    ) == Counter((op, stream, round(float(at) * 1000, 2), round(float(ms) * 1000, 2)) for op, stream, at, ms in runs)
    means = {row[0]: float(row[1]) for row in words(theirs / "output_op_compute_time_1.txt")[3:-1]}
    detail = ours.table("aicore_intermediate_1_detail.csv")
    assert {row["full_op_name"]: float(row["execution_time"]) for row in detail} == pytest.approx(means, abs=1e-6)
    summary = json.loads((theirs / "timeline_summary_1.json").read_text())
    summary["total_time"] /= 1000  # that release counted microseconds
    assert {key: ours.json("ascend_timeline_summary_1.json")[key] for key in summary} == pytest.approx(
        summary, abs=1e-3
    )


def test_a_real_job_and_its_analysis_give_the_same_steps(job3, tmp_path):
    ours, theirs = job3
    # The analysis drops the tasks that have no op, so its steps' first task comes later.
    own, analysed = (
        [replace(step, preparing_ns=None) for step in each.steps] for each in (ours, Analysed.of(theirs, tmp_path))
    )
    assert own == analysed
    # The log was full after 14 steps.
    assert [step.complete and step.compute_ns > 0 for step in ours.steps] == [True] * 14 + [False] * 308
    row = ours.table("kernel_details.csv")[0]
    assert (row["Type"], row["Input Data Types"], row["Input Shapes"]) == ("AssignAdd", "INT32;INT32", '"1;1"')


@pytest.mark.parametrize(
    ("raw", "table"),
    [
        ("ms-1x-mindinsight/JOB3", "ms-1x-mindinsight/run_1/normal_run/profiler/step_trace_raw_1_detail_time.csv"),
        ("ms-1x-unit/JOB1", "ms-1x-unit/profiler/step_trace_raw_0_detail_time.csv"),
    ],
)
def test_a_real_training_trace_gives_the_vendors_table(captures, tmp_path, raw, table):
    def by_collective(row):
        """That release put the word `parallel` before the index, where later ones put the op's type after it."""
        cells = {}
        for column, cell in row.items():
            parts = column.split("_")
            if parts[0] == "stream":
                parts = [part for part in parts if part.isdecimal() or part in ("start", "end")]
            cells["_".join(parts)] = cell
        return cells

    ours = Analysed.of(captures / raw, tmp_path).table("step_trace_raw_*")
    assert list(map(by_collective, ours)) == list(map(by_collective, read_csv(captures / table)))


def test_real_step_tables_come_out_as_they_went_in(captures, tmp_path):
    for ours in Analysed.all(captures / "ms-1x-unit/profiler", tmp_path):
        if ours.steps:
            name = ours.path("step_trace_raw_*").name
            assert ours.table(name) == read_csv(captures / "ms-1x-unit/profiler" / name)


def test_a_real_analysed_folder_gives_its_own_tables(insight, tmp_path):
    theirs = insight / "run_2/normal_run/profiler"
    ours, name = Analysed.of(theirs, tmp_path), "aicore_intermediate_1_detail.csv"
    means = [
        {row["full_op_name"]: float(row["execution_time"]) for row in t}
        for t in (ours.table(name), read_csv(theirs / name))
    ]
    assert means[0] == pytest.approx(means[1], abs=1e-6)
    name = "aicpu_intermediate_1.csv"
    for own, row in zip(ours.table(name), read_csv(theirs / name), strict=True):
        assert own.pop("op_type") == row.pop("kernel_type")
        assert {key: float(cell) for key, cell in own.items()} == {key: float(cell) for key, cell in row.items()}
    # That release added up each op's mean. These types' ops ran once, so the sums are the same.
    name, repeated = "aicore_intermediate_1_type.csv", ("AssignAdd", "TransData")
    totals = {row["op_type"]: (float(row["total_time"]), row["execution_frequency"]) for row in ours.table(name)}
    for row in read_csv(theirs / name):
        if row["op_type"] not in repeated:
            assert totals.pop(row["op_type"]) == (
                pytest.approx(float(row["execution_time"])),
                row["execution_frequency"],
            )
    assert tuple(totals) == repeated


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("ms-1x-mindinsight/JOB_AICPU", "ms-1x-mindinsight/JOB_AICPU/expect"),
        ("ms-1x-unit/JOB_AICPU/data_txt", "ms-1x-unit/JOB_AICPU/expect_txt"),
        ("ms-1x-unit/JOB_AICPU", "ms-1x-unit/JOB_AICPU/expect"),
    ],
)
def test_real_ai_cpu_files_give_the_vendors_rows(captures, tmp_path, raw, expected):
    header, *rows = words(captures / expected / "output_data_preprocess_aicpu_0.txt")
    theirs = [dict(zip(header, row, strict=True)) for row in rows if row[0].isdecimal()]
    ours = Analysed.of(captures / raw, tmp_path)
    table, names = keyed(ours.table("aicpu_intermediate_0.csv"), "serial_number"), {}
    assert len(table) == len(theirs)
    for row in theirs:
        own, name = table[row["serial_number"]], row.pop("node_type_name")
        # The records' names came from a dictionary that is not among the files.
        assert own["op_type"] == name or names.setdefault(own["op_type"], name) == name
        assert {key: float(own[key.removesuffix("(ms)")]) for key in row} == {key: float(row[key]) for key in row}
    assert (ours.steps[0].compute_ns, ours.steps[0].complete) == (None, False)


def test_real_description_records_name_each_task_as_the_vendor_does(captures, tmp_path):
    folder = captures / "ms-1x-unit/framework"
    names = json.loads((folder / "expected/task_id_full_op_name.json").read_text())
    ids = [tuple(map(int, key.split("_"))) for key in names]
    files = {f"data/{path.name}": path.read_bytes() for path in folder.glob("data/*")}
    files["data/hwts.data.6.slice_0"] = hwts(*((*key, 1000 + 10 * n, 1005 + 10 * n) for n, key in enumerate(ids)))
    ours = Analysed.of_files(files, tmp_path)
    tasks = [event for event in ours.slices() if "Task Id" in event.get("args", {})]
    assert {f"{e['args']['Physic Stream Id']}_{e['args']['Task Id']}": e["name"] for e in tasks} == names
    add = ours.table("kernel_details.csv")[0]
    assert (add["Type"], add["Input Data Types"], add["Input Formats"]) == ("Add", "INT32_;INT32_", "DEFAULT_;DEFAULT_")


def test_tasks_are_told_apart_by_their_ops_and_a_traced_collective_counts_once(tmp_path):
    ours = Analysed.of_files(job(), tmp_path)
    assert ours.phases_us() == [{"compute": 40, "communication": 30, "bubble": 20, "free": 10}] * 3
    assert (ours.manifest.counts["collectives"], ours.problems) == (6, [])
    rows = ours.table("ascend_cluster_analyse_pipeline-parallel_1_1_0.csv")
    assert [list(map(float, row.values())) for row in rows] == [[0.05, 0.05, 0.08, 0.02, 0.03]] * 4
    assert ours.table("step_trace_raw_0_detail_time.csv")[0]["stream_3_0_AllReduce"] == "4000"
    assert [tuple(row.values()) for row in ours.table("aicore_intermediate_0_type.csv")] == [
        *(("MatMul", "0.12", "3", "80.0"), ("StreamRecv", "0.03", "3", "20.0"))
    ]


def test_slices_may_be_cut_anywhere(tmp_path):
    whole = job() | {NAMES: "".join(f"{op} 1 {n % 2 + 1} {n}\n" for n, op in enumerate(OPS)).encode()}
    cut = {
        name[:-1] + str(number): data[at : at + 37]
        for name, data in whole.items()
        for number, at in enumerate(range(0, len(data), 37))
    }
    one, other = Analysed.of_files(whole, tmp_path / "a"), Analysed.of_files(cut, tmp_path / "b")
    assert (other.steps, other.problems) == (one.steps, [])
    assert one.table("kernel_details.csv") == other.table("kernel_details.csv") != []


def test_each_stream_flips_its_task_ids_by_itself(tmp_path):
    tasks = (1, 5), (1, 65_530), (1, 65_536 + 5), (2, 5), (1, 65_536 + 65_530), (2, 6), (1, 2 * 65_536 + 5)
    graph = [(3, 65_535), (3, 65_536)]
    log = [*tasks, (1, 2 * 65_536 + 65_530), *graph * 3]
    files = {
        NAMES: task_descriptions(*((*key, f"Op-op{place}") for place, key in enumerate((*tasks, *graph)))),
        HWTS: hwts(*((*key, 1000 + 10 * place, 1005 + 10 * place) for place, key in enumerate(log))),
    }
    names = [row["Name"] for row in Analysed.of_files(files, tmp_path).table("kernel_details.csv")]
    assert names == [f"Op-op{place}" for place in (*range(7), *(7, 8) * 3)]


def test_a_prof_folder_of_mindspore_2_0_has_named_and_dated_tasks(tmp_path):
    files = {f"PROF_000001_1_A/device_0/{name}": data for name, data in job().items()}
    for name, data in anchor(100, 10**9, UNIX_NS).items():
        files[name.replace("host/", "device_0/") + ".0"] = data
    files["PROF_000001_1_A/device_0/info.json.0"] = json.dumps({"DeviceInfo": [{"hwts_frequency": "100"}]})
    files["PROF_000001_1_A/device_0/dev_start.log.0"] = f"clock_monotonic_raw: 1\ncntvct: {10**9}\n"
    ours = Analysed.of_files(files, tmp_path)
    assert [(step.start_ns - UNIX_NS, step.compute_ns, step.kernels) for step in ours.steps] == [
        (step * 100_000, 40_000, 1) for step in range(3)
    ]
    assert (ours.manifest.counts["tasks"], ours.problems) == (12, [])


def test_shapes_that_change_give_each_ops_times_by_step(tmp_path):
    starts = [10**9 + step * 10_000 for step in range(3)]
    files = job() | {
        NAMES: task_descriptions(*((2, step, "Default/MatMul-op2") for step in range(3))),
        "data/Framework.tensor_data_info.0.slice_0": b"".join(tensor_data(2, step, 8 << step, 4) for step in range(3)),
        HWTS: hwts(*((2, step, start, start + (1000 << step)) for step, start in enumerate(starts))),
    }
    times, shapes = [0.01, 0.02, 0.04], ["8,4", "16,4", "32,4"]
    assert Analysed.of_files(files, tmp_path).json("dynamic_shape_info_0.json") == {
        "MatMul": [{"MatMul-op2": {"op_exe_time": times, "op_shape": shapes, "op_exe_occurrences": 3}}],
        "op_type": {"MatMul": times},
    }


def test_only_the_chosen_steps_are_in_the_tables(tmp_path):
    engine = finished_engine(write_files(tmp_path / "job", job(steps=5)))
    output = Output(engine, Options(steps=StepRanges([(2, 3)])), lambda name: (tmp_path / name).open("wb"))
    for writer in legacy.WRITERS:
        list(writer.write(output))
    assert [row["execution_frequency"] for row in read_csv(tmp_path / "aicore_intermediate_0_detail.csv")] == ["2", "2"]
    assert [row["step_num"] for row in read_csv(tmp_path / "step_trace_raw_0_detail_time.csv")] == ["2", "3", "-"]
    assert len(read_csv(next(tmp_path.glob("*cluster*")))) == 3


def test_the_cluster_table_of_a_current_capture_follows_its_steps(tmp_path):
    write_job(tmp_path / "run", Job(stages=2, replicas=1))
    ours = Analysed.all(tmp_path / "run", tmp_path / "out")[1]
    rows = ours.table("ascend_cluster_analyse_pipeline-parallel_*_1.csv")
    for step, row in zip(ours.steps, rows[:-1], strict=True):
        computation, alone, stage, receive, collective = (float(cell) * 1e6 for cell in row.values())
        assert (computation + alone, stage + receive) == pytest.approx((step.duration_ns,) * 2, abs=100)
        assert (alone, receive + collective) == pytest.approx((step.bubble_ns + step.communication_ns,) * 2, abs=100)
        assert 0 < receive < step.bubble_ns


def test_the_cluster_table_of_real_exports(captures, tmp_path):
    ours = Analysed.of(captures / "ms-910a-2023", tmp_path)
    alone = [float(row["communication_alone_time"]) for row in ours.table("ascend_cluster_analyse_data-parallel_*")]
    exposed = [step.communication_ns / 1e6 for step in ours.steps]
    assert alone == pytest.approx([*exposed, sum(exposed[1:]) / 9], abs=1e-4)
    (row,) = Analysed.of(min(captures.glob("pt-pipeline/*_ascend_pt")), tmp_path).table("*_pipeline-parallel_*")
    assert row["receive_alone_time"] == "313.8778"


@pytest.mark.parametrize(
    ("lacking", "note"), [(HWTS, "no hwts log or output_timeline_data"), (TRACE, "no training_trace or step_trace_raw")]
)
def test_a_note_names_the_missing_file(tmp_path, lacking, note):
    files = {name: data for name, data in job().items() if name != lacking}
    (text,) = legacy_notes(finished_engine(write_files(tmp_path, files)).store)
    assert note in text


def test_a_log_without_names_gives_no_phases(tmp_path):
    ours = Analysed.of_files({name: job()[name] for name in (HWTS, TRACE)}, tmp_path)
    assert ours.phases_us() == [{}] * 3
    assert "no Framework task_desc_info slice names its tasks" in ours.problems[0]


def test_a_torn_trace_and_a_step_without_its_points_are_reported(tmp_path):
    files = job(steps=4)
    files[TRACE] = files[TRACE][:140] + files[TRACE][160:-7]
    ours = Analysed.of_files(files, tmp_path)
    assert [(step.step, step.duration_ns) for step in ours.steps] == [(1, 100_000), (3, 100_000)]
    assert [(problem.offset, problem.damage) for problem in ours.manifest.problems] == [
        (200, "bad_time"),
        (440, "torn_tail"),
    ]


@pytest.mark.parametrize("seed", range(30))
def test_random_damage_never_stops_the_reading(tmp_path, seed):
    files = job() if seed % 2 else {name: text.encode() for name, text in gpu_job(rows=lambda step: step).items()}
    chance = random.Random(seed)
    for name, data in files.items():
        damaged = bytearray(data)
        for _ in range(3):
            damaged[chance.randrange(len(data))] = chance.choice(b"\0\xff9,; \n")
        files[name] = bytes(damaged)
    ours = Analysed.of_files(files, tmp_path)
    assert ours.manifest.has_content
    assert all(sum(step.phases().values()) in (0, step.duration_ns) for step in ours.steps)


def test_analysed_tables_that_a_spreadsheet_saved_are_read(tmp_path):
    timeline = "op_name;stream_id;start_time(ms);duration(ms)\r\nA-op1;1;10,02;0,03\r\nTotal;1;10,02;0,03\r\n"
    steps = "step_num,start_point,end_point,fp_point\n1.0,1000000.0,1010000.0,1001000.0\n0.0,0.0,0.0,0.0\n"
    files = {"output_timeline_data_3.txt": timeline, "step_trace_raw_3_detail_time.csv": steps}
    ours = Analysed.of_files(files, tmp_path)
    assert ([(s.device, s.duration_ns, s.compute_ns, s.kernels) for s in ours.steps], ours.problems) == (
        [(3, 100_000, 30_000, 1)],
        [],
    )
    assert ours.table("step_trace_raw_3_detail_time.csv")[0]["fp"] == "9000"
