"""The dataset's host ranges, and the files of its pipeline."""

import json
import os
import subprocess

import pytest

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.daemon.config import Config
from support.commands import read_csv
from support.legacy import Analysed

COUNTER_MHZ = 2445.41
# Runs a pipeline under MindSpore's dataset profiler, and then MindSpore's own analysis of its files.
REAL_PIPELINE = """
import sys, time
import numpy as np
from mindspore import _c_dataengine, dataset
from mindspore.profiler.analysis.parser.ms_minddata_parser import MindDataParser
from mindspore.profiler.analysis.viewer import ms_minddata_viewer as viewers
from mindspore.profiler.common.log import ProfilerLogger

def busy(row):
    until = time.monotonic() + 0.01
    while time.monotonic() < until:
        pass
    return row

raw, results = sys.argv[1:]
dataset.config.set_monitor_sampling_interval(20)
profiler = _c_dataengine.GlobalContext.profiling_manager()
profiler.init()
profiler.start()
rows = dataset.GeneratorDataset(lambda: ((np.zeros(4),) for _ in range(60)), ["x"], shuffle=False)
list(rows.map(busy, "x", num_parallel_workers=1).batch(4).repeat(2).create_tuple_iterator(num_epochs=1))
profiler.stop()
profiler.save(raw)
ProfilerLogger.init(results)
options = dict(rank_id=0, activities=["NPU"], framework_path=raw, ascend_ms_dir=results)
for viewer in (viewers.MindDataPipelineRawViewer, viewers.MindDataPiplineSummaryViewer):
    viewer(ascend_profiler_output_path=results, **options).save(MindDataParser(**options).parse(None))
"""


def pipeline(*ops):
    """From the root down: (type, workers, queue sizes out of 10, CPU percentage)."""
    queues = [
        {"op_id": id, "op_type": kind, "num_workers": workers, "children": [id + 1] if id + 1 < len(ops) else None}
        | {"metrics": sizes and {"output_queue": {"size": sizes, "length": 10}}}
        for id, (kind, workers, sizes, _) in enumerate(ops)
    ]
    use = [{"op_id": id, "metrics": {"user_utilization": [op[3]], "sys_utilization": [0]}} for id, op in enumerate(ops)]
    return {
        "pipeline_profiling_0.json": json.dumps({"sampling_interval": 10, "op_info": queues}),
        "minddata_cpu_utilization_0.json": json.dumps({"op_info": use}),
    }


def test_dataset_csv_is_the_vendors(captures, tmp_path):
    expected = sorted(captures.glob("ms-cpu-*/expected/dataset.csv"))
    assert len(expected) == 4
    for path in expected:
        analysis = Analysis(
            find_captures(min(path.parents[1].glob("*_ascend_ms")))[0], Config(counter_mhz=COUNTER_MHZ), tmp_path
        )
        list(analysis)
        assert read_csv(analysis.folder / "ASCEND_PROFILER_OUTPUT/dataset.csv") == read_csv(path)


def test_ticks_without_a_frequency_give_no_mean(captures, tmp_path):
    rows = Analysed.of(min(captures.glob("ms-cpu-2.10.0-graph/*_ascend_ms")), tmp_path).table("dataset.csv")
    assert [(row["Occurrences"], row["Avg. time (us)"]) for row in rows] == [("3", "N/A")] * 2


@pytest.mark.parametrize("run", ["run_1", "run_2"])
def test_the_pipelines_raw_table_is_the_vendors(captures, tmp_path, run):
    folder, name = captures / "ms-1x-mindinsight" / run / "normal_run/profiler", "minddata_pipeline_raw_1.csv"
    assert Analysed.of(folder, tmp_path).table(name) == read_csv(folder / name)


