"""The tasks of collectives, joined with what hccl_info says of each. Only final files need that, so it is done last."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...columns.joins import Keyed, map_distinct
from ...columns.rows import TRANSFER, UNSET, Array, column_at, columns, convert, pick
from ...columns.scratch import Spool
from ...columns.strings import Strings
from ...columns.table import Table
from ...store.store import Store
from ...store.timeline import Timeline
from .dictionary import Dictionary
from .host_records import HCCL_TASK, HostRecords
from .kernel_names import Notes, Role
from .task_log import WHOLE, run_key
from .vocabulary import HCCL_DATA_TYPES, HCCL_LINKS, HCCL_RDMA, HCCL_TRANSPORTS

# The HCCL span in which a task was launched, in the host's ticks. `serial` is its operator's.
_CALL = columns(i8="start end serial", u4="thread stream task")
_DESCRIBED = np.dtype([*((name, HCCL_TASK[name]) for name in HCCL_TASK.names or ()), ("serial", "<i8"), ("key", "<i8")])
# `run` tells the replays of an operator apart.
_RAN = columns(i8="start end serial run", u4="stream task context", u1="master")
_BEGUN = columns(i8="start end run", u4="group")
_NOT_SET = {255: "RESERVED", UNSET: "INVALID_TYPE"}
_ENUMERATIONS = {"link": HCCL_LINKS, "transport": HCCL_TRANSPORTS, "rdma": HCCL_RDMA, "data_type": HCCL_DATA_TYPES}


class Transfers:
    """One device's. Below Level1 there is no hccl_info, and nothing is kept."""

    def __init__(self, host: HostRecords, spool: Spool) -> None:
        self._host = host
        self._calls, self._ran, self._begun = Table(spool, _CALL), Table(spool, _RAN), Table(spool, _BEGUN, "run")

    def add_launched(self, tasks: Array, calls: Array, call: Array) -> None:
        """`call` is the index in `calls` of each task's HCCL span."""
        if len(self._host.hccl_tasks) and len(members := np.flatnonzero(tasks["serial"] >= 0)):
            rows = convert(tasks.take(members), _CALL)
            rows["start"], rows["end"] = calls["start"][call[members]], calls["end"][call[members]]
            self._calls.append(rows)

    def add_ran(self, tasks: Array, replay_numbers: Array) -> None:
        if len(self._calls) and len(members := np.flatnonzero(tasks["serial"] >= 0)):
            rows = convert(tasks.take(members), _RAN)
            rows["run"] = _run(rows["serial"], replay_numbers[members])
            rows["master"] = tasks["role"][members] & Role.MASTER != 0
            self._ran.append(rows)

    def add_collectives(self, collectives: Array, serials: Array, replay_numbers: Array) -> None:
        if len(self._calls):
            rows = convert(collectives, _BEGUN)
            rows["run"] = _run(serials, replay_numbers)
            self._begun.append(rows)

    def finish(self, store: Store, timeline: Timeline) -> Iterator[None]:
        described = Table(store.spool, _DESCRIBED, "serial")
        for calls in self._calls.blocks():
            notes = Notes.of(self._host.hccl_tasks, calls)
            rows, own = convert(notes.rows, _DESCRIBED), calls.take(notes.node)
            rows["serial"], rows["key"] = own["serial"], run_key(own["stream"], own["task"], rows["context"] & WHOLE)
            described.append(rows)
            yield
        for ran in self._ran.blocks():
            known = described.containing(ran["serial"], "serial")
            keys = run_key(ran["stream"], ran["task"], ran["context"] & WHOLE)
            note = Keyed(known["key"], known["serial"]).latest(keys, ran["serial"])
            begun = self._begun.containing(ran["run"], "run")
            collective = Keyed(begun["run"], begun["run"]).latest(ran["run"], ran["run"])
            found = (column_at(known, "serial", note, -1) == ran["serial"]) & (collective >= 0)
            rows = described_transfers(store.strings, self._host.dictionary, pick(ran, found), known.take(note[found]))
            rows["collective"], rows["group"] = (begun[column][collective[found]] for column in ("start", "group"))
            timeline.transfers.append(rows)
            yield


def described_transfers(strings: Strings, dictionary: Dictionary, tasks: Array, notes: Array) -> Array:
    """`notes` has an HCCL_TASK for each task."""

    def spelt(names: dict[int, str], number: int) -> int:
        return strings.intern(names.get(number) or _NOT_SET.get(number) or str(number))

    rows = convert(tasks, TRANSFER)
    for column in ("bytes", "notify", "plane", "source", "target"):
        rows[column] = notes[column]
    rows["name"] = map_distinct(lambda item: strings.intern(dictionary.text(item)), np.uint32, notes["item"])
    for column, names in _ENUMERATIONS.items():
        rows[column] = map_distinct(partial(spelt, names), np.uint32, notes[column])
    return rows


def _run(serials: Array, replay_numbers: Array) -> Array:
    run: Array = replay_numbers << 32 | serials
    return run
