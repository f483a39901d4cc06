"""npu_module_mem.csv: what each of CANN's modules holds. MindSpore keeps msprof's KB, and torch_npu makes MB of it."""

from collections.abc import Iterator

from ....stream.columns.rows import pick
from ....stream.store.memory_tables import KB, MB
from ...writing.output import Output
from .spelling import Spelling


def write_npu_module_mem(output: Output) -> Iterator[None]:
    spell = Spelling(output)
    label, unit = ("KB", KB) if output.is_mindspore else ("MB", MB)
    header = "Device_id", "Component", "Timestamp(us)", f"Total Reserved({label})", "Device"
    with spell.table("npu_module_mem.csv", header) as write:
        for rows in output.store.memory.modules():
            rows = pick(rows, output.holds(rows["start"]))
            write(
                len(rows),
                spell.numbers(rows["device"]),
                spell.names(rows["name"]),
                spell.microseconds(rows["start"]),
                spell.amounts(rows["reserved"], unit),
                spell.devices(rows["device"]),
            )
            yield
