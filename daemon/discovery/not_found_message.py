"""Says what was looked for in a place that holds no capture, and what was there instead."""

import os
from itertools import islice
from pathlib import Path

from ...stream.formats.registry import FILE_FORMATS
from .own_output import MANIFEST, is_own_output

NAMES_SHOWN = 8
FILES_COUNTED = 10_000


def none_found(path: Path) -> str:
    if any(is_own_output(each.parent, [MANIFEST]) for each in islice(path.rglob(MANIFEST), NAMES_SHOWN)):
        return "no capture found, only stepwatch's own output, which just diff, merge and explain read"
    known = ", ".join(dict.fromkeys(form.example for form in FILE_FORMATS if form.makes_capture))
    return (
        f"no capture found. Looked for FRAMEWORK and PROF_* folders, Kineto traces, and {known}, "
        f"at any depth, following no symbolic links and passing over stepwatch's own output. Found {_found(path)}"
    )


def _found(path: Path) -> str:
    if not path.is_dir():
        return "a file that is not .json, .json.gz, .csv or .db"
    everything = (Path(folder, name) for folder, folders, files in os.walk(path) for name in files + folders)
    found = sorted(islice((each for each in everything if each.is_symlink() or not each.is_dir()), FILES_COUNTED))
    names = [f"{each.relative_to(path)}{' (a link)' * each.is_symlink()}" for each in found[:NAMES_SHOWN]]
    more = f" and {len(found) - len(names)}{' or' * (len(found) == FILES_COUNTED)} more" * (len(found) > len(names))
    return ", ".join(names) + more or "no files"
