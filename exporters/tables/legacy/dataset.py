"""dataset.csv: the mean time of each of the dataset's host ranges."""

import re
from collections.abc import Iterator

from ....stream.columns.joins import map_distinct
from ....stream.columns.rows import Array, OpKind, pick
from ....stream.formats.framework.op_range import CUSTOM
from ...writing.output import MISSING, Output
from .selection import US
from .totals import add_up

HEADER = "Operation", "Stage", "Occurrences", "Avg. time (us)", "Custom Info"
_NAME = re.compile(r"Dataset::((?:(?!::).)*)::((?:(?!::).)*)", re.DOTALL)


def write_dataset(output: Output) -> Iterator[None]:
    store = output.store
    if not (output.is_mindspore and store.clock):
        return

    def key(name: int, detail: int) -> tuple[str, ...]:
        return *store.strings[name].split("::")[1:], _custom_info(store.strings.fields(detail).get(CUSTOM))

    totals = yield from add_up(_ranges(output), ("name", "detail"), key)
    if totals:
        with output.csv("dataset.csv", HEADER) as write:
            write(
                (operation, stage, total.runs, round(total.mean(US), 2) if store.clock.timed else MISSING, info)
                for (operation, stage, info), total in totals.items()
            )


def _ranges(output: Output) -> Iterator[Array]:
    strings = output.store.strings
    for block in output.store.ops.blocks():
        ops = pick(block, (block["kind"] == OpKind.IDLE) | (block["kind"] == OpKind.DATA_WAIT))
        is_dataset = map_distinct(lambda name: bool(_NAME.fullmatch(strings[name])), bool, ops["name"])
        yield pick(ops, is_dataset & (ops["start"] < ops["end"]) & output.holds(ops["start"]))


def _custom_info(stated: object) -> str:
    """The vendor shows the first two pairs, and none if there is only one."""
    if not stated:
        return ""
    pairs = [pair.partition(":")[::2] for pair in re.sub('[{}"]', "", str(stated)).split(";") if pair]
    return str(dict(pairs[:2] if len(pairs) > 1 else ()))
