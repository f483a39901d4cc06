"""torch_npu's own reading of a profiler_config.json. Usage: STEPWATCH_TORCH_NPU FILE

It prints what the parser made of the file. With no such file, it writes the vendor's default one.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from vendor import _stand_in_for_torch_npu


def main(root, path):
    _stand_in_for_torch_npu(root)
    for name in ("torch", "torch_npu.npu", "torch_npu.utils.collect_env"):
        sys.modules[name] = mock.MagicMock()
    sys.modules["torch_npu"]._C = mock.MagicMock()
    sys.modules["torch_npu.utils"]._should_print_warning = lambda: True
    from torch_npu.profiler._dynamic_profiler import _dynamic_profiler_config_context as context
    from torch_npu.profiler._dynamic_profiler._dynamic_profiler_monitor_shm import (
        DynamicProfilerShareMemory,
        FileManager,
    )

    if not Path(path).exists():
        FileManager.create_json_file_by_path(path, DynamicProfilerShareMemory.JSON_DATA, indent=4)
    context.DynamicProfilerUtils = mock.MagicMock(**{"is_dyno_model.return_value": False})
    parsed = context.ConfigContext(FileManager.read_json_file(path) | {"is_valid": True})
    found = {name: getattr(parsed, name)() for name in ("valid", "start_step", "active", "analyse")}
    print(json.dumps(found | {"level": parsed.experimental_config._profiler_level}))


if __name__ == "__main__":
    main(*sys.argv[1:])
