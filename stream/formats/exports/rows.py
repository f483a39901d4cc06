"""What an export's names and types mean, whichever file they come from."""

import re
from functools import lru_cache

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import Array, OpKind, TaskFlag
from ...columns.strings import Strings
from ...store.op_types import kernel_flags, name_hash, range_meaning
from ...store.store import Store
from ..msprof.vocabulary import AI_CORE_WORK, HCCL_DATA_TYPES, HCCL_ELEMENT_BYTES

GROUPS = "groups"  # in `store.extras`: each group's id by its last three digits
_ON_CORES = re.compile(
    r"KERNEL_\w+|AI_(CORE|VECTOR_CORE|CPU)|AI[CV]|AIV_SQE|MIX_AI[CV]|DSA(_SQE)?|DVPP|STARS_COMMON|FUSION|FFTS_PLUS|AICPU_[HD]"
)
_COLLECTIVE = re.compile(r"(?P<type>.+)_(?P<group>[0-9]{1,3})_-?[0-9]+_[0-9]+", re.DOTALL)
_GRAPH_COLLECTIVE = re.compile(r"(?:.*/)?(.+?)(?:-op[0-9]+)?(?:_+-?[0-9]+)*", re.DOTALL)
_ELEMENT_BYTES = {HCCL_DATA_TYPES[number]: size for number, size in HCCL_ELEMENT_BYTES.items()}


def classify_ops(ops: Array, strings: Strings) -> None:
    kinds, numbers = map_distinct(lambda name: range_meaning(strings[name]), np.int64, ops["name"]).reshape(-1, 2).T
    ops["kind"] = kinds
    np.copyto(ops["number"], numbers, where=kinds == OpKind.MARK)


def runs_on_core(task_type: str) -> bool:
    return bool(_ON_CORES.fullmatch(task_type))


@lru_cache(4096)
def task_flags(name: str, task_type: str) -> int:
    """A task that the host has no record of is named after its type."""
    if not _ON_CORES.fullmatch(task_type):
        return TaskFlag.KERNEL * name.endswith(("AicpuKernel", "AivKernel"))
    if name == task_type or _ON_CORES.fullmatch(name):
        return TaskFlag.COMPUTE | TaskFlag.UNNAMED if name in AI_CORE_WORK else 0
    return kernel_flags(name) | TaskFlag.AI_CORE * (task_type == "AI_CORE")


def short_group(name: str) -> str:
    return named["group"].zfill(3) if (named := _COLLECTIVE.fullmatch(name)) else ""


def group_of(name: str, store: Store, title: str = "") -> str:
    """The id of a collective's group, or failing that the three digits of it that are in its name."""
    short, known = short_group(name), store.extras.get(GROUPS)
    stated = title if len(title) > 3 and title.isdecimal() else ""
    if short and str(name_hash(title[:200])).endswith(short):
        return str(name_hash(title[:200]))
    return stated or (known.get(short) if isinstance(known, dict) else None) or short


def classify_collectives(rows: Array, store: Store) -> None:
    """From their names and groups."""
    strings = store.strings

    def classify(name: int, group: int) -> tuple[int, int]:
        named = _COLLECTIVE.fullmatch(strings[name]) or _GRAPH_COLLECTIVE.fullmatch(strings[name][-1000:])
        kind = named[1] if named else ""
        return strings.intern(kind), TaskFlag.BUBBLE * store.classifier.is_pipeline(kind, strings[group])

    rows["op_type"], rows["flags"] = map_distinct(classify, np.uint32, rows["name"], rows["group"]).reshape(-1, 2).T


def describe_collective(strings: Strings, data_type: object, algorithm: object, count: object) -> tuple[int, int]:
    """Its details and its bytes."""
    if not (isinstance(count, int) and 0 <= count < 2**56):
        return 0, 0
    details = strings.intern_object({"data_type": data_type, "alg_type": algorithm, "count": count})
    return details, count * _ELEMENT_BYTES.get(str(data_type), 0)
