"""Puts the layers together."""

from collections.abc import Iterator
from typing import BinaryIO

from ...stream.clock import Clock
from ...stream.columns import NEVER, SECOND
from ...stream.engine import Engine
from .device_layers import DeviceLayers
from .events import Events, Process
from .host_layers import cann_layer, cpu_layer, framework_layer
from .scopes import MAX_DEPTH, Scopes

LAYERS = "MindSpore", "CPU OP", "CANN", "Scope Layer", "Ascend Hardware", "HCCL", "Overlap Analysis"
DAY_NS = 86_400 * SECOND
PIDS_PER_LAYER = (
    100_000_000  # no thread id gets this high, and a viewer takes a thread with the process's id as its main
)


def write_trace(engine: Engine, file: BinaryIO, vendor: bool = False) -> Iterator[None]:
    store, is_torch = engine.store, engine.framework.name == "torch_npu"
    clock = store.clock or Clock()
    first_op = min(store.ops.extent()[0], store.queue_ops.extent()[0])
    dated = [store.cpu_kernels, store.annotations, *(timeline.tasks for timeline in store.devices.values())]
    first = min(*(table.extent()[0] for table in dated), first_op if clock.dated else NEVER, engine.call_extent[0])
    events = Events(file, first // DAY_NS * DAY_NS if first < NEVER else None, vendor)

    def process(layer: str, label: str, device: int = 0) -> Process:
        name = "Python" if layer == "MindSpore" and is_torch else layer
        return Process(events, (LAYERS.index(layer) + 1) * PIDS_PER_LAYER + device, name, label)

    framework = process(
        "MindSpore", "CPU" if clock.dated or first == NEVER else "CPU, not aligned with the other layers"
    )
    cann, scope_layer = process("CANN", "CPU"), process("Scope Layer", "")
    if clock.timed:
        shift = 0 if clock.dated else (first if first < NEVER else 0) - first_op
        yield from framework_layer(store, framework, is_torch, shift)
    yield from cpu_layer(store, process("CPU OP", "CPU"), Scopes(scope_layer, store.strings, "CPU", 1))
    yield from cann_layer(store, cann)
    for device, timeline in sorted(store.devices.items()):
        label, steps = f"NPU {device}", engine.steps[device].table
        layers = DeviceLayers(store, timeline, steps, cann, framework if clock.dated else None, is_torch)
        scopes = Scopes(scope_layer, store.strings, label, 1 + (device + 1) * MAX_DEPTH)
        yield from layers.measure()
        yield from layers.hardware(process("Ascend Hardware", label, device), scopes)
        yield from layers.collectives(process("HCCL", label, device))
        yield from layers.overlap(process("Overlap Analysis", label, device))
    events.close()
