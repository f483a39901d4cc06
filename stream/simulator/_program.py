"""What one rank does in one step: a transformer under the one-forward-one-backward pipeline schedule."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import Literal

from ._job import Job

NO_MODEL = 0xFFFFFFFF
MODEL_ID = 1
HIDDEN_SHAPE = (8, 2048, 4096)
INPUT_SHAPES = ";".join([",".join(map(str, HIDDEN_SHAPE))] * 2)  # of an op, as both frameworks spell them
ACTIVATION_COUNT = 8 * 2048 * 4096
GRADIENT_COUNT = 12 * 4096 * 4096
RING_LINKS = "cp_next", "cp_previous"
"""A rank's communicators with its two neighbours in a context-parallel ring. A ring of two has only the first."""


class Kind(Enum):
    KERNEL = auto()
    COPY = auto()
    RECORD = auto()
    WAIT = auto()
    COLLECTIVE = auto()
    FUSED = auto()
    """The AI CPU half of an MC2 operator."""
    TRACE = auto()
    EXECUTE = auto()
    SWITCH = auto()
    """Profiling on or off."""
    FLIP = auto()


class Tag(IntEnum):
    MODEL_START = 0
    MODEL_END = 1
    FORWARD_START = 2
    BACKWARD_END = 3
    ITERATION_END = 4
    MSTX_MARK = 11
    MSTX_RANGE = 12
    STEP_START = 60000
    STEP_END = 60001


Core = Literal["cube", "vector", "mix", "cpu"]


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    kind: Kind
    name: str
    api: str
    aten: str = ""
    stream: str = "compute"
    """"compute", a group's name, or that name with "/slave", "/kfc" or "/expanded"."""
    scope: str = ""
    backward: bool = False
    core: Core = "vector"
    weight: float = 1.0
    """Duration, in typical kernels."""
    event: str = ""
    group: str = ""
    count: int = 0
    meetings: tuple[tuple[str, int], ...] = ()
    """A collective cannot finish before this many ranks have reached each of these names."""
    tag: int = 0
    index: int | None = None
    """A trace record's index, unless that is the step's number."""


@dataclass(frozen=True)
class Group:
    key: str
    """The communicator's name, whose hash identifies the group in CANN's records."""
    ranks: tuple[int, ...]


def groups(job: Job, rank: int) -> dict[str, Group]:
    stage, replica = divmod(rank, job.replicas)
    first = stage * job.replicas
    found = {
        "default_group": Group("group_name_0", tuple(range(job.ranks))),
        "dp": Group(f"group_name_{1 + stage}", tuple(range(first, first + job.replicas))),
        "pp": Group(f"group_name_{1 + job.stages + replica}", tuple(range(replica, job.ranks, job.replicas))),
    }
    if job.context_parallel:
        number = 1 + job.stages + job.replicas + stage
        found["cp"] = Group(f"group_name_{number}", found["dp"].ranks)
        for name, direction in zip(ring_links(job), (1, -1), strict=False):
            low, high = sorted((replica, (replica + direction) % job.replicas))
            found[name] = Group(f"group{number}_p2p_{low}_{high}", (first + low, first + high))
    return found


def ring_links(job: Job) -> tuple[str, ...]:
    return RING_LINKS[: job.replicas - 1] if job.context_parallel else ()


def _kernel(name: str, api: str, aten: str, core: Core, weight: float) -> Op:
    return Op(Kind.KERNEL, name, api, aten, core=core, weight=weight)


