"""Final files have the vendor's layout, but are never taken for a capture."""

from pathlib import Path

from .layout import head_of

MANIFEST = "manifest.json"
OLD = "old"  # in a scratch folder: what is being replaced
SCRATCH_PREFIX = ".writing-"


def is_own_output(folder: Path, files: list[str]) -> bool:
    if folder.name.startswith(SCRATCH_PREFIX) or folder.parent.name.startswith(SCRATCH_PREFIX):
        return True
    try:
        return MANIFEST in files and b'"written_by": "stepwatch ' in head_of(folder / MANIFEST, 256)
    except OSError:
        return False
