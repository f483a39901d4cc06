"""A user's choice of steps, such as 3,5-7."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from .columns.rows import Array


class StepRanges(tuple[tuple[int, int], ...]):
    """Ranges of step numbers, with both ends included. No range at all means every step, numbered or not."""

    @classmethod
    def of(cls, numbers: Iterable[int]) -> Self:
        ranges: list[tuple[int, int]] = []
        for number in sorted(numbers):
            continues_last = ranges and ranges[-1][1] >= number - 1
            ranges.append((ranges.pop()[0] if continues_last else number, number))
        return cls(ranges)

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in self)

    def includes(self, number: int | None) -> bool:
        return not self or (number is not None and any(first <= number <= last for first, last in self))

    def names(self, number: int | None) -> bool:
        """Whether this step is given by its own number, and not only as a part of a longer range."""
        return (number, number) in self

    def mask(self, numbers: "Array") -> "Array":
        """`includes` for a column, in which -1 stands for no number."""
        import numpy as np  # late, because `--help` imports this module

        chosen = np.full(len(numbers), not self)
        for first, last in self:
            chosen |= (numbers >= first) & (numbers <= last)
        return chosen