_MATMUL = _kernel("MatMulV2", "aclnnMatmul", "aten::matmul", "cube", 1.5)
_NORM = _kernel("RmsNorm", "aclnnRmsNorm", "npu::npu_rms_norm", "vector", 0.3)
_ADD = _kernel("Add", "aclnnAdd", "aten::add", "vector", 0.2)
_ATTENTION = _kernel("FlashAttentionScore", "aclnnFlashAttentionScore", "npu::npu_fusion_attention", "mix", 2.0)
_FORWARD = (
    ("attention_norm-RMSNorm", _NORM),
    ("attention-Attention", _MATMUL),
    ("attention-Attention", _ATTENTION),
    ("feed_forward-MLP", _MATMUL),
    ("feed_forward-MLP", _kernel("Swish", "aclnnSilu", "aten::silu", "vector", 0.3)),
    ("feed_forward-MLP", _ADD),
)
_BACKWARD = (
    ("feed_forward-MLP", _kernel("SwishGrad", "aclnnSiluBackward", "aten::silu_backward", "vector", 0.4)),
    ("feed_forward-MLP", replace(_MATMUL, weight=3.0)),
    (
        "attention-Attention",
        _kernel(
            "FlashAttentionScoreGrad", "aclnnFlashAttentionScoreGrad", "npu::npu_fusion_attention_grad", "mix", 4.0
        ),
    ),
    ("attention-Attention", replace(_MATMUL, weight=3.0)),
    ("attention_norm-RMSNorm", _kernel("RmsNormGrad", "aclnnRmsNormGrad", "npu::npu_rms_norm_backward", "vector", 0.5)),
)
_FUSED_MATMUL = _kernel("MatmulAllReduce", "aclnnMatmulAllReduce", "npu::npu_mm_all_reduce_base", "mix", 1.0)
_OVERFLOW_CHECK = _kernel("IsFinite", "aclnnIsFinite", "aten::isfinite", "cpu", 0.2)
_ADAM = _kernel("ApplyAdamW", "aclnnApplyAdamW", "npu::npu_apply_adam_w", "vector", 1.0)
_SEND = Op(Kind.COLLECTIVE, "Send", "hcom_send_", "c10d::send")
_RECEIVE = Op(Kind.COLLECTIVE, "Receive", "hcom_receive_", "c10d::recv_")

COPY = Op(Kind.COPY, "Copy", "aclrtMemcpyAsync", "aten::copy_", weight=0.1, count=HIDDEN_SHAPE[0] * HIDDEN_SHAPE[1] * 8)
FLIP = Op(Kind.FLIP, "FLIP_TASK", "")
ENABLE = Op(Kind.SWITCH, "PROFILING_ENABLE", "")
DISABLE = Op(Kind.SWITCH, "PROFILING_DISABLE", "")


def trace(tag: Tag, index: int | None = None) -> Op:
    return Op(Kind.TRACE, "ProfilerTrace", "", "profiler_trace", tag=tag, index=index)


def execute(job: Job) -> Op:
    api = "aclmdlExecuteAsync" if job.graph == "static" else "aclmdlRIExecuteAsync"
    return Op(Kind.EXECUTE, "RunGraph", api, "npu_graph::replay")


def _record(stream: str) -> Op:
    return Op(Kind.RECORD, "StreamSend", "aclrtRecordEvent", "record_event", stream, event=stream)


def _wait(stream: str, on: str) -> Op:
    return Op(Kind.WAIT, "StreamRecv", "aclrtStreamWaitEvent", "wait_event", stream, event=on)


