"""Puts the layers together."""

from collections.abc import Iterator
from typing import IO

from ...stream.clock import Clock
from ...stream.columns import NEVER, SECOND
from ..output import Output
from .device_layers import DeviceLayers, Hosts
from .events import Events, Process
from .host_layers import cann_layer, cpu_layer, framework_layer
from .memory_layer import memory_layer
from .parts import Part
from .scopes import MAX_DEPTH, Scopes

LAYERS = "MindSpore", "CPU OP", "CANN", "Scope Layer", "Ascend Hardware", "HCCL", "Overlap Analysis", "Memory"
_ON_GPU = {"CANN": "CUDA", "Ascend Hardware": "GPU", "HCCL": "NCCL"}
DAY_NS = 86_400 * SECOND
# No thread id gets this high, and a viewer takes a thread with the process's id as its main.
PIDS_PER_LAYER = 100_000_000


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
        firsts = [table.extent()[0] for table in dated] + [self._first_op] * self._is_aligned
        self._first = min(*firsts, engine.call_extent[0])
        self._devices = {
            device: DeviceLayers(store, timeline, engine.steps[device].table, self._is_torch)
            for device, timeline in sorted(store.devices.items())
        }

    def measure(self) -> Iterator[None]:
        for layers in self._devices.values():
            yield from layers.measure()

    def write(self, file: IO[bytes], part: Part) -> Iterator[None]:
        store, options, first = self._store, self._options, self._first
        base = first // DAY_NS * DAY_NS if first < NEVER else None
        events = Events(file, base, options.trace_format == "vendor", options.indent, part.host)

        def process(layer: str, label: str, device: int = 0) -> Process:
            pid = (LAYERS.index(layer) + 1) * PIDS_PER_LAYER + device
            return Process(events, pid, self._names.get(layer, layer), label)

        framework = process(
            "MindSpore", "CPU" + ", not aligned with the other layers" * (not self._is_aligned and first < NEVER)
        )
        cann, scope_layer = process("CANN", "CPU"), process("Scope Layer", "")
        if self._clock.timed:
            shift = 0 if self._is_aligned else (first if first < NEVER else 0) - self._first_op
            yield from framework_layer(store, framework, self._is_torch, shift, part.host)
        yield from cpu_layer(store, process("CPU OP", "CPU"), Scopes(scope_layer, store.strings, "CPU", 1), part.host)
        yield from cann_layer(store, cann, options.level, part.host)
        hosts = Hosts(cann if options.level and store.call_count else None, framework if self._is_aligned else None)
        for device, layers in self._devices.items():
            label, spans = f"{'GPU' if store.dialect.is_gpu else 'NPU'} {device}", part.devices[device]
            scopes = Scopes(scope_layer, store.strings, label, 1 + (device + 1) * MAX_DEPTH)
            yield from layers.hardware(process("Ascend Hardware", label, device), hosts, scopes, spans)
            yield from layers.collectives(hccl := process("HCCL", label, device), hosts, spans)
            if options.level:
                yield from layers.transfers(hccl, spans)
            yield from layers.overlap(process("Overlap Analysis", label, device), spans)
        yield from memory_layer(store, process("Memory", ""))
        events.close()
        yield
