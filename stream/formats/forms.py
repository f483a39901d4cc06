"""Every form besides the live raw streams, richest first, and the choice among those that a capture holds."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from . import exports, framework, legacy, memory, record_shapes
from .form import Form, Part
from .msprof import reader as msprof
from .msprof import side_forms

FORMS: tuple[Form, ...] = (
    *side_forms.FORMS,
    record_shapes.FORM,
    *memory.RAW_FORMS,
    *legacy.RAW_FORMS,
    *exports.FRAMEWORK_FORMS,
    *memory.FRAMEWORK_FORMS,
    *exports.MSPROF_FORMS,
    *memory.MSPROF_FORMS,
    *legacy.EXPORTED_FORMS,
)

_ANY = re.compile("|".join(re.sub(r"\(\?P<\w+>", "(?:", f"(?:{form.files})") for form in FORMS), re.IGNORECASE)
_STAMP = re.compile(r"_([0-9]{14,17})(?=\.)")
_SLICE = re.compile(r"_slice_[0-9]+")
_BY_FRAMEWORK = Part.HOST | Part.OP_MEMORY | Part.MEMORY_RECORDS
_BY_CANN = Part.DEVICE | Part.KERNELS | Part.ITERATIONS | Part.MODULE_MEMORY | Part.SUMMARIES | Part.PREPARING


class Chosen(NamedTuple):
    parts: Part
    names: tuple[str, ...]


def form_of(path: str, alone: bool = False) -> Form | None:
    """With `alone`, the file is the whole capture, and so its name need not be a known one."""
    name = path.rpartition("/")[2].lower().removesuffix(".gz")
    by_suffix = (form for form in FORMS if alone and form.suffix and name.endswith(form.suffix))
    form = _named(name) if _ANY.fullmatch(name) else next(by_suffix, None)
    return None if form and form.query and path.lower().endswith(".gz") else form


@lru_cache(1024)
def _named(name: str) -> Form:
    return next(form for form in FORMS if form.match(name))


def rank_of(path: str) -> int | None:
    """The rank in the name of any input, which tells the ranks of a shared folder apart."""
    if file := framework.FILE.fullmatch(path):
        return framework.rank_in(file)
    match = (form := form_of(path)) and form.match(path)
    rank = match and next(
        (text for group, text in match.groupdict().items() if group.startswith("rank") and text), None
    )
    return int(rank) if rank else None


def raw_parts(names: Collection[str]) -> Part:
    """The parts that no export of these raw files can add to."""
    own = [file for name in names if (file := framework.FILE.fullmatch(name))]
    of_cann = [file for name in names if (file := msprof.FILE.fullmatch(name))]
    # On a CPU target MindSpore writes no profiler_info, and its trace is made from the cpu_* files alone.
    if any(file["cpu_ops"] and "/" in file[0] for file in own) and not (of_cann or any(file["info"] for file in own)):
        return ~Part.NONE
    parts = _BY_FRAMEWORK if any(file["op_range"] for file in own) else Part.NONE
    if any(file["log"] in ("stars_soc", "hwts") for file in of_cann):
        parts |= _BY_CANN
    return parts


def choose(names: Collection[str], taken: Part, gave: dict[Form, Part], alone: bool = False) -> dict[Form, Chosen]:
    """The files to read. `gave` is what the forms that have been read to their end really had."""
    held: dict[Form, list[str]] = {}
    for name in names:
        if form := form_of(name, alone):
            held.setdefault(form, []).append(name)
    chosen = {}
    for form in sorted(held, key=FORMS.index):
        parts = form.gives if form.is_raw else form.gives & ~taken
        if parts or form.is_raw:
            chosen[form] = Chosen(parts, _latest(held[form]))
            taken |= gave.get(form, parts)
    return chosen


def _latest(names: list[str]) -> tuple[str, ...]:
    """An export that is run again leaves a second set of files with a later time, sliced or not, or zipped."""

    def age(name: str) -> tuple[str, bool]:
        return "".join(_STAMP.findall(name)), not name.endswith(".gz")

    def identity(name: str) -> str:
        return _STAMP.sub("", name.removesuffix(".gz"))

    newest = {identity(name): name for name in sorted(names, key=age)}
    is_sliced = {_SLICE.sub("", identity(name)): bool(_SLICE.search(name)) for name in sorted(names, key=age)}
    kept = (name for key, name in newest.items() if is_sliced[_SLICE.sub("", key)] == bool(_SLICE.search(name)))
    return tuple(sorted(kept, key=lambda name: re.sub("[0-9]+", lambda number: number[0].zfill(20), name)))
