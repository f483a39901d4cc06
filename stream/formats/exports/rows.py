"""What an export's names and types mean, whichever file they come from."""

import re
from functools import lru_cache

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import Array, OpKind, TaskFlag
from ...columns.strings import Strings
from ...store.op_types import kernel_flags, name_hash, range_meaning
from ...store.store import Store
from ..common.csv_text import MISSING
from ..msprof.kernel_names import Role, role_of
from ..msprof.vocabulary import AI_CORE_WORK, HCCL_DATA_TYPES, HCCL_ELEMENT_BYTES
from ..staging import is_user_range

GROUPS = "groups"  # in `store.extras`: each group's id by its last three digits
_ON_CORES = re.compile(
    r"KERNEL_\w+|AI_(CORE|VECTOR_CORE|CPU)|AI[CV]|AIV_SQE|MIX_AI[CV]|DSA(_SQE)?|DVPP|STARS_COMMON|FUSION|FFTS_PLUS|AICPU_[HD]"
)
_ONLY_CONTROLS = re.compile(r"PLACE_HOLDER|EVENT_|NOTIFY_|PROFIL(ING|ER)_|WRITE_VALUE|STREAM_|LABEL_|MODEL_")
# The runtime spells its task types in capitals, and HCCL has its own words for the tasks of a collective.
_CONTROL = re.compile(
    r"[A-Z]+(_[A-Z0-9]+)+|MAINTENANCE|SDMA|UNKNOWN|Memcpy|RDMASend|Reduce[ _](Inline|TBE)|Notify[ _](Wait|Record)"
    r"|Write[ _]Value|(\w+ )?Data Context"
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


def is_control_task(name: str, task_type: str) -> bool:
    """Whether a task only orders the streams or copies data. Such a task is named after its type, or has no name."""
    if runs_on_core(task_type):
        return False
    return name in (task_type, *MISSING) or bool(_CONTROL.fullmatch(name) or _ONLY_CONTROLS.match(task_type))


def bounds_flag(runtime_type: str) -> int:
    """Whether such a task widens the window of the vendor's Overlap Analysis, even though it is no kernel."""
    is_inside = role_of(runtime_type) & Role.BOUNDS and runtime_type != "PLACE_HOLDER_SQE"
    return TaskFlag.BOUNDS if is_inside and not is_user_range(runtime_type) else 0


@lru_cache(4096)
def task_flags(name: str, task_type: str) -> int:
    """A task that the host has no record of is named after its type."""
    if name.endswith(("AicpuKernel", "AivKernel")) and not runs_on_core(task_type):
        return TaskFlag.KERNEL
    # Releases of early 2024 gave most tasks this type, so only the name tells a kernel from a copy.
    if task_type == "Other" and not is_control_task(name, task_type) and not runs_on_core(name):
        return 0 if name.startswith("hcom_") else kernel_flags(name)
    if not runs_on_core(task_type) and not (task_type == "Other" and runs_on_core(name)):
        return bounds_flag(name)
    if name == task_type or runs_on_core(name):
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
