"""What `stepwatch check` can find."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """With an error, the daemon would not start or would miss data. With a warning, it would only do less well."""

    level: Literal["ok", "warning", "error"]
    text: str
    fix: str = ""