class _Builder:
    def __init__(self, job: Job, rank: int) -> None:
        self._job = job
        self._stage, self._replica = divmod(rank, job.replicas)
        self._fused = 0
        self._ring_turns = 0

    def step(self) -> Iterator[Op]:
        job = self._job
        traced = job.graph == "static" and job.marks != "none"
        if traced:
            yield from (trace(Tag.MODEL_START), trace(Tag.FORWARD_START))
        yield from self._pipeline()
        if traced:
            yield trace(Tag.BACKWARD_END)
        if job.replicas > 1:
            yield _wait("compute", "dp")
        yield replace(_OVERFLOW_CHECK, scope="Default/optimizer-AdamW")
        for _ in range(job.layers):
            yield replace(_ADAM, scope="Default/optimizer-AdamW")
        if job.replicas > 1:
            yield from self._all_reduce("loss", 1, 0.5)
            # Nothing needs the reported loss, so in eager mode its reduction may run on into the next step's work.
            if job.graph != "eager" or job.marks == "device":
                yield _wait("compute", "dp")
        if traced:
            yield from (trace(Tag.ITERATION_END), trace(Tag.MODEL_END))

    def _pipeline(self) -> Iterator[Op]:
        total, stage = self._job.microbatches, self._stage
        warm_up = min(self._job.stages - stage - 1, total)
        for batch in range(warm_up):
            yield from self._transfer(stage - 1, receive=f"forward{batch}")
            yield from self._forward()
            yield from self._transfer(stage, send=f"forward{batch}")
        if warm_up < total:
            yield from self._transfer(stage - 1, receive=f"forward{warm_up}")
        for ahead in range(warm_up, total):
            batch = ahead - warm_up
            yield from self._forward()
            yield from self._transfer(stage, send=f"forward{ahead}", receive=f"backward{batch}")
            yield from self._backward(batch)
            following = f"forward{ahead + 1}" if ahead + 1 < total else ""
            yield from self._transfer(stage - 1, send=f"backward{batch}", receive=following)
        for batch in range(total - warm_up, total):
            yield from self._transfer(stage, receive=f"backward{batch}")
            yield from self._backward(batch)
            yield from self._transfer(stage - 1, send=f"backward{batch}")

    def _layer(self, layer: int) -> str:
        return f"Default/network-Transformer/layers-CellList/{self._stage * self._job.layers + layer}-Block"

    def _forward(self) -> Iterator[Op]:
        for layer in range(self._job.layers):
            for cell, op in _FORWARD:
                if op is _ATTENTION and self._job.context_parallel:
                    yield from self._ring_attention(f"{self._layer(layer)}/{cell}")
                yield replace(op, scope=f"{self._layer(layer)}/{cell}")
            if self._job.collectives == "mc2":
                yield from self._matmul_all_reduce(f"{self._layer(layer)}/output-Dense")

    def _backward(self, batch: int) -> Iterator[Op]:
        for layer in reversed(range(self._job.layers)):
            yield replace(_NORM, scope=f"recompute_{self._layer(layer)}/attention_norm-RMSNorm", backward=True)
            for position, (cell, op) in enumerate(_BACKWARD):
                yield replace(op, scope=f"Gradients/{self._layer(layer)}/{cell}", backward=True)
                # The MLP's gradients travel while the attention's are computed; the last ones have no such cover.
                if self._job.replicas > 1 and batch == self._job.microbatches - 1 and position in (1, 4):
                    yield from self._all_reduce(f"gradient{layer}.{position}", GRADIENT_COUNT, 2.5)

    def _all_reduce(self, what: str, count: int, weight: float) -> Iterator[Op]:
        op = Op(Kind.COLLECTIVE, "AllReduce", "hcom_allReduce_", "c10d::allreduce_", "dp", group="dp")
        meetings = ((f"{what}@stage{self._stage}", self._job.replicas),)
        yield from (_record("compute"), _wait("dp", "compute"))
        yield replace(op, count=count, weight=weight, meetings=meetings)
        yield _record("dp")

    def _ring_attention(self, scope: str) -> Iterator[Op]:
        """Attends to each block of keys but the last, while the next block travels. The transfers take longer."""
        size, links = self._job.replicas, ring_links(self._job)
        transfers = [(_SEND, links[0], self._replica), (_RECEIVE, links[-1], (self._replica - 1) % size)]
        # If every rank sent first, none would receive.
        if self._replica % 2:
            transfers.reverse()
        for _ in range(size - 1):
            self._ring_turns += 1
            yield _record("compute")
            for op, link, sender in transfers:
                meetings = ((f"ring{self._ring_turns}@stage{self._stage}.{sender}", 2),)
                yield _wait(link, "compute")
                yield replace(op, stream=link, group=link, count=ACTIVATION_COUNT, weight=2.5, meetings=meetings)
                yield _record(link)
            yield replace(_ATTENTION, scope=scope)
            yield from (_wait("compute", link) for link in links)

    def _matmul_all_reduce(self, scope: str) -> Iterator[Op]:
        self._fused += 1
        op = replace(_FUSED_MATMUL, scope=scope)
        meetings = ((f"fused{self._fused}@stage{self._stage}", self._job.replicas),)
        yield from (_record("compute"), _wait("dp/kfc", "compute"))
        yield replace(
            op, kind=Kind.FUSED, stream="dp/kfc", group="dp", count=ACTIVATION_COUNT, weight=1.6, meetings=meetings
        )
        yield from (op, _record("dp/kfc"), _wait("compute", "dp/kfc"))

    def _transfer(self, link: int, *, send: str = "", receive: str = "") -> Iterator[Op]:
        """An exchange over the link between stage `link` and the next, if there is such a link."""
        if not 0 <= link < self._job.stages - 1:
            return
        if send and receive:
            op = Op(Kind.COLLECTIVE, "BatchISendIRecv", "hcom_batchSendRecv_", "c10d::batch_isend_irecv")
        elif send:
            op = _SEND
        else:
            op = _RECEIVE
        meetings = tuple((f"{what}@link{link}.{self._replica}", 2) for what in (send, receive) if what)
        yield from (_record("compute"), _wait("pp", "compute"))
        yield replace(op, stream="pp", group="pp", count=ACTIVATION_COUNT, weight=0.6, meetings=meetings)
        yield from (_record("pp"), _wait("compute", "pp"))


def program(job: Job, rank: int) -> list[Op]:
    """The part of a step that a graph can hold, in launch order. Each op's scope is its full, numbered name."""
    return [
        replace(op, scope=f"{op.scope or 'Default'}/{op.name}-op{number}")
        for number, op in enumerate(_Builder(job, rank).step())
    ]
