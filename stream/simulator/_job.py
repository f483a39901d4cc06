"""What goes into a simulation, and what comes out."""

from dataclasses import dataclass
from typing import Literal, get_args, get_origin, get_type_hints

from ._layouts import LAYOUTS, NEWEST, Layout


@dataclass(frozen=True)
class Fault:
    """Costs `rank` an extra `ns` in `step`; the ranks that wait for it feel that too.

    "slow" spreads the time over the step's kernels, "bubble" adds it to the first pipeline transfer, and "stall" to the
    wait for data. A host that runs ahead of its device hides that much of a stall.
    """

    step: int
    rank: int
    kind: Literal["slow", "bubble", "stall"]
    ns: int


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job of `stages * replicas` ranks, eight to a host. Rank r is in stage `r // replicas`. Steps count from 1."""

    stages: int = 2
    replicas: int = 2
    microbatches: int = 2
    layers: int = 1
    """In each stage."""
    steps: int = 4
    """In each window."""
    windows: int = 1
    """0 goes on for ever."""
    gap_steps: int = 0
    """Steps that pass unrecorded between two windows. A warm-up step is one of them, so then there is at least one."""
    warm_up: bool | None = None
    """Whether each window begins with a warm-up step. By default it does with a torch_npu schedule that has one.

    The step runs before `start_info`, and has no true step. CANN keeps its host records, but discards each
    `slice_bytes` of the device's log that fills during it. The framework records nothing of it.
    """
    context_parallel: bool = False
    """Whether the replicas of a stage pass keys and values round a ring, with single sends and receives."""
    kernel_ns: int = 200_000
    """A typical kernel's duration. Below about 20,000 the host cannot keep the device busy."""
    framework: Literal["mindspore", "torch", "none"] = "mindspore"
    layout: str | None = None
    """A key of `LAYOUTS`; by default the framework's newest."""
    marks: Literal["host", "device", "none"] = "host"
    """Host marks need a framework. Where no marks are written, true steps follow those that would have been."""
    level: Literal[0, 1] = 0
    chip: Literal["910b", "910b-narrow", "910a", "950"] = "910b"
    collectives: Literal["ffts", "tasks", "aicpu", "mc2"] = "ffts"
    """"mc2" adds a fused operator to each layer. Chips without FFTS+ write "tasks" in place of "ffts"."""
    graph: Literal["eager", "static", "captured"] = "eager"
    first_task_id: int = 0
    flips: bool = True
    run_ahead: int = 0
    """Step n's mark ends only when the device has finished step `n - run_ahead`."""
    skew_ns: int = 0
    """Device times appear this much too early."""
    clock_skew_ns: int = 0
    """Each rank's wall clock is wrong by its own amount, of up to this much either way."""
    clock_drift_ppm: int = 0
    """The same for the speed of its counters."""
    details: bool = False
    """Shapes, dtypes, stacks, flops and custom info in the framework's records."""
    mstx: bool = False
    jitter: float = 0
    """The standard deviation of each rank's speed from step to step, as a share."""
    faults: tuple[Fault, ...] = ()
    fault_every: int = 0
    """A random fault in about one step of this many."""
    start_ns: int = 1_780_000_000_000_000_000
    seed: int = 0
    flat: bool = False
    """All ranks share one `profiler/` directory, as up to MindSpore 2.4."""
    slice_bytes: int = 2 << 20
    """Where slices close and device streams flush. Lower it to get many bursts from a small job."""
    queue_records: int | None = None
    """Replaces the layout's own threshold, for the same purpose."""

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Job).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                raise ValueError(f"{name} must be one of {get_args(hint)}, not {getattr(self, name)!r}")
        for name in ("stages", "replicas", "microbatches", "layers", "steps", "kernel_ns", "slice_bytes"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        for name in ("windows", "gap_steps", "first_task_id", "run_ahead", "fault_every", "start_ns"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")
        fitting = [name for name, layout in LAYOUTS.items() if layout.framework == self.framework]
        if self.layout is not None and self.layout not in fitting:
            raise ValueError(f"layout {self.layout!r} is not one of framework {self.framework!r}: {fitting}")
        # The 910a has neither kind, and no reader shows what marks an MC2 operator's tasks on the 950.
        if (self.chip, self.collectives) in (("910a", "aicpu"), ("910a", "mc2"), ("950", "mc2")):
            raise ValueError(f"{self.collectives} collectives cannot be simulated on the {self.chip}")
        if self.flat and (self.windows != 1 or self.op_layout is None or "{rank}" not in self.op_layout.file):
            raise ValueError("a flat directory needs one window, and a layout whose file name holds the rank")
        if self.warm_up and self.framework == "mindspore":
            raise ValueError("MindSpore collects nothing during its warm-up")
        if self.context_parallel and (self.framework != "torch" or self.replicas == 1):
            raise ValueError("a context-parallel ring needs torch and at least two replicas")
        for fault in self.faults:
            if fault.kind not in ("slow", "bubble", "stall") or not 0 <= fault.rank < self.ranks or fault.ns < 0:
                raise ValueError(f"{fault} does not fit this job")
            if fault.kind == "bubble" and self.stages == 1:
                raise ValueError("a bubble needs at least two stages")

    @property
    def ranks(self) -> int:
        return self.stages * self.replicas

    @property
    def warm_up_steps(self) -> int:
        if self.warm_up is None:
            return int(self.marks == "host" and self.op_layout is not None and self.op_layout.warms_up)
        return int(self.warm_up)

    @property
    def wait_steps(self) -> int:
        """Steps between two windows during which the profiler is off."""
        return max(0, self.gap_steps - self.warm_up_steps)

    @property
    def op_layout(self) -> Layout | None:
        return None if self.framework == "none" else LAYOUTS[self.layout or NEWEST[self.framework]]


@dataclass(frozen=True, slots=True)
class Write:
    """At `at_ns`, `data` is appended to the file at the relative `path`."""

    at_ns: int
    path: str
    data: bytes


@dataclass(frozen=True, slots=True)
class TrueStep:
    """A step as it happened, free of clock skew. `capture` is the first part of its files' paths."""

    capture: str
    rank: int
    device: int
    step: int
    start_ns: int
    duration_ns: int
    compute_ns: int
    communication_ns: int
    bubble_ns: int
    free_ns: int
    overlapped_ns: int
    preparing_ns: int
    kernels: int

    @property
    def at_ns(self) -> int:
        """The step's end, which is its place among the writes."""
        return self.start_ns + self.duration_ns
