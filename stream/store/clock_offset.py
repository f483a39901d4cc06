"""How far the device's clock runs behind the host's, from tasks that seem to start before their launch.

That time is a task's lead. A clock's error shows in many tasks, so a large lead of one task alone is a bad time.
"""

import numpy as np

from ..columns.rows import MILLISECOND, Array, TaskFlag, flagged

# Real captures have leads of up to 41 us, and those of neighbouring tasks differ by much less.
MAX_LONE_LEAD_NS = MILLISECOND // 2


def lead_of(tasks: Array) -> Array:
    return np.where(flagged(tasks, TaskFlag.LINKED), tasks["call"] - tasks["start"], 0)


class LargestLead:
    """The largest lead in a capture that is not a bad time."""

    def __init__(self) -> None:
        self._top_two = np.zeros(2, np.int64)

    def add(self, leads: Array) -> None:
        self._top_two = np.sort(np.append(self._top_two, leads[leads > self._top_two[0]]))[-2:]

    @property
    def has_outlier(self) -> bool:
        return bool(self._top_two[1] - self._top_two[0] > MAX_LONE_LEAD_NS)

    @property
    def value(self) -> int:
        return int(self._top_two[0 if self.has_outlier else 1])


def without_outliers(leads: Array, second_leads: Array, offset: int, rejected: int) -> tuple[Array, Array]:
    """Each step's largest lead that is not a bad time, and which steps have a lone lead and so no sure phases.

    `offset` is the lead that earlier steps showed. `rejected` is the last that was taken for bad: if a like one comes
    again, it was the clock after all.
    """
    leads, is_outlier = leads.copy(), np.zeros(len(leads), bool)
    for place in np.flatnonzero(leads - second_leads > MAX_LONE_LEAD_NS).tolist():
        lead, known = int(leads[place]), int(leads[:place].max(initial=offset))
        if lead - known > MAX_LONE_LEAD_NS:
            is_outlier[place] = True
            if abs(lead - rejected) > MAX_LONE_LEAD_NS:
                leads[place], rejected = second_leads[place], lead
    return leads, is_outlier
