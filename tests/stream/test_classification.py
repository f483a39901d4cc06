"""A task counts by what it is, and the vendor's tables keep the vendor's view."""

import csv
import io
import json
from dataclasses import replace

import pytest

from stepwatch.stream.engine import Engine
from stepwatch.stream.simulator import Job
from stepwatch.stream.store.classifier import Classifier
from stepwatch.stream.store.op_types import kernel_type
from support.engine import figures, files_of, final_files, live, one_pass, simulated, steps_in

METADATA = "profiler_metadata.json"
RING = Job(framework="torch", context_parallel=True, replicas=3)


@pytest.mark.parametrize(
    "name",
    [
        "aclnnMoeDistributeDispatchV2_MoeDistributeDispatchV2_MoeDistributeDispatchV2",
        "Default/network/MoeDistributeCombine-op3",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*, int)",
        "_ZN5aiter26cross_device_reduce_2stageIDF16bLi8EEEvPNS_8RankDataE",
        "void sglang::(anonymous namespace)::oneShotAllReduceKernel<half, 4>(Params)",
        "void quickreduce::allreduce_prototype_twoshot<half>(half const*)",
        "mscclKernel_Sum_hip_bfloat16_Simple_false(ncclDevComm*)",
        "NCCLDevKernel_Generic",
        "void deep_ep::intranode::dispatch<8, 768>(int4*)",
    ],
)
def test_kernels_that_communicate(name):
    assert Classifier().communicates(name)


@pytest.mark.parametrize(
    "name",
    [
        "MatmulAllReduce",
        "aclnnAllGatherMatmul_AllGatherMatmul_AllGatherMatmul",
        "aclnnAll_ReduceAll_ReduceAll",
        "MoeInitRouting",
        "small_reduce_kernel",
        "triton_poi_fused_all_gather_into_tensor_0",
        "Default/AllGather-cell/Cast-op1",
        "void softmax<WarpAllReduce<float>>(float*)",
    ],
)
def test_kernels_that_compute(name):
    assert not Classifier().communicates(name)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("aclnnCast_CastAiCore_Cast", "Cast"),
        ("Default/network-Net/MatMul-op12", "MatMul"),
        ("Cast_e3f2a9c1d5b7e3f2a9c1d5b7e3f2a9c1_high_performance_210000000", "Cast"),
        ("<b>\n0x7f3a", "other"),
        ("ReduceSum7", "ReduceSum"),
        ("Conv2D12", "Conv2D"),
        ("GatherV27", "GatherV2"),
        ("MatMulV2", "MatMulV2"),
        ("Relu6", "Relu6"),
        ("Relu614", "Relu6"),
        ("aclnnAtan2_Atan2AiCore_Atan2", "Atan2"),
        ("aclnnCast_CastAiCore_CastToInt8", "CastToInt8"),
    ],
)
def test_a_type_loses_its_scope_hash_and_instance_number_and_keeps_its_own_digits(name, kind):
    assert kernel_type(name, "") == kind


@pytest.mark.parametrize("level", [0, 1])
def test_a_configured_kernel_is_communication_but_not_in_the_vendors_tables(level):
    files = files_of(simulated(Job(level=level, stages=1, replicas=1))[0])
    plain, expected = one_pass(files)
    engine, steps = one_pass(files, communication_kernels=("matmulv?",))
    tables = final_files(engine)
    rows = csv.DictReader(io.StringIO(tables["kernel_details.csv"].decode()))
    moved = round(sum(float(row["Duration(us)"]) for row in rows if "MatMulV2" in row["Name"]) * 1000)
    assert sum(step.communication_ns for step in steps) == moved > 0
    assert sum(step.compute_ns for step in steps) == sum(step.compute_ns for step in expected) - moved
    assert [step.free_ns for step in steps] == [step.free_ns for step in expected]
    for name, content in final_files(plain).items():
        assert not name.endswith(".csv") or tables[name] == content


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("is_listed", [True, False])
def test_a_context_parallel_ring_is_no_bubble(stages, is_listed):
    writes, truth = simulated(replace(RING, stages=stages))
    files = files_of(writes)
    metadata = json.loads(files[METADATA])
    groups = metadata["parallel_group_info"]
    metadata["parallel_group_info"] = {
        key: each for key, each in groups.items() if is_listed or each["group_name"] != "cp"
    }
    assert figures(one_pass(files | {METADATA: json.dumps(metadata).encode()})[1]) == figures(truth)
    assert all(bool(step.bubble_ns) == (stages > 1) for step in truth)


def test_the_config_names_a_ring_by_its_group():
    writes, truth = simulated(RING)
    files = files_of(writes)
    groups = json.loads(files.pop(METADATA))["parallel_group_info"]
    ring = next(key for key, group in groups.items() if group["group_name"] == "cp")
    assert figures(one_pass(files)[1]) != figures(truth)
    assert figures(one_pass(files, not_pipeline_groups=(ring,))[1]) == figures(truth)


def test_a_short_windows_steps_wait_for_its_metadata():
    writes, truth = simulated(RING)
    late = [replace(write, at_ns=write.at_ns + 10**9) if write.path == METADATA else write for write in writes]
    engine, published = live(sorted(late, key=lambda write: write.at_ns))
    assert figures([step for step, _ in published]) == figures(truth)
    assert not engine.stale


@pytest.mark.parametrize("has_earlier_window", [True, False])
def test_an_open_window_goes_by_the_one_before_it_or_is_read_again(has_earlier_window):
    writes, truth = simulated(replace(RING, slice_bytes=4096, steps=12))
    files, engine = files_of(writes), Engine(io.BytesIO)
    if has_earlier_window:
        engine.framework.assume_metadata(files[METADATA])
    for name, data in files.items():
        if name != METADATA and "end_info" not in name:
            engine.feed(name, data)
    steps = steps_in(engine.poll(0)) + steps_in(engine.poll(1))
    engine.feed(METADATA, files[METADATA])
    engine.refresh()
    assert steps
    assert (figures(steps) == figures(truth[: len(steps)])) == has_earlier_window == (not engine.stale)
