"""The errors that end in a message for the user. Any other exception is a bug in stepwatch."""

from os import PathLike


class ConfigError(ValueError):
    """A setting or an option has a wrong value."""


class PlaceError(OSError):
    """Something is wrong with a file, folder or URL. Callers handle it together with the system's own errors."""

    def __init__(self, cause: str, place: str | PathLike[str] | None = None) -> None:
        super().__init__(None, cause, None if place is None else str(place))

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}" if self.filename else str(self.strerror)

    def __reduce__(self) -> tuple[type["PlaceError"], tuple[str | None, str | None]]:
        # Worker processes send errors back by pickle, which would pass OSError's three arguments.
        return type(self), (self.strerror, self.filename)


class CaptureError(PlaceError):
    """A capture, or its final files, cannot be used."""


class StateError(PlaceError):
    """The daemon's state folder cannot be used."""


class DaemonUnreachable(PlaceError):
    """A command got no answer from the daemon."""
