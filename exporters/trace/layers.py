"""Puts the layers together."""

from collections.abc import Callable, Collection, Iterator
from typing import IO

from ...stream.columns.rows import NEVER, SECOND, Array
from ...stream.columns.table import Spans
from ...stream.store.clock import Clock
from ..writing.output import Output
from .device_layers import DeviceLayers, Hosts
from .events import Events, Process
from .host_layers import cann_layer, cpu_layer, framework_layer
from .memory_layer import memory_layer
from .parts import TimeRange
from .scopes import MAX_DEPTH, Scopes

LAYERS = "MindSpore", "CPU OP", "CANN", "Scope Layer", "Ascend Hardware", "HCCL", "Overlap Analysis", "Memory"
_ON_GPU = {"CANN": "CUDA", "Ascend Hardware": "GPU", "HCCL": "NCCL"}
DAY_NS = 86_400 * SECOND
# No thread id gets this high, and a viewer takes a thread with the process's id as its main.
PIDS_PER_LAYER = 100_000_000
SIDES = "host", "device"  # what a trace may leave out. The collectives are always there

MakeProcess = Callable[[int, int, str, str], Process]  # from a place in LAYERS, a device, a name and a label


class Layers:
    def __init__(self, output: Output) -> None:
        engine, store = output.engine, output.store
        self._store, self._options = store, output.options
        self._is_torch = engine.framework.name in ("torch_npu", "pytorch")
        self._names = {"MindSpore": "Python"} if self._is_torch else {}
        self._names |= _ON_GPU if store.dialect.is_gpu else {}
        self._clock = store.clock or Clock()
        self._is_aligned = self._clock.dated or store.has_one_clock
        self._first_op = min(table.extent()[0] for table in (store.ops, store.queue_ops, store.frames))
        dated = [store.cpu_kernels, store.annotations, *(timeline.tasks for timeline in store.devices.values())]
        firsts = [table.extent()[0] for table in dated]
        if self._is_aligned:
            firsts.append(self._first_op)
        self._first = min(*firsts, engine.call_extent[0])
        self._shift = 0 if self._is_aligned else (self._first if self._first < NEVER else 0) - self._first_op
        extents = [*(table.extent() for table in dated), engine.call_extent]
        for device, timeline in store.devices.items():
            extents += timeline.collectives.extent(), engine.steps[device].table.extent()
        for table in (store.ops, store.queue_ops) if self._clock.timed else ():
            extents += [(table.extent()[0] + self._shift, table.extent()[1] + self._shift)] if len(table) else []
        self.extent = min(first for first, _ in extents), max(last for _, last in extents)  # of the trace's times
        self._devices = {
            device: DeviceLayers(store, timeline, engine.steps[device].table, self._is_torch)
            for device, timeline in sorted(store.devices.items())
        }

    def measure(self) -> Iterator[None]:
        for layers in self._devices.values():
            yield from layers.measure()

    def collectives(self, device: int) -> Iterator[Array]:
        """In order, with the times that they have in the trace."""
        return map(self._devices[device].shifted, self._store.devices[device].collectives.in_order())

    def write(self, file: IO[bytes], part: TimeRange) -> Iterator[None]:
        options, first = self._options, self._first
        base = first // DAY_NS * DAY_NS if first < NEVER else None
        events = Events(file, base, options.trace_format == "vendor", options.indent, part.host)

        def make(place: int, device: int, name: str, label: str) -> Process:
            return Process(events, (place + 1) * PIDS_PER_LAYER + device, name, label)

        yield from self.draw(make, part)
        events.close()
        yield

    def draw(self, make: MakeProcess, part: TimeRange, shown: Collection[str] = SIDES) -> Iterator[None]:
        """Writes to processes of the caller's making, so that one file can take many captures."""
        store, level = self._store, self._options.level

        def process(layer: str, label: str, device: int = 0) -> Process:
            return make(LAYERS.index(layer), device, self._names.get(layer, layer), label)

        scope_layer, hosts = process("Scope Layer", ""), Hosts(None, None)
        if "host" in shown:
            is_apart = not self._is_aligned and self._first < NEVER
            label = "CPU, not aligned with the other layers" if is_apart else "CPU"
            framework, cann = process("MindSpore", label), process("CANN", "CPU")
            yield from self._host(framework, process("CPU OP", "CPU"), cann, scope_layer, part.host)
            hosts = Hosts(cann if level and store.call_count else None, framework if self._is_aligned else None)
        for device, layers in self._devices.items():
            label, spans = f"{'GPU' if store.dialect.is_gpu else 'NPU'} {device}", part.devices[device]
            if "device" in shown:
                scopes = Scopes(scope_layer, store.strings, label, 1 + (device + 1) * MAX_DEPTH)
                yield from layers.hardware(process("Ascend Hardware", label, device), hosts, scopes, spans)
            yield from layers.collectives(hccl := process("HCCL", label, device), hosts, spans)
            if "device" in shown:
                yield from layers.transfers(hccl, spans) if level else ()
                yield from layers.overlap(process("Overlap Analysis", label, device), spans)
        if "host" in shown:
            yield from memory_layer(store, process("Memory", ""))

    def _host(self, framework: Process, cpu: Process, cann: Process, scopes: Process, spans: Spans) -> Iterator[None]:
        store = self._store
        if self._clock.timed:
            yield from framework_layer(store, framework, self._is_torch, self._shift, spans)
        yield from cpu_layer(store, cpu, Scopes(scopes, store.strings, "CPU", 1), spans)
        yield from cann_layer(store, cann, self._options.level, spans)