def test_a_real_pipeline_gives_mindspores_tables(tmp_path):
    python = os.environ.get("STEPWATCH_MINDSPORE") or pytest.skip("STEPWATCH_MINDSPORE is not set")
    raw, theirs = tmp_path / "run/host_1_20250101000000000_ascend_ms/FRAMEWORK", tmp_path / "vendor_ascend_ms"
    raw.mkdir(parents=True)
    theirs.mkdir()
    subprocess.run([python, "-c", REAL_PIPELINE, raw, theirs], check=True, cwd=tmp_path, timeout=300)
    ours, name = Analysed.of(raw.parent, tmp_path / "out"), "minddata_pipeline_raw_0.csv"
    assert ours.table(name) == read_csv(theirs / name)
    name = "minddata_pipeline_summary_0.json"
    own, summary = ours.json(name), json.loads((theirs / name).read_text())
    assert list(own) == list(summary)
    for key, values in summary.items():
        # The advice is in our own words.
        assert len(own[key]) == len(values) if key.endswith(("_details", "_suggestion")) else own[key] == values


def test_the_op_that_keeps_its_workers_busy_is_the_bottleneck(tmp_path):
    ops = (
        ("DataQueueOp", 1, None, 1),
        ("MapOp", 2, [0, 0, 0, 1], 190),
        ("RepeatOp", 1, None, 0),
        ("CifarOp", 4, [10], 8),
    )
    batches = "".join(f"0 0 {n} {10 * n} 5\n0 1 {n} 2 5\n0 2 {n} {10 * n + 2} 5\n1 16 {n} 0 5\n" for n in (1, 2, 3))
    reads = "Node:GetNext_dequeue_wait, queue size:{}, Run start:10, Run end:12\0"
    files = pipeline(*ops) | {
        "device_queue_profiling_0.txt": batches,
        "data/DATA_PREPROCESS.AICPUMI.0.slice_0": "".join(map(reads.format, (0, 0, 0, 3))),
    }
    ours = Analysed.of_files(files, tmp_path)
    summary = ours.json("minddata_pipeline_summary_0.json")
    assert (summary["bottleneck_warning"], summary["avg_cpu_pct_per_worker"]) == (["Map(id=1)"], [1, 95, 0, 2])
    assert [summary[f"per_{part}_time"] for part in ("pipeline", "push_queue", "batch")] == [[25], [2], [27]]
    assert [text.split()[0] for text in summary["queue_analysis_details"]] == ["DataQueue(id=0)", "Map(id=1)"]
    assert summary["device_queue_empty_freq_pct"] == [75]
    assert ours.path("minddata_aicpu_0.txt").read_text().splitlines()[3] == "GetNext_dequeue_wait 10 12 3"
    assert "bottleneck_warning,Map(id=1)" in ours.path("minddata_pipeline_summary_0.csv").read_text()
    rows = ours.table("minddata_pipeline_raw_0.csv")
    assert [(row["op_id"], row["parent_id"]) for row in rows] == [("0", ""), ("1", "0"), ("3", "1")]


def test_no_op_is_blamed_without_its_cpu_use(tmp_path):
    files = pipeline(("BatchOp", 2, [0], 0), ("CifarOp", 2, [0], 0)) | {
        "minddata_cpu_utilization_0.json": '{"op_info": ['
    }
    ours = Analysed.of_files(files, tmp_path)
    summary = ours.json("minddata_pipeline_summary_0.json")
    assert (summary["avg_cpu_pct"], "bottleneck_warning" in summary) == ([-1, -1], False)
    assert [problem.file for problem in ours.manifest.problems] == ["minddata_cpu_utilization_0.json"]


def test_ops_that_are_each_others_children_get_one_row_each(tmp_path):
    queue = {"output_queue": {"size": [1], "length": 0}}
    ops = [{"op_id": id, "children": [(id + 1) % 3, 9], "metrics": queue if id < 2 else None} for id in range(3)]
    ours = Analysed.of_files({"pipeline_profiling_0.json": json.dumps({"op_info": ops})}, tmp_path)
    assert [row["op_id"] for row in ours.table("minddata_pipeline_raw_0.csv")] == ["0", "1"]
