"""Text files and tables, also as editors and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cache, cached_property
from itertools import islice

import numpy as np

from ..columns import NEVER, NO_TIME, Array
from ..problems import Damage
from .form import File, Target

MAX_LINE_BYTES = 64 << 20  # one line can hold every run of an op
MAX_TITLE_LINES = 20
BATCH_ROWS = 2048  # more would not fit the processor's cache
MISSING = frozenset({"", "N/A", "n/a", "NA", "None"})
_BLOCK_BYTES = 1 << 20
_SEPARATORS = ",;\t|"
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]{1,19}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
_SHORT_NUMBERS = re.compile(r"(?:[0-9]{1,10}+(?:\.[0-9]*+)?+(?: |\Z))++")  # which a float holds to the last ns
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?")
_ROUNDED_TIME = re.compile(r"[0-9][.,][0-9]{0,14}[eE]\+?1[0-9]")


class Lines:
    """A file's lines with their ends. `offset` and `number` are those of the latest."""

    def __init__(self, target: Target, file: File) -> None:
        self.offset = self.number = 0
        self._target, self._file = target, file

    def __iter__(self) -> Iterator[str]:
        with self._file.open() as content:
            carry, following = b"", 0
            while True:
                block = content.read(max(_BLOCK_BYTES, len(carry)))
                if not following and b"\0" in block[:4]:
                    return self.report("it is not UTF-8 text: save it as UTF-8")
                lines = (carry + block).splitlines(keepends=True)
                carry = lines.pop() if block else b""
                for line in lines:
                    self.offset, following, self.number = following, following + len(line), self.number + 1
                    yield line.decode("utf-8" if self.offset else "utf-8-sig", "replace")
                if len(carry) > MAX_LINE_BYTES:
                    return self.report(f"the next line is longer than {MAX_LINE_BYTES >> 20} MiB", Damage.TOO_LARGE)
                if not block:
                    return

    def report(self, cause: str, damage: Damage = Damage.BAD_TEXT) -> None:
        self._target.report(self._file.name, self.offset, f"line {max(1, self.number)}: {cause}", damage)


def plain(name: str) -> str:
    """A column's name, without what differs between releases and typists."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name)).lower()


class Rows:
    """A batch of a table. A column is asked for by any of its names; one that is not there is all missing."""

    def __init__(self, table: "Csv", rows: list[list[str]], places: list[tuple[int, int]]) -> None:
        self.header = table.header
        self.sound = np.ones(len(rows), bool)  # false once a number in that row has been found to be none
        self._table, self._places = table, places
        self._columns = list(zip(*rows, strict=True))

    def __len__(self) -> int:
        return len(self.sound)

    def has(self, *names: str) -> bool:
        return self._table.place_of(names) is not None

    def texts(self, *names: str) -> list[str]:
        place = self._table.place_of(names)
        return [""] * len(self) if place is None else list(map(str.strip, self._columns[place]))

    def floats(self, *names: str) -> Array:
        """NaN where it is missing."""
        texts = self._numbers(names)
        try:
            return np.array(list(map(float, texts)))
        except ValueError:
            return np.array(self._each(names, texts, float, np.nan))

    def integers(self, *names: str, scale: int = 1, missing: int = NO_TIME) -> Array:
        """Times `scale`, exactly: 1000 turns microseconds into nanoseconds."""
        texts = self._numbers(names)
        if (exact := fixed_point(texts, scale)) is not None:
            return exact
        if scale <= 1000 and _SHORT_NUMBERS.fullmatch(" ".join(texts)):
            with suppress(ValueError):
                rounded: Array = np.rint(np.array(list(map(float, texts))) * scale).astype(np.int64)
                return rounded
        return np.array(self._each(names, texts, lambda text: scaled(text, scale), missing), np.int64)

    def times(self, *names: str, scale: int = 1000) -> Array:
        """Moments that every row must have, in ns."""
        times = self.integers(*names, scale=scale)
        if (texts := self.texts(*names)) and _ROUNDED_TIME.fullmatch(texts[0]) and len(set(texts)) < len(texts):
            self.reject(np.ones(len(self), bool), f"{names[0]} is {texts[0]}: a spreadsheet has rounded the times away")
        self.reject(times == NO_TIME, f"it has no {names[0]}")
        return times

    def reject(self, rows: Array, cause: str) -> None:
        if len(new := np.flatnonzero(rows & self.sound)):
            self.sound[new] = False
            line, offset = self._places[int(new[0])]
            self._table.report(line, offset, cause, len(new))

    def _numbers(self, names: Sequence[str]) -> list[str]:
        texts = self.texts(*names)
        if self._table.separator == ",":
            return texts
        if self._has_decimal_commas:
            texts = [text.replace(".", "") if _GROUPED.fullmatch(text) else text for text in texts]
        return [text.replace(",", ".") if text.count(",") == 1 else text for text in texts]

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Judged by the columns that have a unit, since shapes have commas too."""
        with_unit = (
            column for name, column in zip(self.header, self._columns, strict=True) if name.strip().endswith(")")
        )
        return any("," in text for column in with_unit for text in column)

    def _each(
        self, names: Sequence[str], texts: list[str], parse: Callable[[str], float], missing: float
    ) -> list[float]:
        values, wrong = dict.fromkeys(texts, missing), set()
        for text in values.keys() - MISSING:
            try:
                values[text] = parse(text)
            except ValueError:
                wrong.add(text)
        if wrong:
            bad = np.array(list(map(wrong.__contains__, texts)))
            self.reject(bad, f"{names[0]} is {texts[int(bad.argmax())][:40]!r}, which is not a plain number")
        return list(map(values.__getitem__, texts))


