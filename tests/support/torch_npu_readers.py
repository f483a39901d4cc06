"""Runs torch_npu's own readers, without torch. Usage: python torch_npu_readers.py SOURCES READER ARGUMENT...

Each reading needs a process of its own, because the parsers keep the first capture's clock in a singleton.
"""

import json
import sys
import types
from pathlib import Path
from unittest import mock


def stand_in_for_torch_npu(root):
    # Bare packages, since the real ones import torch and the native extension.
    for name in ("torch_npu", "torch_npu.profiler", "torch_npu.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(root, *name.split(".")))]
    for name in ("_C", "_C._profiler", "_init.common.warning_utils", "utils.utils", "utils._error_code"):
        sys.modules[f"torch_npu.{name}"] = mock.MagicMock()


def _open_capture(capture):
    from torch_npu.profiler.analysis._profiler_config import ProfilerConfig
    from torch_npu.profiler.analysis.prof_common_func._log import ProfilerLogger
    from torch_npu.profiler.analysis.prof_parse._fwk_file_parser import FwkFileParser

    # The logger would make a folder inside the capture.
    ProfilerLogger.init = ProfilerLogger.get_instance = mock.MagicMock()
    ProfilerConfig().load_info(capture)
    return FwkFileParser(capture)


def read_ops(capture, output):
    """Writes result.json, with the ops and the task queue's ranges."""
    from torch_npu.profiler.analysis.prof_common_func._file_tag import FileTag

    def plain(records):
        return [
            {"name": r.name, "pid": r.pid, "tid": r.tid, "start_ns": r.ts, "end_ns": r.ts + r.dur, "args": r.args}
            for r in records
        ]

    parser = _open_capture(capture)
    enqueues, dequeues = parser.get_task_queue_data()
    ops = parser.get_file_data_by_tag(FileTag.TORCH_OP)
    result = {"ops": plain(ops), "enqueues": plain(enqueues), "dequeues": plain(dequeues)}
    Path(output, "result.json").write_text(json.dumps(result))


def read_communication(folder):
    """Splits msprof's two files by the steps in windows.json, and writes result.json."""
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


def read_memory(capture, output):
    """Writes the memory tables, and frames.json with the Python frames."""
    from torch_npu.profiler.analysis.prof_bean._npu_module_mem_bean import NpuModuleMemoryBean
    from torch_npu.profiler.analysis.prof_common_func._constant import Constant
    from torch_npu.profiler.analysis.prof_common_func._file_manager import FileManager
    from torch_npu.profiler.analysis.prof_common_func._file_tag import FileTag
    from torch_npu.profiler.analysis.prof_common_func._tree_builder import TreeBuilder
    from torch_npu.profiler.analysis.prof_view import _memory_prepare_parser, _memory_view_parser

    parser = _open_capture(capture)
    Path(output, "frames.json").write_text(json.dumps(parser.get_python_trace_data({})))
    ops, (enqueues, dequeues) = parser.get_file_data_by_tag(FileTag.TORCH_OP), parser.get_task_queue_data()
    settings = {"profiler_path": capture, "output_path": output, Constant.EXPORT_TYPE: [Constant.Text]}
    settings[Constant.ACTIVITIES] = [Constant.NPU_ACTIVITIES]
    known = {
        Constant.TREE_BUILD_PARSER: TreeBuilder.build_tree(ops, enqueues),
        Constant.TORCH_OP_PARSER: ops,
        Constant.TASK_QUEUE_PARSER: {Constant.ENQUEUE_DATA: enqueues, Constant.DEQUEUE_DATA: dequeues},
    }
    # It would ask an installed CANN for its version.
    _memory_prepare_parser.CannPackageManager = mock.Mock(is_support_default_export_db=lambda: False)
    status, prepared = _memory_prepare_parser.MemoryPrepareParser("prepare", settings).run(known)
    assert status == Constant.SUCCESS
    status, _ = _memory_view_parser.MemoryViewParser("view", settings).run({Constant.MEMORY_PREPARE: prepared})
    assert status == Constant.SUCCESS
    for path in Path(capture).glob("PROF_*/mindstudio_profiler_output/npu_module_mem_*.csv"):
        rows = [bean.row for bean in FileManager.read_csv_file(str(path), NpuModuleMemoryBean)]
        FileManager.create_csv_file(output, rows, "npu_module_mem.csv", NpuModuleMemoryBean.SHOW_HEADERS)


def read_dynamic_config(folder):
    """Writes result.json, with what it makes of profiler_config.json. If that is missing, it writes its default."""
    for name in ("torch", "torch_npu.npu", "torch_npu.utils.collect_env"):
        sys.modules[name] = mock.MagicMock()
    sys.modules["torch_npu"]._C = mock.MagicMock()
    sys.modules["torch_npu.utils"]._should_print_warning = lambda: True
    from torch_npu.profiler._dynamic_profiler import _dynamic_profiler_config_context as context
    from torch_npu.profiler._dynamic_profiler._dynamic_profiler_monitor_shm import (
        DynamicProfilerShareMemory,
        FileManager,
    )

    path = Path(folder, "profiler_config.json")
    if not path.exists():
        FileManager.create_json_file_by_path(str(path), DynamicProfilerShareMemory.JSON_DATA, indent=4)
    context.DynamicProfilerUtils = mock.MagicMock(**{"is_dyno_model.return_value": False})
    parsed = context.ConfigContext(FileManager.read_json_file(str(path)) | {"is_valid": True})
    result = {name: getattr(parsed, name)() for name in ("valid", "start_step", "active", "analyse")}
    result["level"] = parsed.experimental_config._profiler_level
    Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    sources, reader, *arguments = sys.argv[1:]
    stand_in_for_torch_npu(sources)
    globals()[f"read_{reader}"](*arguments)
