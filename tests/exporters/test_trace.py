"""Traces, loaded in real Perfetto."""

import json
from dataclasses import replace

import pytest

from stepwatch.stream.simulator import Job
from support.commands import Results
from support.files import anchor, torch_range, write_files
from support.jobs import MODES, write_rank
from support.perfetto import assert_loads_whole
from support.real_captures import anchored
from support.vendor import ns

LAYERS = ["MindSpore", "CPU OP", "CANN", "Scope Layer", "Ascend Hardware", "HCCL", "Overlap Analysis"]


@pytest.mark.parametrize("name", ["qwen-910b-level0", "eye-910b-level1", "addcmul-310b-level1"])
def test_real_device_captures(perfetto, captures, name, tmp_path):
    results = Results.of(next((captures / name).glob("PROF_*")), tmp_path)
    trace = assert_loads_whole(perfetto, results)
    launched = "select count(*) from flow join slice on slice.id = slice_out where name = 'Node@launch'"
    assert trace.query(launched)[0][0] > 0
    assert trace.query("select count(*) from flow")[0][0] >= results.manifest["counts"]["kernels"]


@pytest.mark.parametrize("name", ["ms-cpu-2.10.0-pynative", "ms-cpu-2.5.0.dev20250119-graph"])
def test_real_host_captures(perfetto, captures, name, tmp_path):
    assert_loads_whole(perfetto, Results.of(anchored(captures / name, tmp_path / "run")[0], tmp_path / "dated"))
    assert_loads_whole(
        perfetto,
        Results.of(min((captures / name).glob("*_ascend_ms")), tmp_path / "undated", "--counter-mhz", "2445.41"),
    )


@pytest.mark.parametrize(
    "name", ["pt-2rank-level1/text/rank0*", "pt-2rank-level0/db/rank1*", "kineto-gpu", "ms-910a-2023", "ms-gpu-2.2"]
)
def test_real_exports(perfetto, captures, name, tmp_path):
    trace = assert_loads_whole(perfetto, Results.of(next(captures.glob(name)), tmp_path))
    assert (trace.query("select count(*) from counter")[0][0] > 0) == name.startswith("pt-")


def test_each_part_of_a_split_trace(perfetto, tmp_path):
    capture, _ = write_rank(Job(framework="torch", level=1, run_ahead=1), tmp_path / "run")
    step_mb = Results.of(capture, tmp_path / "whole").trace_path.stat().st_size / 4e6
    results = Results.of(capture, tmp_path / "out", "--max-trace-mb", 1.5 * step_mb)
    parts = sorted(results.trace_path.parent.glob("trace_view*"))
    for results.trace_path in parts:
        assert_loads_whole(perfetto, results)
    assert len(parts) == 4


@pytest.mark.parametrize("mode", ["ffts-level1", "tasks", "aicpu", "mc2", "static", "captured", "mstx", "950"])
def test_simulated_captures_with_a_skewed_clock(perfetto, mode, tmp_path):
    capture, _ = write_rank(replace(MODES[mode], skew_ns=60_000, details=True), tmp_path / "run")
    results = Results.of(capture, tmp_path / "out")
    assert_loads_whole(perfetto, results)
    arrows = sum(e["ph"] == "f" and e["name"] == "HostToDevice" for e in results.events())
    assert arrows >= results.manifest["counts"]["kernels"]


def test_layers_come_in_order_with_steps_and_instants(perfetto, tmp_path):
    job = Job(mstx=True)
    capture, truth = write_rank(job, tmp_path / "run")
    line = f"Default/network/Cast-op1;HostCpuOps;{job.start_ns + 10**8},0.5,0 \n"
    write_files(capture, {"FRAMEWORK/cpu_op_execute_timestamp_0.txt": line.encode()})
    results = Results.of(capture, tmp_path / "out")
    trace = assert_loads_whole(perfetto, results)
    assert [name for (name,) in trace.query("select name from process where name not null order by pid")] == LAYERS
    steps = [(e["start_ns"], e["args"]["bubble_ns"]) for e in results.events() if e["name"].startswith("Step ")]
    assert steps == [(step.start_ns, step.bubble_ns) for step in truth]
    assert {e["layer"] for e in results.events() if e["ph"] == "i"} >= {"MindSpore", "CANN"}
    assert {"Default", "Gradients"} <= {e["name"] for e in results.slices("Scope Layer")}
    arrows = {e["name"] for e in results.events() if e["ph"] == "f"}
    assert arrows == {"HostToDevice", "mindspore_to_npu", "mindspore_to_self"}


def test_ranges_that_overlap_in_part_are_all_kept(perfetto, tmp_path):
    name = 'a "quoted"\n<b>name</b>'
    ranges = [torch_range(name, 10**9 + start, 10**9 + end) for start, end in ((0, 10), (5, 15), (7, 20), (16, 18))]
    files = anchor(100, 10**9, 1_780_000_000 * 10**9) | {"FRAMEWORK/torch.op_range": b"".join(ranges)}
    results = Results.of(write_files(tmp_path / "run/capture", files), tmp_path / "out")
    assert assert_loads_whole(perfetto, results).query("select name from slice") == [(name,)] * 4


def test_the_vendors_form_holds_the_same_times(qwen, tmp_path):
    ours = Results.of(qwen, tmp_path / "chrome").events()
    array = json.loads(Results.of(qwen, tmp_path / "vendor", "--trace-format", "vendor").trace_path.read_text())
    timed = [event for event in array if event["ph"] != "M"]
    assert all(isinstance(event["ts"], str) for event in timed)
    assert [ns(event["ts"]) for event in timed] == [event["start_ns"] for event in ours]
