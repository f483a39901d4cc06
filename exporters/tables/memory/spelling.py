"""Columns as CSV cells, spelt as the capture's framework would. Whole columns are far quicker than a csv.writer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TextIO, TypeAlias

import numpy as np

from ....stream.columns import NEVER, Array
from ....stream.joins import map_distinct
from ....stream.memory import CPU
from ...output import MISSING, Output, cells

Column: TypeAlias = list[str]


class Spelling:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._missing = MISSING if output.is_mindspore else ""
        framework = output.engine.framework
        self._is_on_cpu = framework.has_cpu_ops and not (framework.info or output.store.devices)

    @contextmanager
    def table(self, name: str, header: Sequence[str]) -> Iterator[Callable[..., None]]:
        """Gives a function that takes columns. The file is made with its first row."""
        with ExitStack() as stack:

            @cache
            def opened() -> TextIO:
                file = stack.enter_context(self._output.text(name))
                file.write(cells(*header) + "\r\n")
                return file

            def write(*columns: Column) -> None:
                if columns[0]:
                    opened().write("\r\n".join(map(",".join, zip(*columns, strict=True))) + "\r\n")

            yield write

    def names(self, names: Array, prefix: str = "") -> Column:
        strings = self._output.store.strings
        return _each(lambda name: cells(prefix + strings[name]) if name or prefix else "", names)

    def amounts(self, amounts: Array, unit: int) -> Column:
        return _each(lambda amount: repr(amount / unit) if amount >= 0 else self._missing, amounts)

    def numbers(self, numbers: Array) -> Column:
        return _each(lambda number: str(number) if number >= 0 else self._missing, numbers)

    def devices(self, devices: Array) -> Column:
        def device(number: int) -> str:
            return f"NPU:{number}" if number >= 0 else "CPU" if number == CPU or self._is_on_cpu else self._missing

        return _each(device, devices)

    def microseconds(self, ns: Array, tab: bool = True, timed: bool = True) -> Column:
        """NEVER is missing. The tab keeps a spreadsheet from rounding the number."""
        known = (ns >= 0) & (ns < NEVER) & timed
        template = "%d.%03d" + "\t" * tab + "\n"
        texts = np.full(len(ns), self._missing, object)
        parts = np.column_stack(np.divmod(ns[known], 1000))
        texts[known] = (template * len(parts) % tuple(parts.ravel().tolist())).splitlines()
        column: Column = texts.tolist()
        return column


def _each(spell: Callable[[int], str], values: Array) -> Column:
    column: Column = map_distinct(spell, object, values).tolist()
    return column
