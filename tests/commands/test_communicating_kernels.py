"""A kernel that waits for its peers is communication in every result but the vendor's tables."""

import json

import pytest

from stepwatch.daemon import open_capture
from support.commands import Results, stepwatch
from support.files import write_files

DISPATCH = "MoeDistributeDispatchV2"
SLOW_STEP, WAIT_US = 9, 40_000


def write_rank(folder, has_types):
    """Each step has 6 ms of matrix work and a dispatch of 1 ms, which waits for a peer in one step."""
    lines, now = ["Step Id,Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us)"], 1_780_000_000 * 10**6
    for step in range(1, 13):
        for op_type, took in (("MatMul", 4000), (DISPATCH, 1000 + WAIT_US * (step == SLOW_STEP)), ("MatMul", 2000)):
            described = f"{op_type},MIX_AIC" if has_types else "N/A,N/A"
            lines.append(f"{step},0,aclnn{op_type}_{op_type}_{op_type},{described},{now},{took}")
            now += took + 5
    files = {"ASCEND_PROFILER_OUTPUT/kernel_details.csv": "\n".join([*lines, ""]).encode()}
    return write_files(folder / "h_1_20260101000000000_ascend_pt", files | {"profiler_info_0.json": b"{}"})


@pytest.mark.parametrize("has_types", [True, False], ids=["level1", "level0"])
def test_a_wait_in_moe_dispatch(has_types, tmp_path):
    capture = write_rank(tmp_path / "run", has_types)
    (spike,) = map(json.loads, stepwatch("explain", capture, "--json").stdout.splitlines())
    assert (spike["step"], spike["phase"]) == (SLOW_STEP, "communication")
    assert spike["lines"][0].endswith(f"{DISPATCH} took 40.0 ms longer, in transfer or waiting for a peer")

    found = json.loads(stepwatch("diff", f"{capture}@2-8", f"{capture}@{SLOW_STEP}", "--json").stdout)
    changes = {table: [(row["name"], row["change_ns"]) for row in found[table]] for table in ("phases", "collectives")}
    assert changes == {"phases": [("communication", WAIT_US * 1000)], "collectives": [(DISPATCH, WAIT_US * 1000)]}
    assert found["op_types"] == []

    kernels = open_capture(capture).kernels
    assert set(zip(kernels["type"], kernels["kind"], strict=True)) == {("MatMul", "compute"), (DISPATCH, "collective")}

    results = Results.of(capture, tmp_path / "out")
    row = results.table("step_trace_time")[SLOW_STEP - 1]
    assert (float(row["Computing"]), float(row["Communication"])) == (7000 + WAIT_US, 0)
    assert {row["OP Type"]: row["Count"] for row in results.table("op_statistic")} == {"MatMul": "24", DISPATCH: "12"}
