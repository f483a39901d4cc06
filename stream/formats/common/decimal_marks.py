"""Whether a table that a spreadsheet has saved writes its decimals after a point or after a comma."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

# Either mark may separate thousands here.
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_WITH_COMMA = re.compile(r"[-+]?(?:[0-9]++,[0-9]++(?:[eE][-+]?[0-9]++)?|[1-9][0-9]{0,2}(?:\.[0-9]{3})++(?:,[0-9]*+)?)")
_WITH_POINT = re.compile(r"[-+]?(?:[0-9]++\.[0-9]++(?:[eE][-+]?[0-9]++)?|[1-9][0-9]{0,2}(?:,[0-9]{3})++(?:\.[0-9]*+)?)")


class DecimalMarks:
    """Most numbers show their own mark. For the others, such as 1.234, the whole file decides, once."""

    def __init__(self, cells: Callable[[], Iterable[str]]) -> None:
        self._cells = cells

    def with_point(self, text: str) -> str | None:
        """The number with a decimal point and no thousands separators. It is None if the file leaves that open."""
        if _AMBIGUOUS.fullmatch(text):
            marks = self._marks
            # A spreadsheet with decimal commas keeps the vendor's moments as text, so those still have their points.
            if "," in text:
                return text.replace(",", ".") if "," in marks else None
            return text if marks == {"."} else text.replace(".", "") if marks == {","} else None
        if _WITH_COMMA.fullmatch(text):
            return text.replace(".", "").replace(",", ".")
        return text.replace(",", "") if _WITH_POINT.fullmatch(text) else text

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of those numbers in the file that are not ambiguous."""
        marks: set[str] = set()
        for text in self._cells():
            if ("," in text or "." in text) and not _AMBIGUOUS.fullmatch(text):
                marks.update(
                    mark for mark, number in ((",", _WITH_COMMA), (".", _WITH_POINT)) if number.fullmatch(text)
                )
        return marks
