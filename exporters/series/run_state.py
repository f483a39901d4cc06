"""Whether a series' silence is usual, judged by its own cadence."""

from collections import deque
from enum import StrEnum

CADENCE_FACTOR = 3
FIRST_GAP_SECONDS = 3600  # how long a second window is awaited
KILL_SECONDS = 5  # a process ends a moment after its last write, which we may not have read yet
REMEMBERED_GAPS = 8


class RunState(StrEnum):
    RECORDING = "recording"
    BETWEEN_WINDOWS = "between_windows"
    OVERDUE = "overdue"  # the next window is late
    HUNG = "hung"  # silent in the middle of a window
    KILLED = "killed"  # its process went in the middle of a window
    FINISHED = "finished"


class Activity:
    """Times are Unix seconds."""

    def __init__(self, least_patience: float) -> None:
        self.last = 0.0
        self.in_window = True
        self.is_running: bool | None = None  # None: the process is not one of this host's
        self.was_live = False  # it has grown since the daemon started
        self.least_patience = least_patience
        self.gaps: deque[float] = deque(maxlen=REMEMBERED_GAPS)
        self._windows = 0

    def restart(self) -> None:
        """The time that a job was down says nothing of its cadence."""
        self.last, self._windows, self.is_running = 0, 0, None

    def begin_window(self, is_running: bool | None) -> None:
        # A process that was seen here and is gone at its next window has ended.
        self.is_running = is_running or (None if self.is_running is None else False)
        self._windows += 1

    def saw(self, time: float, in_window: bool) -> None:
        if time < self.last:
            return
        if self.last and (time - self.last) * CADENCE_FACTOR > self.least_patience:
            self.gaps.append(time - self.last)
        self.last, self.in_window = time, in_window

    @property
    def patience(self) -> float:
        # The second longest, so that one hang is not taken for the cadence.
        usual = sorted(self.gaps)[-2:][0] if self.gaps else 0
        return max(self.least_patience, CADENCE_FACTOR * usual)

    def state(self, now: float) -> RunState:
        silence = now - self.last
        if self.is_running is False and (silence > KILL_SECONDS or not self.in_window):
            return RunState.KILLED if self.in_window else RunState.FINISHED
        if self.in_window:
            return RunState.HUNG if silence > self.patience else RunState.RECORDING
        if silence <= max(self.patience, FIRST_GAP_SECONDS * (self._windows < 2)):
            return RunState.BETWEEN_WINDOWS
        return RunState.OVERDUE if self._windows > 1 and self.was_live else RunState.FINISHED
