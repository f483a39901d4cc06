"""The states of a capture in the daemon, and the one table of changes between them."""

from enum import Enum, StrEnum, auto


class State(StrEnum):
    WAITING = "waiting"  # It is queued for reading.
    OPEN = "open"
    FINALIZING = "finalizing"  # Its steps are counted, and it is queued for writing or being written.
    FINISHED = "finished"
    INCOMPLETE = "incomplete"  # It went quiet without end markers, and its final files are written.
    HELD = "held"  # Its steps are counted, and its final files wait for disk space.
    FAILED = "failed"
    PAUSED = "paused"  # It has made way for another capture. Users see it as open.

    @property
    def public_name(self) -> str:
        return State.OPEN.value if self is State.PAUSED else self.value


class Event(Enum):
    ADMITTED = auto()  # The scheduler has a place for it.
    ENDED = auto()  # Nothing more will come, and all of it has been counted.
    WRITTEN = auto()
    WRITTEN_INCOMPLETE = auto()
    OUT_OF_SPACE = auto()
    CHANGED = auto()  # It must be read from the start: it has grown since it closed, or a file came too late.
    DISPLACED = auto()  # Another capture needs its place, or its ledger.
    RETRY = auto()
    ERROR = auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.WAITING: {Event.ADMITTED: State.OPEN, Event.CHANGED: State.WAITING, Event.ERROR: State.FAILED},
    State.OPEN: {
        Event.ENDED: State.FINALIZING,
        Event.CHANGED: State.WAITING,
        Event.DISPLACED: State.PAUSED,
        Event.ERROR: State.FAILED,
    },
    State.FINALIZING: {
        Event.WRITTEN: State.FINISHED,
        Event.WRITTEN_INCOMPLETE: State.INCOMPLETE,
        Event.OUT_OF_SPACE: State.HELD,
        Event.CHANGED: State.WAITING,
        Event.DISPLACED: State.PAUSED,
        Event.ERROR: State.FAILED,
    },
    State.FINISHED: {Event.CHANGED: State.WAITING, Event.ERROR: State.FINISHED},
    State.INCOMPLETE: {Event.CHANGED: State.WAITING, Event.ERROR: State.INCOMPLETE},
    State.HELD: {Event.CHANGED: State.WAITING, Event.RETRY: State.WAITING, Event.ERROR: State.HELD},
    State.FAILED: {Event.CHANGED: State.WAITING, Event.RETRY: State.WAITING, Event.ERROR: State.FAILED},
    State.PAUSED: {Event.CHANGED: State.WAITING, Event.RETRY: State.WAITING, Event.ERROR: State.FAILED},
}

SCHEDULED = State.WAITING, State.OPEN, State.FINALIZING  # In any other state a capture is closed, and only rechecked.
SAVED = State.FINISHED, State.INCOMPLETE, State.HELD  # These outlast a restart.
