"""From the config to the options of the final files."""

from ...exporters.writing.output import Options
from ..config import Config, ConfigError, step_ranges


def options_of(config: Config) -> Options:
    words = (word.strip().lower() for each in config.files for word in each.split(","))
    files = frozenset(word.removesuffix(".csv").removesuffix(".json").replace("-", "_") for word in words if word)
    if files:
        _require_known(files)
    return Options(
        steps=step_ranges(config.steps),
        level=config.level,
        files=files,
        trace_format=config.trace_format,
        indent=config.indent,
        max_trace_bytes=round(config.max_trace_mb * 10**6),
    )


def _require_known(files: frozenset[str]) -> None:
    from ...exporters.final_files import WRITERS  # a tenth of the start's time, which most calls do without

    known = list(dict.fromkeys(writer.name for writer in WRITERS))
    if unknown := files.difference(known):
        raise ConfigError(f"files: there is no {min(unknown)}; choose among {', '.join(known)}")
