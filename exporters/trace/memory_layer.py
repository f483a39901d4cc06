"""The counters of memory, in MB."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ...stream.columns.joins import groups
from ...stream.columns.rows import Array, pick
from ...stream.store.memory_tables import MB, TOTALS, Pool
from ...stream.store.store import Store
from .events import Process


def memory_layer(store: Store, process: Process) -> Iterator[None]:
    memory = store.memory
    # Ticks with no anchor have no place among the other layers.
    for rows in chain(memory.records() if memory.clock.dated else (), memory.samples()):
        for pool, members in groups(rows["pool"]):
            for device, own in groups(rows["device"][members]) if pool != Pool.OTHER else ():
                for total in TOTALS:
                    title = "GE" if pool == Pool.GE else Pool(pool).name.title()
                    _draw(process, f"{title} {total}", device, rows.take(members[own]), total)
        yield
    held: dict[tuple[int, int], int] = {}
    for rows in memory.modules():
        for module, members in groups(rows["module"]):
            for device, own in groups(rows["device"][members]):
                # Most modules hold nothing, and the others seldom change.
                samples = rows.take(members[own])
                changes = pick(samples, np.diff(samples["reserved"], prepend=held.get((module, device), 0)) != 0)
                held[module, device] = int(samples["reserved"][-1])
                _draw(process, f"Module {store.strings[int(samples['name'][0])]} reserved", device, changes, "reserved")
        yield


def _draw(process: Process, name: str, device: int, rows: Array, total: str) -> None:
    known = rows[total] >= 0
    title = f"NPU {device} {name}" if device >= 0 else name
    process.counters(title, rows["start"][known], "MB", rows[total][known] / MB)
