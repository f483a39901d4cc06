"""Real captures, prepared for a test."""

import re

from support.files import anchor, copy, write_files


def anchored(folder, run):
    stated = re.search(r"--freq (\S+) --cntvct (\d+) --offset-ns (\d+)", (folder / "SOURCE.txt").read_text())
    files = anchor(float(stated[1]), int(stated[2]), int(stated[3]))
    return [write_files(copy(window, run / window.name), files) for window in sorted(folder.glob("*_ascend_ms"))]
