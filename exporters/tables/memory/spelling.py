"""Columns as CSV cells, spelt as the capture's framework would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import IO

from ....stream.columns.joins import map_distinct
from ....stream.columns.rows import NEVER, Array
from ....stream.store.memory_tables import CPU
from ...writing.column_text import Number, Part, Unless, microseconds, render
from ...writing.output import MISSING, Output, cells


class Spelling:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._missing = MISSING.encode() * output.is_mindspore
        framework = output.engine.framework
        self._is_on_cpu = framework.has_cpu_ops and not (framework.info or output.store.devices)

    @contextmanager
    def table(self, name: str, header: Sequence[str]) -> Iterator[Callable[..., None]]:
        """Gives a function that takes a number of rows and their columns. The file is made with its first row."""
        with ExitStack() as stack:

            @cache
            def opened() -> IO[bytes]:
                file = stack.enter_context(self._output.open(name))
                file.write(cells(*header) + b"\r\n")
                return file

            def write(count: int, *columns: Part) -> None:
                if count:
                    opened().write(render(count, *[part for each in columns for part in (b",", each)][1:], b"\r\n"))

            yield write

    def names(self, names: Array, prefix: str = "") -> Array:
        strings = self._output.store.strings
        return map_distinct(lambda name: cells(prefix + strings[name]) if name or prefix else b"", object, names)

    def amounts(self, amounts: Array, unit: int) -> Part:
        return map_distinct(lambda amount: b"%r" % (amount / unit) if amount >= 0 else self._missing, object, amounts)

    def numbers(self, numbers: Array) -> Part:
        return Unless(numbers < 0, self._missing, (Number(numbers.clip(min=0)),))

    def devices(self, devices: Array) -> Part:
        def device(number: int) -> bytes:
            return b"NPU:%d" % number if number >= 0 else b"CPU" if number == CPU or self._is_on_cpu else self._missing

        return map_distinct(device, object, devices)

    def microseconds(self, ns: Array, tab: bool = True, timed: bool = True) -> Part:
        """NEVER is missing. The tab keeps a spreadsheet from rounding the number."""
        known = (ns >= 0) & (ns < NEVER) & timed
        return Unless(~known, self._missing, (microseconds(ns * known), b"\t" * tab))
