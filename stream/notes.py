"""Why a capture gives fewer figures than it could, and what to change."""

from .engine import Engine
from .steps import NO_CLOCK

_SWITCHES = {
    "2.3": "set host_stack=True in Profiler()",
    "2.4": 'set profile_framework="all" in Profiler()',
    "later": "put ProfilerActivity.CPU in activities",
}


def notes(engine: Engine, framework: str | None) -> list[str]:
    """`framework` is who wrote the capture, if that is known."""
    store, found = engine.store, []
    if engine.framework.ops is None and (framework or engine.framework.info):
        found.append(f"op_range is missing, so there are no host ops or step marks: {_switch(engine, framework)}")
    elif store.clock and not store.clock.timed:
        found.append(NO_CLOCK)
    elif len(store.ops) and not len(store.marks):
        found.append("op_range has no ProfilerStep marks: give the profiler a schedule, and call its step()")
    found += [
        f"device {device} has no task log, so its steps have no phases"
        for device, timeline in sorted(store.devices.items())
        if not len(timeline.tasks)
    ]
    return found


def _switch(engine: Engine, framework: str | None) -> str:
    version = engine.framework.info and engine.framework.info.ms_version
    if framework == "torch_npu":
        return _SWITCHES["later"]
    if version:
        return _SWITCHES.get(".".join(version.split(".")[:2]), _SWITCHES["later"])
    switches = f"{_SWITCHES['later']} (MindSpore 2.4: {_SWITCHES['2.4']}; 2.3: {_SWITCHES['2.3']})"
    return switches + ("" if engine.prof else ". On a CPU target MindSpore writes none")
