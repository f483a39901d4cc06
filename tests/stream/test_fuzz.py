"""The quick form of tests/soak/fuzz.py."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from stepwatch.stream.engine import FORMATS
from support.commands import stepwatch
from support.files import write_files
from support.fuzzing import FAMILIES, seeds

CASES = 40


def test_every_format_is_in_one_family():
    assert sorted(format for formats in FAMILIES.values() for format in formats) == sorted(FORMATS)


def test_a_database_whose_schema_is_not_text_is_named(tmp_path):
    name = "ASCEND_PROFILER_OUTPUT/msprof_1.db"
    whole = next(files[name] for files, _ in seeds()["msprof_db"] if name in files)
    capture = write_files(tmp_path / "run/capture", {name: whole.replace(b"CREATE TABLE", b"CREATE \xffABLE")})
    assert "msprof_1.db, offset 0: cannot be read" in stepwatch("analyze", capture, status=1).stderr


def test_a_database_whose_row_claims_gigabytes_is_named(tmp_path):
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(
            "PRAGMA page_size = 4096; CREATE TABLE STRING_IDS (id, value); CREATE TABLE RANK_DEVICE_MAP (rankId, x);"
            "INSERT INTO RANK_DEVICE_MAP VALUES (0, zeroblob(3000))"
        )
        data = bytearray(database.serialize())
    page = 2 * 4096
    row = page + int.from_bytes(data[page + 8 : page + 10], "big")
    data[row : row + 7] = bytes.fromhex("8fffffff7f7f8f")  # its size, as a varint
    capture = write_files(tmp_path / "run/capture", {"ASCEND_PROFILER_OUTPUT/msprof_1.db": bytes(data)})
    assert "msprof_1.db, offset 0: cannot be read" in stepwatch("analyze", capture, status=1).stderr


def test_damaged_captures_end_in_final_files():
    command = [sys.executable, Path(__file__).parents[1] / "soak/fuzz.py", "--cases", str(CASES)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(rf"(\w+): {CASES} cases, \d+ s, 0 failures", done.stdout) == list(FAMILIES)
