"""Communication operators as the host launched them: a node with HCCL calls inside."""

from collections import Counter

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import COLLECTIVE, UNSET, Array, TaskFlag, column_at, convert
from ...columns.table import Table
from ...store.store import Store
from .host_records import HostRecords
from .kernel_names import Notes, Role
from .vocabulary import HCCL_DATA_TYPES, HCCL_ELEMENT_BYTES, spell

# `start` and `end` are the node's, and `name` still lacks the number of the run.
OPERATOR = np.dtype([*((name, COLLECTIVE[name]) for name in COLLECTIVE.names or ()), ("serial", "<i8")], align=True)


class Operators:
    def __init__(self, host: HostRecords, store: Store, start_ns: int) -> None:
        self.table = Table(store.spool, OPERATOR, "serial")
        self._host, self._strings, self._start_ns = host, store.strings, start_ns
        self._classifier = store.classifier
        self.has_transfers = False  # some sends or receives may be the pipeline's
        self._counts: Counter[tuple[int, int, bool, bool]] = Counter()
        self._latest: dict[int, tuple[int, int]] = {}  # by thread: a node's tasks may come in two batches

    def register(self, nodes: Array, node: Array, tasks: Array, devices: Array) -> Array:
        """The serial number of each task's operator."""
        _, first, inverse = np.unique(node, return_index=True, return_inverse=True)
        order = np.argsort(first)
        own, leaders = nodes.take(node[first[order]]), tasks.take(first[order])
        operators = convert(leaders, OPERATOR)
        operators["start"], operators["end"] = self._host.clock.to_ns(own["start"]), self._host.clock.to_ns(own["end"])
        groups = self._describe(operators, own)
        serials, is_new = [], np.zeros(len(own), bool)
        names, count = [], len(self.table)
        # A graph may have been loaded long ago, but it runs while recording.
        is_early = (operators["start"] < self._start_ns) & (leaders["role"] & Role.STANDING == 0)
        facts = own["thread"], own["start"], own["item"], groups, devices[first[order]], is_early
        for index, (thread, begin, item, group, device, early) in enumerate(
            zip(*(f.tolist() for f in facts), strict=True)
        ):
            if self._latest.get(thread, (None,))[0] != begin:
                self._latest[thread] = begin, count
                count, is_new[index] = count + 1, True
                names.append(self.name(self._host.dictionary.text(item), group, device, early))
            serials.append(self._latest[thread][1])
        operators["serial"] = serials
        operators["name"][is_new] = names
        self.table.append(operators.take(np.flatnonzero(is_new)))
        found: Array = operators["serial"][np.argsort(order)][inverse]
        return found

    def name(self, item: str, group: int, device: int, is_early: bool) -> int:
        """A group's operators count from 0 in the order of their launches, and those of a warm-up from -1 down."""
        key = device, group, "AicpuKernel" in item, is_early
        self._counts[key] += 1
        index = -self._counts[key] if is_early else self._counts[key] - 1
        return self._strings.intern(f"{item}_{str(group)[-3:]}_{index}")

    def classify(self, item: str, group: int) -> tuple[int, int, int]:
        """An operator's type, group and flags."""
        is_bubble = self._classifier.is_pipeline(item, str(group))
        self.has_transfers |= is_bubble
        return self._strings.intern(item), self._strings.intern(str(group or "")), TaskFlag.BUBBLE * is_bubble

    def details(self, data_type: int, algorithm: int, count: int) -> int:
        if data_type == UNSET:
            return 0
        fields = {"data_type": spell(HCCL_DATA_TYPES, data_type), "alg_type": self._host.dictionary.text(algorithm)}
        return self._strings.intern_object(fields | {"count": count})

    def _describe(self, operators: Array, nodes: Array) -> Array:
        each = np.arange(len(nodes))
        info, details = Notes.of(self._host.hccl_ops, nodes), Notes.of(self._host.hccl_tasks, nodes)
        found = info.first(each)
        groups = column_at(details.rows, "group", details.first(each), 0)
        groups = np.where(groups == 0, column_at(info.rows, "group", found, 0), groups)
        text = self._host.dictionary.text
        classes = map_distinct(lambda item, group: self.classify(text(item), group), np.uint32, nodes["item"], groups)
        operators["op_type"], operators["group"] = classes.T[:2]
        operators["flags"] = operators["flags"] & TaskFlag.LINKED | classes[:, 2]
        data_type = np.append(info.rows["data_type"].astype(np.uint32), UNSET)[found]
        count, algorithm = column_at(info.rows, "count", found, 0), column_at(info.rows, "algorithm", found, 0)
        operators["detail"] = map_distinct(self.details, np.uint32, data_type, algorithm, count)
        operators["bytes"] = count * map_distinct(lambda kind: HCCL_ELEMENT_BYTES.get(kind, 0), np.uint64, data_type)
        return groups
