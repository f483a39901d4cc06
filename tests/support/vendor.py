"""The vendor's own readers as oracles. A test that calls one is skipped unless the environment says where it is.

STEPWATCH_MSPROF: an executable that behaves like `analysis/msprof/msprof.py` of Ascend/msprof, with its native module.
STEPWATCH_TORCH_NPU: a folder that holds the `torch_npu/profiler` and `torch_npu/utils` sources of a torch-npu wheel.
STEPWATCH_MSPROF_ANALYZE: the `msprof-analyze` program, from the package of that name.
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
_MINDSPORE_BY_STEP = """
import json, pathlib, sys
from mindspore.profiler.analysis.viewer.ascend_communication_viewer import AscendCommunicationViewer
folder = pathlib.Path(sys.argv[1])
paths = dict.fromkeys(("ascend_profiler_output_path", "msprof_analyze_output_path", "ascend_ms_dir"), str(folder))
viewer = AscendCommunicationViewer(**paths)
windows = json.loads((folder / "windows.json").read_text())
viewer._update_step_list({str(number): (start / 1000, end / 1000) for number, start, end in windows})
viewer._generate_communication()
viewer._generate_matrix()
(folder / "result.json").write_text(json.dumps([viewer.output_communication, viewer.output_matrix_data]))
"""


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


def msprof_communication(prof_dir):
    """The two files of `msprof analyze` for an exported `PROF_*` folder: operators, not yet parted into steps."""
    log = _run([_setting("STEPWATCH_MSPROF"), "analyze", "-dir", prof_dir, "-r", "communication,communication_matrix"])
    paths = [Path(prof_dir, "analyze", f"{name}.json") for name in ("communication", "communication_matrix")]
    assert all(path.exists() for path in paths), log
    return [json.loads(path.read_text()) for path in paths]


def communication_by_step(framework, operators, matrix, windows):
    """What a framework makes of `msprof_communication`, given each step's number, start and end."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (("communication", operators), ("communication_matrix", matrix), ("windows", windows)):
            Path(folder, f"{name}.json").write_text(json.dumps(content))
        if framework == "torch":
            _run([sys.executable, __file__, "communication", _setting("STEPWATCH_TORCH_NPU"), folder])
        else:
            _run([_setting("STEPWATCH_MINDSPORE"), "-c", _MINDSPORE_BY_STEP, folder])
        return json.loads(Path(folder, "result.json").read_text())


def msprof_analyze_cluster(ranks, output):
    """Runs `msprof-analyze cluster` on a folder of ranks. Gives the contents of each file that it writes, by name."""
    output.mkdir(mode=0o750)
    log = _run([_setting("STEPWATCH_MSPROF_ANALYZE"), "cluster", "-m", "all", "-d", ranks, "-o", output])
    files = {path.name: path.read_text() for path in output.glob("cluster_analysis_output/*.*")}
    assert files, log
    return files


def torch_npu_ops(capture_dir):
    """torch_npu's reading of an `*_ascend_pt` folder: `{"ops": [...], "enqueues": [...], "dequeues": [...]}`.

    Each record has `name`, `pid`, `tid`, `start_ns`, `end_ns` (Unix time) and `args`. Enqueues and dequeues are paired
    op_mark records, with `correlation_id` in their `args`.
    """
    root = _setting("STEPWATCH_TORCH_NPU")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "ops.json"
        # Its own process, because the parsers keep the first capture's clock in a singleton.
        _run([sys.executable, __file__, "ops", root, Path(capture_dir).resolve(), result])
        return json.loads(result.read_text())


def _setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def _run(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def _stand_in_for_torch_npu(root):
    # Bare packages, since the real ones import torch and the native extension.
    for name in ("torch_npu", "torch_npu.profiler", "torch_npu.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(root, *name.split(".")))]
    for name in ("_C", "_C._profiler", "_init.common.warning_utils", "utils.utils", "utils._error_code"):
        sys.modules[f"torch_npu.{name}"] = mock.MagicMock()


def _torch_npu_by_step(root, folder):
    _stand_in_for_torch_npu(root)
    from torch_npu.profiler.analysis.prof_view._communication_parser import CommunicationParser

    def read(name):
        return json.loads(Path(folder, f"{name}.json").read_text())

    module, results = sys.modules[CommunicationParser.__module__], []
    module.CANNFileParser, module.FileManager = mock.MagicMock(), mock.MagicMock()
    module.CANNFileParser().get_analyze_communication_data.side_effect = (
        read("communication"),
        read("communication_matrix"),
    )
    module.FileManager.create_json_file.side_effect = lambda _, content, name: results.append(content)
    parser = CommunicationParser.__new__(CommunicationParser)
    parser._profiler_path = parser._output_path = folder
    parser.step_list = [
        {"step_id": str(number), "start_ts": start, "end_ts": end, "comm_ops": {}}
        for number, start, end in read("windows")
    ]
    parser.generate_view()
    Path(folder, "result.json").write_text(json.dumps(results))


def _parse_torch_npu(root, capture, result):
    _stand_in_for_torch_npu(root)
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
    {"ops": _parse_torch_npu, "communication": _torch_npu_by_step}[sys.argv[1]](*sys.argv[2:])