def scaled(text: str, scale: int) -> int:
    try:
        if _PLAIN_NUMBER.fullmatch(text) and abs(value := round(Decimal(text) * scale)) < NEVER:
            return value
    except InvalidOperation:
        pass
    raise ValueError(text)


def fixed_point(texts: Sequence[str], scale: int) -> Array | None:
    """The quick way, for numbers of one width with just the decimals that `scale` calls for. None for any others."""
    decimals, width = len(str(scale)) - 1, len(texts[0]) + 1 if texts else 0
    data = np.frombuffer(f"{' '.join(texts)} ".encode(), np.uint8)
    if not decimals + 1 + bool(decimals) < width <= 20 + bool(decimals) or len(data) != width * len(texts):
        return None
    digits, point = data.reshape(-1, width) - np.uint8(ord("0")), width - 2 - decimals
    if decimals and (data[point::width] != ord(".")).any():
        return None
    # With as many digits as there are places for them, and none at the point or the gap, all those places have one.
    weights = _weights(width, decimals)
    if (data[width - 1 :: width] != ord(" ")).any() or np.count_nonzero(digits < 10) != len(texts) * (
        width - 1 - bool(decimals)
    ):
        return None
    values: Array = np.einsum("ij,j->i", digits, weights)
    return None if weights[0] == 10**18 and digits[:, 0].max() > 3 else values


@cache
def _weights(width: int, decimals: int) -> Array:
    powers = 10 ** np.arange(width - 2 - bool(decimals), -1, -1)
    return np.append(np.insert(powers, len(powers) - decimals, 0) if decimals else powers, 0)


class Csv:
    """The header is the first line that has every `required` column, each given by its possible names."""

    def __init__(self, target: Target, file: File, *required: str | tuple[str, ...]) -> None:
        self.header: list[str] = []
        self.separator = ","
        self._target, self._file, self._lines = target, file, Lines(target, file)
        self._required = [(names,) if isinstance(names, str) else names for names in required]
        self._places: dict[str, int] = {}

    def place_of(self, names: Sequence[str]) -> int | None:
        return next((self._places[key] for key in map(plain, names) if key in self._places), None)

    def report(self, line: int, offset: int, cause: str, count: int = 1, damage: Damage = Damage.BAD_TEXT) -> None:
        self._target.report(self._file.name, offset, f"line {line}: {cause}", damage, count)

    def __iter__(self) -> Iterator[Rows]:
        lines = iter(self._lines)
        if not self._find_header(lines):
            return
        rows, places, width = [], [], len(self.header)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        while True:
            try:
                if (row := next(reader, None)) is None:
                    break
            except csv.Error as error:
                self._lines.report(str(error))
                continue
            if not (row and (row[0].strip() or "".join(row).strip())) or row[:width] == self.header:
                continue
            if len(row) < width or (len(row) > width and "".join(row[width:]).strip()):
                self._lines.report(f"it has {len(row)} fields, where the header has {width}", Damage.BAD_LENGTH)
                continue
            rows.append(row if len(row) == width else row[:width])
            places.append((self._lines.number, self._lines.offset))
            if len(rows) == BATCH_ROWS:
                self._target.add_records(len(rows))
                yield Rows(self, rows, places)
                rows, places = [], []
        if rows:
            self._target.add_records(len(rows))
            yield Rows(self, rows, places)

    def _find_header(self, lines: Iterator[str]) -> bool:
        for line in islice(filter(str.strip, lines), MAX_TITLE_LINES):
            for self.separator in _SEPARATORS if len(line) < csv.field_size_limit() else ():
                self.header = next(csv.reader([line.strip("\r\n")], delimiter=self.separator, skipinitialspace=True))
                while self.header and not self.header[-1].strip():
                    self.header.pop()
                self._places = {plain(name): place for place, name in reversed(list(enumerate(self.header)))}
                if all(self.place_of(names) is not None for names in self._required):
                    return True
        wanted = ", ".join(names[0] for names in self._required)
        self._target.report(self._file.name, 0, f"no header with these columns: {wanted}", Damage.UNKNOWN_LAYOUT)
        return False
