"""The generations of the frameworks' binary files, and of the writers that flush them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Layout:
    framework: Literal["mindspore", "torch"]
    version: str
    file: str
    """The op_range file's name; `{rank}` stands for the rank."""
    fixed_bytes: int
    """Size of an op_range record's fixed part."""
    name_field: int
    queue_records: int
    """The writer empties its queue once it holds more records than this."""
    torn: bool
    """Whether stdio holds back the last partial block of each burst."""
    shifted_events: bool = False
    """MindSpore 2.6.0 lacks event 50, so later indexes are one lower."""
    warms_up: bool = False
    """Whether CANN already collects during a schedule's warm-up step, as from torch_npu v7.0 on."""


LAYOUTS: dict[str, Layout] = {
    "mindspore-2.3rc": Layout("mindspore", "2.3.0rc2", "op_range_{rank}", 57, 3, 2, False),
    "mindspore-2.3dev": Layout("mindspore", "2.3.0.dev", "op_range_{rank}", 65, 3, 2, False),
    "mindspore-2.3": Layout("mindspore", "2.3.1", "op_range_{rank}", 73, 3, 1_000_000, False),
    "mindspore-2.5": Layout("mindspore", "2.5.0", "op_range_{rank}", 74, 3, 2_000_000, False),
    "mindspore-2.6": Layout("mindspore", "2.6.0", "mindspore.op_range", 54, 13, 104_857, True, shifted_events=True),
    "mindspore-2.10": Layout("mindspore", "2.10.0", "mindspore.op_range", 54, 13, 104_857, True),
    "torch-6.0rc2": Layout("torch", "2.1.0.post6", "torch.op_range", 57, 3, 256, True),
    "torch-6.0rc3": Layout("torch", "2.1.0.post8", "torch.op_range", 58, 3, 256, True),
    "torch-6.0": Layout("torch", "2.7.1", "torch.op_range", 58, 2, 256, True, warms_up=True),
}

NEWEST = {"mindspore": "mindspore-2.10", "torch": "torch-6.0"}
