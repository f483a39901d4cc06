"""Small files that are written once and read whole."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from ...store.problems import TOO_DEEP, Damage, Problems, TooLarge

MAX_DOCUMENT_BYTES = 16 << 20  # parallel_group_info of 100,000 ranks is about 1 MB

T = TypeVar("T")


class Documents:
    """A file that does not parse is taken to be half written, until the capture ends."""

    def __init__(self, problems: Problems) -> None:
        self.contents: dict[str, bytes] = {}
        self._problems = problems
        self._errors: dict[str, tuple[Damage, str]] = {}
        self._sizes: dict[str, int] = {}  # with what was too much to keep

    def add(self, name: str, data: bytes) -> None:
        content = self.contents.get(name, b"")
        self._sizes[name] = (self._sizes[name] if content else 0) + len(data)
        if len(content) <= MAX_DOCUMENT_BYTES:
            self.contents[name] = content + data

    def parse(self, name: str, parser: Callable[[str], T]) -> T | None:
        if name not in self.contents:
            return None
        try:
            if len(self.contents[name]) > MAX_DOCUMENT_BYTES:
                raise TooLarge(f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
            parsed = parser(self.contents[name].decode("utf-8-sig"))
        except RecursionError:
            self._errors[name] = Damage.TOO_LARGE, f"it is {TOO_DEEP}"
            return None
        except (ValueError, TooLarge) as error:
            self._errors[name] = Damage.TOO_LARGE if isinstance(error, TooLarge) else Damage.BAD_TEXT, str(error)
            return None
        self._errors.pop(name, None)
        return parsed

    def json(self, name: str, schema: type[T]) -> T | None:
        # Not strict: the vendor writes most numbers as strings.
        return self.parse(name, lambda text: msgspec.json.decode(text, type=schema, strict=False))

    def report_errors(self) -> None:
        for name, (damage, error) in self._errors.items():
            self._problems.report(name, 0, "control", damage, f"cannot be parsed: {error}")
            self._problems.skip("control", self._sizes[name])
