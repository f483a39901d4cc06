"""An export that lists more steps than it has kernels for."""

from support.commands import Results, stepwatch
from support.files import write_files

START_US = 1_780_000_000 * 10**6


def test_steps_without_their_kernels_are_not_idle_in_any_result(tmp_path):
    steps = "Iteration ID,Iteration End(us),Iteration Time(us)\n"
    steps += "".join(f"{number},{START_US + 2000 * number},2000\n" for number in range(1, 5))
    kernels = "Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Stream ID\n"
    kernels += f"MatMul-op1,MatMul,AI_CORE,{START_US + 10},1980,2\n"
    files = {"step_trace_0_1_1.csv": steps.encode(), "op_summary_0_1_1.csv": kernels.encode()}
    write_files(tmp_path / "run/PROF_1_20260101000000000_A/device_0/summary", files)
    results = Results.of(tmp_path / "run", tmp_path / "out")
    assert [(row["Step"], row["Computing"]) for row in results.table("step_trace_time")] == [("1", "1980")]
    assert results.manifest["counts"]["incomplete_steps"] == 3
    advice = stepwatch("explain", tmp_path / "run", "--advice").stdout
    assert advice.startswith("No advice")
    assert "Steps left out: 3 incomplete" in advice
