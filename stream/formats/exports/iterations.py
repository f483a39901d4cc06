"""The iterations of a device's graphs. As in the raw step trace, the graph that took the most time gives the steps."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from ...columns.rows import MARK, Array
from ...store.problems import TooLarge
from ..staged_rows import StagedRows
from ..staging import Staging

MAX_GRAPHS = 4096


class Iterations:
    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._marks: dict[tuple[int, Hashable], StagedRows] = {}  # by device and model
        self._time: Counter[tuple[int, Hashable]] = Counter()

    def add(self, device: int, model: Hashable, marks: Array) -> None:
        if (device, model) not in self._marks:
            if len(self._marks) == MAX_GRAPHS:
                raise TooLarge(f"it has the iterations of more than {MAX_GRAPHS} graphs")
            self._marks[device, model] = self._staging.new_rows(MARK)
        self._marks[device, model].add(marks)
        # One bad time does not change the median.
        self._time[device, model] += int(np.median(marks["end"].clip(min=0) - marks["start"].clip(min=0))) * len(marks)

    def stage(self) -> list[int]:
        """Gives each device the marks of its main graph, and returns those devices."""
        main = {device: model for (device, model), _ in reversed(self._time.most_common())}
        for device, model in main.items():
            self._staging.device(device).marks = self._marks[device, model]
        return list(main)
