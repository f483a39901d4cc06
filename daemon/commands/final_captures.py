"""Final files in place of captures that have been deleted, for the commands that compare and advise."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ...exporters.manifest import Manifest
from ..analysis import Analysis, find_captures
from ..discovery.own_output import MANIFEST, is_own_output
from ..discovery.paths import OUTPUT
from ..discovery.sources import Source
from ..errors import CaptureError
from ..system.disk import SCRATCH_PREFIX
from .analyze import sources_under


def sources_or_finals(paths: Sequence[Path]) -> tuple[list[Source], bool]:
    """As `sources_under`. Final files count only under a path that holds no capture, so that none comes twice."""
    finals: list[Source] = []
    others = []
    for path in paths:
        own = _finals_under(path.resolve())
        if own and not find_captures(path, on_skip=lambda _: None):
            finals += own
        else:
            others.append(path)
    sources, all_found = sources_under(others)
    return sources + list(dict.fromkeys(finals)), all_found


def _finals_under(root: Path) -> list[Source]:
    found = []
    for folder, folders, files in os.walk(root.parent if root.name == OUTPUT else root):
        folders[:] = sorted(name for name in folders if not name.startswith(SCRATCH_PREFIX))
        if MANIFEST in files and is_own_output(Path(folder), files):
            found.append(Source(Path(folder)))
    return found


def check_final(analysis: Analysis) -> None:
    """Call it after the last step. Raises OSError if final files have given less than their capture did."""
    source, read = analysis.reading.source, analysis.manifest
    if not read or source.file or not is_own_output(source.folder, [MANIFEST]):
        return
    try:
        made = msgspec.json.decode((source.folder / MANIFEST).read_bytes(), type=Manifest)
    except msgspec.DecodeError as error:
        raise CaptureError(f"its {MANIFEST} cannot be read: {error}") from None
    if not made.records.keys() & ({"stars_soc", "hwts"} if made.counts.get("kernels") else {"op_range"}):
        raise CaptureError(f"these final files were made from an export, and lack some of it: use {made.path}")
    for name in ("steps", "kernels", "collectives"):
        if (now := read.counts[name]) < (then := made.counts.get(name, 0)):
            raise OSError(
                0, f"these final files give back only {now:,} of the capture's {then:,} {name}: use {made.path}"
            )
    for device, timeline in analysis.reading.engine.store.devices.items():
        # The trace has this offset and kernel_details.csv has not, so the table's types miss their kernels.
        timeline.detailed &= not made.clock_offsets_ns.get(device)
    read.problems += made.problems
