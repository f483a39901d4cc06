"""The daemon on exported captures."""

import json
import shutil
import subprocess

import pytest

from stepwatch.stream.simulator import Job
from support.commands import Daemon, Results, analyze, until
from support.exports import KERNELS, trace_events
from support.files import append, copy
from support.jobs import write_rank


def test_a_trace_is_read_while_it_is_written_and_counted_once_it_is_whole(tmp_path):
    content = json.dumps(trace_events(50)).encode()
    with Daemon(tmp_path) as daemon:
        path = daemon.root / "job/a_1_20260101000000000_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"
        for start in range(0, len(content), 9000):
            assert daemon.total("steps_total") == 0
            append(path, content[start : start + 9000])
            daemon.wait_for("read_bytes_total", path.stat().st_size)
        (results,) = daemon.wait_until_closed(1)
        assert daemon.total("steps_total", run="job", worker="a", device="0") == daemon.total("steps_total") == 50
        assert daemon.total("step_phase_seconds_total", phase="compute") == 0.015
    assert results.contents() == Results.of(path.parents[1], tmp_path / "offline").contents()


def test_a_mixed_fleet_has_one_set_of_metrics(captures, tmp_path):
    with Daemon(tmp_path) as daemon:
        for name in ("pt-2rank-level1/text", "pt-2rank-level0/db", "pt-pipeline", "kineto-gpu", "ms-910a-2023"):
            copy(captures / name, daemon.root / name.replace("/", "-"))
        assert len(daemon.wait_until_closed(7)) == 7
        steps = analyze(daemon.root)
        assert daemon.total("steps_total") == len(steps) == 17
        for phase in ("compute", "communication", "bubble", "free"):
            assert round(daemon.total("step_phase_seconds_total", phase=phase) * 1e9) == sum(
                s[f"{phase}_ns"] for s in steps
            )
        assert all(sample.labels["device"] for sample in daemon.samples("steps_total"))
        rank = {"run": "pt-2rank-level1-text", "device": "0"}
        size, time = (
            daemon.total(f"collective_{unit}_total", **rank, type="allReduce") for unit in ("bytes", "seconds")
        )
        assert size == 4 * 61_100_840  # AlexNet's parameters, as FP32
        assert round(daemon.total("collective_bandwidth_bytes_per_second", **rank) - size / time) == 0
        assert daemon.total("memory_bytes", **rank, kind="reserved") == 1452 << 20
        assert daemon.total("kernel_seconds_total", run="kineto-gpu", type="VectorizedElementwiseKernel") > 0


def test_the_frameworks_own_analysis_and_clean_up_are_no_news(tmp_path):
    with Daemon(tmp_path) as daemon:
        capture, truth = write_rank(Job(framework="torch", stages=1, replicas=1), daemon.root / "job")
        (results,) = daemon.wait_until_closed(1)
        before = results.contents()
        append(capture / "ASCEND_PROFILER_OUTPUT/trace_view.json", json.dumps(trace_events(50)).encode())
        shutil.rmtree(capture / "FRAMEWORK")
        # By when a later capture is done, the first has been looked at again several times.
        append(daemon.root / "other/capture/trace_view.json", json.dumps(trace_events(2)).encode())
        assert len(daemon.wait_until_closed(2)) == 2
        assert daemon.total("steps_total", run="job") == len(truth)
    assert results.contents() == before


def test_a_richer_form_that_comes_later_replaces_the_files_and_counts_nothing_twice(captures, tmp_path):
    source = next(captures.glob("pt-5step/*_pt"))
    with Daemon(tmp_path) as daemon:
        capture = daemon.root / "job" / source.name
        for name in ("kernel_details.csv", "trace_view.json"):
            append(capture / "ASCEND_PROFILER_OUTPUT" / name, (source / "ASCEND_PROFILER_OUTPUT" / name).read_bytes())
            until(lambda name=name: daemon.log.count("finalized") == 1 + name.endswith("json"))
        assert daemon.total("steps_total") == 5
    (results,) = Results.under(daemon.output)
    assert results.manifest["counts"]["host_ops"] == 185


def test_final_files_are_never_taken_for_a_capture(tmp_path):
    append(tmp_path / "job/capture/trace_view.json", json.dumps(trace_events(2)).encode())
    for options in ([], ["--trace-format", "vendor"], []):
        assert len(analyze(tmp_path, "--output", tmp_path / "job/capture/out", *options)) == 2


def test_results_inside_a_flat_folder_belong_to_its_capture(tmp_path):
    """As MindSpore 2.3 leaves it, having deleted op_range."""
    capture, truth = write_rank(Job(framework="none", marks="device", stages=1, replicas=1), tmp_path / "made")
    copy(capture, tmp_path / "job/profiler/PROF_1")
    trace = tmp_path / "job/profiler/rank-0_20240101000000_ascend_ms/ASCEND_PROFILER_OUTPUT/trace_view.json"
    append(trace, json.dumps(trace_events(2)[6:]).encode())
    assert [step["compute_ns"] for step in analyze(tmp_path / "job")] == [step.compute_ns for step in truth]


def test_an_old_jobs_raw_folder_and_its_analysed_files_are_one_capture(captures, tmp_path):
    folder = copy(captures / "ms-1x-mindinsight/run_1/normal_run/profiler", tmp_path / "job/profiler")
    copy(captures / "ms-1x-mindinsight/JOB3", folder / "JOB3")
    steps = [(step["step"], step["compute_ns"]) for step in analyze(folder)]
    assert steps == [(step["step"], step["compute_ns"]) for step in analyze(captures / "ms-1x-mindinsight/JOB3")]
    assert len(steps) == 322


def test_another_jobs_export_at_the_same_path_is_counted_and_replaces_nothing(tmp_path):
    with Daemon(tmp_path) as daemon:
        path = daemon.root / "job/capture/kernel_details.csv"
        append(path, KERNELS.encode())
        daemon.wait_until_closed(1)
        path.write_text(KERNELS.replace("1750000000", "1750000900"))
        until(lambda: daemon.log.count("finalized") == 2)
        assert daemon.total("steps_total") == 2
    assert [results.folder.name for results in Results.under(daemon.output)] == ["capture", "capture-2"]


def test_traces_of_two_hosts_first_devices_are_two_series(tmp_path):
    with Daemon(tmp_path) as daemon:
        for rank in (0, 8):
            trace = {"schemaVersion": 1, "distributedInfo": {"rank": rank}, "traceEvents": trace_events(2)}
            append(daemon.root / f"job/{rank}.json", json.dumps(trace).encode())
        daemon.wait_until_closed(2)
        assert {sample.labels["worker"]: sample.value for sample in daemon.samples("steps_total")} == {
            "rank0": 2,
            "rank8": 2,
        }


@pytest.mark.parametrize("name", ["h_1.1.pt.trace.json", "capture/trace_view.json"])
def test_a_trace_that_is_zipped_or_renamed_is_not_counted_again(name, tmp_path):
    with Daemon(tmp_path) as daemon:
        append(path := daemon.root / "job" / name, json.dumps(trace_events(2)).encode())
        daemon.wait_until_closed(1)
        subprocess.run(["gzip", path], check=True)
        until(lambda: daemon.log.count("finalized") == 2)
        assert len(Results.under(daemon.output)) == 1
        if "pt.trace" in name:
            path.with_suffix(".json.gz").rename(path.with_name("slow.json.gz"))
            until(lambda: daemon.log.count("finalized") == 3)
        assert daemon.total("steps_total") == 2
