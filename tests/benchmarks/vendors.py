"""stepwatch and the vendors' tools on the same input. A tool whose variable is not set is left out."""

import os
import shutil
import sys
from functools import partial

from inputs import tools
from measure import Cost, header, process, row, typical
from throughput import steps_only, with_files

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False), analysis.get_comm_comp_overlap(visualize=False)
"""
# It leaves without freeing what it loaded.
JSON_LOAD = "import json, os, sys; trace = json.load(open(sys.argv[1])); os._exit(0)"


def msprof(commands, program, capture, scratch):
    prof = shutil.copytree(next(capture.rglob("host")).parent, scratch / "PROF_1")
    costs = [process(program, *command.split(), "-dir", prof) for command in commands]
    return Cost(sum(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def mindspore(python, capture, scratch):
    """Less what importing MindSpore takes."""
    op_range = next(capture.rglob("mindspore.op_range"))
    whole = process(
        python, tools() / "reference_mindspore.py", "decode", op_range, "--stage", "trace", "--dump", scratch
    )
    importing = process(python, "-c", "import mindspore.profiler")
    return Cost(whole.seconds - importing.seconds, whole.megabytes - importing.megabytes)


def json_load(python, capture, scratch):
    return process(python, "-c", JSON_LOAD, next(capture.glob("*.json")))


def hta(python, capture, scratch):
    return process(python, "-c", HTA, capture)


EXPORT, IMPORT = partial(msprof, ("export timeline", "export summary")), partial(msprof, ("import",))
CONTESTS = (
    ("qwen-x50", with_files, "msprof export", "STEPWATCH_MSPROF", EXPORT),
    ("qwen-x50", steps_only, "msprof import", "STEPWATCH_MSPROF", IMPORT),
    ("qwen-x1", with_files, "msprof export", "STEPWATCH_MSPROF", EXPORT),
    ("op-range-1m", with_files, "MindSpore", "STEPWATCH_MINDSPORE", mindspore),
    ("trace-view-1gb", steps_only, "json.load", None, json_load),
    ("kineto", steps_only, "HolisticTraceAnalysis", "STEPWATCH_HTA", hta),
)


def vendors(inputs):
    header("Input", "Work", "stepwatch", "Other tool", "Its cost", "Speed", "Memory")
    for name, ours, tool, variable, theirs in CONTESTS:
        if (program := os.environ.get(variable) if variable else sys.executable) and (capture := inputs(name)):
            own, other = typical(ours, capture, runs=5), typical(theirs, program, capture)
            ratios = f"{other.seconds / own.seconds:.1f}x", f"1/{other.megabytes / own.megabytes:.1f}"
            row(name, ours.__name__.replace("_", " "), own, tool, other, *ratios)
