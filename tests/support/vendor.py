"""The vendor's own readers as oracles. A test that calls one is skipped unless the environment says where it is.

STEPWATCH_MSPROF: an executable that behaves like `analysis/msprof/msprof.py` of Ascend/msprof, with its native module.
STEPWATCH_TORCH_NPU: a folder that holds the `torch_npu/profiler` and `torch_npu/utils` sources of a torch-npu wheel.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import types
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pytest

TIMEOUT_S = 600


def ns(microseconds):
    """An exported time or duration as integer ns. A float could not hold an absolute one."""
    return round(Decimal(str(microseconds).strip()) * 1000)


@dataclass
class Export:
    events: list
    """The timeline's Chrome trace events, as written."""
    tables: dict
    """Rows of each CSV file by its kind, such as "op_summary"."""
    native: bool
    """Whether the C++ module made the timeline. It does not for every chip, and the Python path is less exact."""

    def slices(self, process):
        """The complete events of one process, such as "Ascend Hardware", by start. Each gains `start_ns`, `end_ns`."""
        pids = {e["pid"] for e in self.events if e["name"] == "process_name" and e["args"]["name"] == process}
        found = [
            {**e, "start_ns": ns(e["ts"]), "end_ns": ns(e["ts"]) + ns(e["dur"])}
            for e in self.events
            if e["ph"] == "X" and e["pid"] in pids
        ]
        return sorted(found, key=lambda e: e["start_ns"])

    def overlap_ns(self):
        """The total of each Overlap Analysis track."""
        totals = dict.fromkeys(("Computing", "Communication", "Communication(Not Overlapped)", "Free"), 0)
        for e in self.slices("Overlap Analysis"):
            totals[e["name"]] += e["end_ns"] - e["start_ns"]
        return totals


def msprof_export(prof_dir):
    """Exports the timeline and the summary of a `PROF_*` folder. The tool writes into it, so pass a copy."""
    tool, prof_dir = _setting("STEPWATCH_MSPROF"), Path(prof_dir)
    log = "".join(_run([tool, "export", kind, "-dir", prof_dir]) for kind in ("timeline", "summary"))
    output = prof_dir / "mindstudio_profiler_output"
    timelines = sorted(output.glob("msprof_[0-9]*.json"))
    # The tool exits with 0 even when it has given up.
    assert timelines, f"msprof exported no timeline:\n{log}"
    tables = {}
    for path in sorted(output.glob("*.csv")):
        with path.open(newline="") as file:
            tables.setdefault(path.stem.rpartition("_")[0], []).extend(csv.DictReader(file))
    logs = (prof_dir / "mindstudio_profiler_log").glob("*.log")
    native = any("export by msprof_analysis.so" in path.read_text(errors="replace") for path in logs)
    return Export(json.loads(timelines[-1].read_text()), tables, native)


def torch_npu_ops(capture_dir):
    """torch_npu's reading of an `*_ascend_pt` folder: `{"ops": [...], "enqueues": [...], "dequeues": [...]}`.

    Each record has `name`, `pid`, `tid`, `start_ns`, `end_ns` (Unix time) and `args`. Enqueues and dequeues are paired
    op_mark records, with `correlation_id` in their `args`.
    """
    root = _setting("STEPWATCH_TORCH_NPU")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "ops.json"
        # Its own process, because the parsers keep the first capture's clock in a singleton.
        _run([sys.executable, __file__, root, Path(capture_dir).resolve(), result])
        return json.loads(result.read_text())


def _setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def _run(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def _parse_torch_npu(root, capture, result):
    # Bare packages, since the real ones import torch and the native extension.
    for name in ("torch_npu", "torch_npu.profiler", "torch_npu.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(root, *name.split(".")))]
    for name in ("_C", "_C._profiler", "_init.common.warning_utils", "utils.utils", "utils._error_code"):
        sys.modules[f"torch_npu.{name}"] = mock.MagicMock()
    from torch_npu.profiler.analysis._profiler_config import ProfilerConfig
    from torch_npu.profiler.analysis.prof_common_func._file_tag import FileTag
    from torch_npu.profiler.analysis.prof_common_func._log import ProfilerLogger
    from torch_npu.profiler.analysis.prof_parse._fwk_file_parser import FwkFileParser

    def plain(records):
        return [
            {"name": r.name, "pid": r.pid, "tid": r.tid, "start_ns": r.ts, "end_ns": r.ts + r.dur, "args": r.args}
            for r in records
        ]

    # The logger would make a folder inside the capture.
    ProfilerLogger.init = ProfilerLogger.get_instance = mock.MagicMock()
    ProfilerConfig().load_info(capture)
    parser = FwkFileParser(capture)
    enqueues, dequeues = parser.get_task_queue_data()
    ops = parser.get_file_data_by_tag(FileTag.TORCH_OP)
    Path(result).write_text(json.dumps({"ops": plain(ops), "enqueues": plain(enqueues), "dequeues": plain(dequeues)}))


if __name__ == "__main__":
    _parse_torch_npu(*sys.argv[1:])
