"""MC2 operators: matrix products fused with a collective, which an AI CPU kernel expands on the device.

The host knows only that kernel. The operator lasts as long as the tasks that it made, on the stream where one of them
is a C_CORE_SQE. Ordinary collectives that the AI CPU expands have no such task, and the host's records time them.
"""

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import COLLECTIVE, NEVER, NO_TIME, Array, TaskFlag, convert, flagged, join, pick
from ...columns.strings import Strings
from .collective_launches import Operators
from .host_records import AiCpuGroup, HostRecords
from .kernel_names import Role
from .launch_queue import LAUNCHED
from .matching import MAX_PENDING


class FusedOperators:
    def __init__(self, host: HostRecords, operators: Operators, strings: Strings, device: int) -> None:
        self._host, self._operators, self._strings, self._device = host, operators, strings, device
        self._expanded = np.zeros(0, LAUNCHED)
        self._replayed_names: dict[tuple[int, int, int], int] = {}

    def take(self, tasks: Array, replay_numbers: Array, unfinished_since: int) -> Array:
        """The operators that end among `tasks`, whose AI CPU kernels stop counting as computing."""
        groups = self._groups()
        if not groups:
            return np.zeros(0, COLLECTIVE)
        filled = [stream for group in groups.values() for stream in group.filled_streams]
        made = pick(tasks, (tasks["launch"] == NO_TIME) & np.isin(tasks["stream"], filled))
        expanded = join((self._expanded, made), LAUNCHED)
        expanded = expanded.take(np.argsort(expanded["end"], kind="stable"))
        self._expanded = pick(expanded, expanded["end"] >= unfinished_since)[-MAX_PENDING:]
        on_ai_cpu = np.isin(tasks["stream"], list(groups))
        tasks["flags"][on_ai_cpu] &= ~np.uint16(TaskFlag.COMPUTE)
        is_signal = map_distinct(lambda kind: self._strings[kind] == "C_CORE_SQE", bool, expanded["type"])
        if not is_signal.any():
            return np.zeros(0, COLLECTIVE)
        found = []
        for index in np.flatnonzero(on_ai_cpu & flagged(tasks, TaskFlag.KERNEL)).tolist():
            kernel, group = tasks[index : index + 1], groups[int(tasks["stream"][index])]
            inside = slice(*expanded["end"].searchsorted((kernel["start"][0], kernel["end"][0]), "right"))
            signalling = group.filled_streams.intersection(expanded["stream"][inside][is_signal[inside]].tolist())
            if signalling:
                own = pick(expanded[inside], expanded["stream"][inside] == min(signalling))
                found.append(self._operator(kernel, own, group.group, int(replay_numbers[index])))
        return join(found, COLLECTIVE)

    def _groups(self) -> dict[int, AiCpuGroup]:
        """A captured graph runs its kernels on streams that stand in for the original ones."""
        groups = self._host.ai_cpu_groups
        if not groups:
            return groups
        captured = self._host.captured_streams.between(NO_TIME, NEVER)[["stream", "original"]].tolist()
        return groups | {stream: groups[original] for stream, original in captured if original in groups}

    def _operator(self, kernel: Array, expanded: Array, group: int, replay: int) -> Array:
        operator, row = convert(kernel, COLLECTIVE), kernel[0]
        item = self._strings[int(row["name"])]
        key = int(row["model"]), int(row["stream"]), int(row["task"])
        stem = self._replayed_names.get(key) if replay > 1 else None
        stem = stem or self._operators.name(item, group, self._device, is_early=False)
        if row["role"] & Role.STANDING:
            self._replayed_names[key] = stem
        operator["name"], operator["detail"] = self._strings.intern(f"{self._strings[stem]}_{replay}"), 0
        operator["op_type"], operator["group"], _ = self._operators.classify(item, group)
        operator["start"], operator["end"] = expanded["start"].min(), expanded["end"].max()
        operator["flags"] &= TaskFlag.LINKED
        return operator
