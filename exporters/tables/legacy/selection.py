"""The rows that these tables are made of, and the number in their files' names."""

from collections.abc import Generator, Iterator

from ....stream.columns.joins import map_distinct
from ....stream.columns.rows import Array, TaskFlag, flagged, pick
from ....stream.columns.table import Table
from ....stream.formats.legacy.devices import AI_CPU
from ....stream.formats.legacy.findings import found
from ....stream.formats.legacy.gpu import Gpu
from ...writing.output import Output
from .totals import Total, add_up

US, MS = 10**3, 10**6


def file_number(output: Output, device: int | None = None) -> int:
    """The rank. Where none is known, or it has several devices, the device."""
    has_rank = bool(output.rank) or output.engine.framework.rank is not None
    return output.rank if device is None or (has_rank and len(output.store.devices) < 2) else device


def ascend_devices(output: Output) -> list[int]:
    """Those of a MindSpore capture that have tasks."""
    is_ascend = output.is_mindspore and not found(output.store, Gpu)
    return [device for device, timeline in sorted(output.store.devices.items()) if is_ascend and len(timeline.tasks)]


def chosen(output: Output, table: Table, device: int | None = None) -> Iterator[Array]:
    for rows in table.blocks():
        yield pick(rows, output.holds(rows["start"], device))


def kernels(output: Output, device: int, on_ai_cpu: bool | None = None) -> Iterator[Array]:
    strings = output.store.strings
    for tasks in chosen(output, output.store.devices[device].tasks, device):
        wanted = flagged(tasks, TaskFlag.KERNEL)
        if on_ai_cpu is not None:
            wanted &= map_distinct(lambda kind: (strings[kind] == AI_CPU) == on_ai_cpu, bool, tasks["type"])
        yield pick(tasks, wanted)


def by_name(output: Output, table: Table) -> Generator[None, None, dict[str, Total]]:
    """For a table of the host's."""
    return add_up(chosen(output, table), ("name", "name"), lambda name, _: output.store.strings[name])
