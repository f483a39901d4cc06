"""Makes text safe to show. File names may hold any bytes, and anyone may have chosen them."""

import os


def text_of(name: str | os.PathLike[str]) -> str:
    """The name as valid Unicode. Bytes that are not UTF-8 become escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def printable(text: object) -> str:
    """Escapes control characters, which could forge a line in a log or on a terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))
