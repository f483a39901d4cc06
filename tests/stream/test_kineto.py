"""PyTorch's traces from NVIDIA GPUs. STEPWATCH_HTA names a Python that has HolisticTraceAnalysis."""

import json
import os
import subprocess

import pytest

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.stream.columns.table import BLOCK_ROWS
from support.commands import Results, analyze
from support.traces import load

BASE_NS = 1_750_000_000 * 10**9
ASK_HTA = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
times, overlap = analysis.get_temporal_breakdown(visualize=False), analysis.get_comm_comp_overlap(visualize=False)
print(json.dumps({name: float(table[name][0]) for table in (times, overlap) for name in table}))
"""


def event(cat, name, ts, dur, tid=1, pid=9, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def launched(name, ts, dur, correlation, stream=7, **args):
    call = event("cuda_runtime", "cudaLaunchKernel", 1000 + correlation * 10, 2, correlation=correlation)
    return [call, event("kernel", name, ts, dur, stream, 3, correlation=correlation, **args)]


@pytest.fixture
def sample(captures):
    return captures / "kineto-gpu/sampled_rank-0.json.gz"


def test_a_real_trace_has_its_steps_and_no_bubble(sample):
    """Its SendRecv kernels are all-to-alls."""
    steps = analyze(sample.parent)
    assert [(step["step"], step["rank"], step["bubble_ns"]) for step in steps] == [(551, 0, 0), (552, 0, 0)]
    kernels = [e for e in load(sample)["traceEvents"] if e.get("cat") == "kernel"]
    busy = [
        {t for e in kernels if ("nccl" in e["name"]) == is_nccl for t in range(e["ts"], e["ts"] + int(e["dur"]))}
        for is_nccl in (False, True)
    ]
    totals = [sum(step[f"{name}_ns"] for step in steps) // 1000 for name in ("compute", "communication", "overlapped")]
    assert totals == [len(busy[0]), len(busy[1] - busy[0]), len(busy[1] & busy[0])]
    assert sum(step["linked_kernels"] for step in steps) == sum("nccl" not in e["name"] for e in kernels)


def test_phases_agree_with_holistic_trace_analysis(sample):
    python = os.environ.get("STEPWATCH_HTA") or pytest.skip("STEPWATCH_HTA is not set")
    done = subprocess.run([python, "-c", ASK_HTA, sample.parent], capture_output=True, text=True, check=True)
    theirs, steps = json.loads(done.stdout.splitlines()[-1]), analyze(sample)
    compute, exposed, overlapped = (
        sum(s[f"{name}_ns"] for s in steps) / 1000 for name in ("compute", "communication", "overlapped")
    )
    assert compute == theirs["compute_time(us)"]
    assert 100 * overlapped / (overlapped + exposed) == pytest.approx(theirs["comp_comm_overlap_pctg"], abs=0.005)
    # Its non-compute time also holds the copies, which are free time here.
    copies = sum(e["dur"] for e in load(sample)["traceEvents"] if e.get("cat") in ("gpu_memcpy", "gpu_memset"))
    assert 0 <= theirs["non_compute_time(us)"] - exposed <= copies


@pytest.mark.parametrize("base", [BASE_NS, None])
def test_only_what_was_asked_for_as_a_send_or_receive_is_bubble(base, tmp_path):
    size = {"In msg nelems": 1000, "dtype": "BFloat16", "Process Group Name": "4"}
    events = [
        event("user_annotation", "ProfilerStep#5", 1000, 1000.5),
        event("gpu_user_annotation", "ProfilerStep#5", 1100, 800, 7, 3),
        *launched("void at::native::(anonymous namespace)::reduce_kernel<512>(int)", 1100, 100.25, 1),
        *launched("ncclDevKernel_SendRecv(x)", 1300, 50, 2, 20, **size, **{"Collective name": "recv"}),
        *launched("ncclDevKernel_SendRecv(x)", 1400, 60, 3, 20, **size, **{"Collective name": "all_to_allv"}),
        event("user_annotation", "nccl:send 0->1", 1039, 5),
        *launched("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(x)", 1500, 7, 4, 20),
        *launched("ncclDevKernel_AllReduce_Sum_f32_RING_LL(x)", 1150, 100, 5, 21),
    ]
    trace = {"schemaVersion": 1, "distributedInfo": {"backend": "nccl", "rank": 11}, "traceEvents": events}
    path = tmp_path / "llama/node7_4242.1750000000123456789.pt.trace.json"
    path.parent.mkdir()
    path.write_text(json.dumps(trace | ({"baseTimeNanoseconds": base} if base else {}), indent=2))
    (step,) = analyze(tmp_path)
    assert [step[key] for key in ("run", "worker", "rank", "device", "step")] == ["llama", "node7", 11, 3, 5]
    assert (step["start_ns"], step["duration_ns"]) == (base and base + 1_000_000, 1_000_500)
    phases = [step[f"{name}_ns"] for name in ("compute", "bubble", "communication", "overlapped")]
    assert phases == [100_250, 57_000, 109_750, 50_250]
    types = [row["Type"] for row in Results.of(path, tmp_path / "out").table("kernel_details")]
    assert types == ["ReduceKernel", "allReduce", "receive", "alltoall", "send"]


def steps_of(events, tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps([event("user_annotation", "ProfilerStep#5", 1000, 1000), *events]))
    return analyze(tmp_path / "trace.json")


def test_work_that_was_launched_before_recording_is_no_part_of_the_first_step(tmp_path):
    earlier = event("kernel", "earlier", 900, 600, 7, 3, correlation=2)
    (step,) = steps_of([earlier, *launched("own", 1500, 100, 3)], tmp_path)
    assert [step[key] for key in ("duration_ns", "compute_ns", "kernels")] == [500_000, 100_000, 1]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ncclAllReduceRingLLKernel_sum_f32(ncclColl)", "allReduce"),
        ("ncclSymkDevKernel_ReduceScatter_LL_sum_bf16(x)", "reduceScatter"),
        ("rcclGenericKernel(x)", "other"),
        ("void deep_ep::internode_ll::dispatch<true>(x)", "alltoall"),
    ],
)
def test_every_spelling_of_a_collective_is_communication(name, kind, tmp_path):
    (step,) = steps_of(launched(name, 1500, 100, 3), tmp_path)
    assert (step["compute_ns"], step["communication_ns"]) == (0, 100_000)
    assert Results.of(tmp_path / "trace.json", tmp_path / "out").table("kernel_details")[0]["Type"] == kind


def test_a_steps_links_hold_few_long_names_of_other_steps(tmp_path):
    events = [event("user_annotation", f"ProfilerStep#{step}", step * 10_000, 10_000) for step in range(40)]
    events += [event("cpu_op", f"op<{'T, ' * 200}{number}>", number * 10 + 1, 5) for number in range(40_000)]
    (tmp_path / "trace.json").write_text(json.dumps(events))
    links = [each.links for each in Analysis(*find_captures(tmp_path / "trace.json"), keep_links=True).finished()]
    assert [len(each.host) for each in links] == [1000] * 40
    assert max(len(each.names) for each in links) <= 2 * BLOCK_ROWS
