"""Names from the file system are bytes, and anyone's."""

import os


def text_of(name: str | os.PathLike[str]) -> str:
    """Valid Unicode, with any other byte spelt as an escape."""
    return os.fsencode(name).decode(errors="backslashreplace")


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def printable(text: object) -> str:
    """For a log or a terminal, where a control character could forge a line."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))
