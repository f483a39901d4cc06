"""Lines of Prometheus' text format and of OpenMetrics.

prometheus-client sorts, checks and escapes every label of every sample anew, which takes six times as long as filling
in a format. A test holds these lines to its own.
"""

from collections.abc import Callable
from functools import cache, lru_cache

from prometheus_client.utils import floatToGoString

number: Callable[[float], str] = lru_cache(1024)(floatToGoString)


@lru_cache(1024)
def escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


@cache
def heading(name: str, kind: str, help: str, is_open_metrics: bool = False) -> str:
    if is_open_metrics:
        name, help = name.removesuffix("_total"), escaped(help)
    return f"# HELP {name} {help}\n# TYPE {name} {kind}\n"


@cache
def line_format(name: str, labels: tuple[str, ...]) -> Callable[..., str]:
    """It takes each label's escaped value, and then the number."""
    pairs = ",".join(f'{label}="{{{labels.index(label)}}}"' for label in sorted(labels))
    return (name + ("{{" + pairs + "}}") * bool(labels) + f" {{{len(labels)}}}\n").format
