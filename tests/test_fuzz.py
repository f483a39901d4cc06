"""The quick form of tests/soak/fuzz.py."""

import re
import subprocess
import sys
from pathlib import Path

from stepwatch.stream.engine import FORMATS
from support.fuzzing import FAMILIES

CASES = 40


def test_every_format_is_in_one_family():
    assert sorted(format for formats in FAMILIES.values() for format in formats) == sorted(FORMATS)


def test_damaged_captures_end_in_final_files():
    command = [sys.executable, Path(__file__).parent / "soak/fuzz.py", "--cases", str(CASES)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(rf"(\w+): {CASES} cases, \d+ s, 0 failures", done.stdout) == list(FAMILIES)
