"""Encodes CANN's host records and dictionaries: everything under `PROF_*/host/data`."""

from functools import cache
from struct import Struct

from ._chips import CHIPS
from ._clock import SECOND, Clock
from ._job import Job
from ._tasks import Task
from ._writers import HostSlices

MAGIC = 0x5A5A
TX, ACL, MODEL, NODE, AICPU, HCCL, RUNTIME = 20500, 20000, 15000, 10000, 6000, 5500, 5000
BFP16 = 11
ALGORITHM = "MESH-RING"

TASK_TYPES = {
    "KERNEL_AICORE": 0,
    "KERNEL_AICPU": 1,
    "EVENT_RECORD": 2,
    "EVENT_WAIT": 3,
    "MEMCPY_ASYNC": 5,
    "MODEL_EXECUTE": 13,
    "NOTIFY_WAIT": 14,
    "NOTIFY_RECORD": 15,
    "PROFILER_TRACE_EX": 26,
    "FFTS_PLUS": 52,
    "PROFILING_ENABLE": 64,
    "PROFILING_DISABLE": 65,
    "KERNEL_AIVEC": 66,
    "FLIP_TASK": 98,
    "KERNEL_MIX_AIC": 108,
}
_TYPES = {
    TX: {"msproftx": 0},
    ACL: {
        "aclmdlExecuteAsync": 131085,
        "aclmdlRIExecuteAsync": 196609,
        "aclmdlRICaptureBegin": 196611,
        "aclmdlRICaptureEnd": 196613,
        "aclrtSynchronizeEvent": 196645,
        "aclrtRecordEvent": 196640,
        "aclrtMemcpyAsync": 196662,
        "aclrtStreamWaitEvent": 196678,
        "aclrtLaunchKernelWithHostArgs": 196800,
    },
    MODEL: {"graph_id_map": 0, "ModelExecute": 1, "ModelLoad": 2},
    NODE: {
        "node_basic_info": 0,
        "tensor_info": 1,
        "context_id_info": 4,
        "launch": 5,
        "hccl_op_info": 10,
        "mc2_comm_info": 12,
        "step_info": 65542,
    },
    HCCL: {"hccl_info": 0, "context_id_info": 4, "master": 65537, "slave": 65538},
    RUNTIME: {
        **TASK_TYPES,
        "memcpy_info": 801,
        "task_track": 802,
        "capture_stream_info": 803,
        "expand_stream_spec": 804,
    },
}
_FIRST_ACLNN_TYPE = 327681
_EVENT = 2**64 - 1

_API = Struct("<HHIIIQQQ")
_HEAD = Struct("<HHIIIQ")
_TRACK = Struct("<HHIIIQHHIQQ16x")


@cache
def name_hash(text: str) -> int:
    high = low = 0
    for byte in text.encode():
        high = (high * 29 + byte) & 0xFFFFFFFF
        low = (low * 131 + byte) & 0xFFFFFFFF
    return high << 32 | low


def record(size: int, level: int, kind: int, thread: int, ticks: int, payload: bytes) -> bytes:
    """A compact (64 B) or additional (256 B) record."""
    return (_HEAD.pack(MAGIC, level, kind, thread, len(payload), ticks) + payload).ljust(size, b"\0")


class HostFiles:
    def __init__(self, job: Job, folder: str, clock: Clock, device: int, opened: int) -> None:
        self.thread = 0
        """The thread that reports."""
        self.age = "aging"
        """The prefix of the files that it reports to."""
        self.slices: dict[tuple[str, str], HostSlices] = {}
        self._folder = folder
        self._limit = job.slice_bytes
        self._unique_ids = CHIPS[job.chip].ids == "unique"
        self._ticks = clock.host
        self._device = device
        self._hash_lines = HostSlices(f"{folder}/unaging.additional.hash_dic", job.slice_bytes, SECOND)
        self._type_lines = HostSlices(f"{folder}/unaging.additional.type_info_dic", job.slice_bytes, SECOND)
        self.dictionaries = (self._hash_lines, self._type_lines)
        self._hashes: dict[str, int] = {}
        self._types = {level: dict(names) for level, names in _TYPES.items()}
        for level, names in _TYPES.items():
            for name, number in names.items():
                self._type_lines.records.append((opened, f"{level}_{number}:{name}\n".encode()))

    def hash(self, text: str, at: int) -> int:
        if text not in self._hashes:
            self._hashes[text] = name_hash(text)
            self._hash_lines.records.append((at, f"{name_hash(text)}:{text}\n".encode()))
        return self._hashes[text]

    def span(self, level: int, name: str, begin: int, end: int, item: int = 0, request: int = 0) -> None:
        kind = self._type(level, name, begin)
        data = _API.pack(MAGIC, level, kind, self.thread, request, self._ticks(begin), self._ticks(end), item)
        self._add("api_event.data", end, data)

    def event(self, level: int, name: str, at: int, item: int) -> None:
        """One edge of a span."""
        data = _API.pack(MAGIC, level, self._type(level, name, at), self.thread, 0, self._ticks(at), _EVENT, item)
        self._add("api_event.data", at, data)

    def track(self, at: int, task: Task, task_type: str, binary: int = 0) -> None:
        ids = task.id if self._unique_ids else task.id | task.flips << 16
        head = (MAGIC, RUNTIME, 802, self.thread, 24, self._ticks(at))
        data = _TRACK.pack(*head, self._device, task.stream, ids, TASK_TYPES[task_type], binary)
        self._add("compact.task_track", at, data)

    def compact(self, level: int, name: str, at: int, payload: bytes) -> None:
        data = record(64, level, self._types[level][name], self.thread, self._ticks(at), payload)
        self._add(f"compact.{name}", at, data)

    def additional(self, level: int, name: str, at: int, payload: bytes) -> None:
        data = record(256, level, self._types[level][name], self.thread, self._ticks(at), payload)
        self._add(f"additional.{name}", at, data)

    def _type(self, level: int, name: str, at: int) -> int:
        names = self._types[level]
        if name not in names:
            # Operator APIs get their numbers in order of first use.
            names[name] = _FIRST_ACLNN_TYPE + len(names) - len(_TYPES[level])
            self._type_lines.records.append((at, f"{level}_{names[name]}:{name}\n".encode()))
        return names[name]

    def _add(self, kind: str, at: int, data: bytes) -> None:
        writer = self.slices.get((self.age, kind))
        if writer is None:
            writer = self.slices[self.age, kind] = HostSlices(f"{self._folder}/{self.age}.{kind}", self._limit)
        writer.records.append((at, data))
