"""What release 0.1.0 stored. tests/data/state-1.sql is its state after one capture, and must never be made anew."""

import json
import os
import sqlite3
import time
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from support.engine import files_of, simulated
from support.exports import trace_events
from support.files import append, write_files
from support.in_process import InProcessDaemon
from support.live_jobs import NAME, ONE_RANK

FILES = files_of(simulated(replace(ONE_RANK, steps=8))[0])
PROF = next(name for name in FILES if name.startswith("PROF_")).partition("/")[0]
# The release's checksum of its default settings and its output folder.
SETTINGS = (
    '[{{"counter_mhz":null,"not_pipeline_groups":[],"trace_format":"chrome","steps":[],"level":2,"files":[],'
    '"gzip":false,"indent":false,"max_trace_mb":500}},"{}"]'
)


def store_old_state(daemon, key, **ledger):
    """As if the release had just finished the capture with this key."""
    daemon.state.mkdir()
    with closing(sqlite3.connect(daemon.state / "state.db")) as database, database:
        database.executescript((Path(__file__).parents[1] / "data/state-1.sql").read_text())
        database.execute("UPDATE series SET saved = json_set(CAST(saved AS TEXT), '$.touched_at', unixepoch())")
        saved = json.loads(database.execute("SELECT saved FROM captures").fetchone()[0])
        settings = f"{zlib.crc32(SETTINGS.format(daemon.output).encode()):08x}"
        saved["closed"] |= {"changed_ns": time.time_ns(), "settings": settings}
        saved["ledger"] |= ledger
        database.execute("UPDATE captures SET key = ?, saved = ?", (os.fsencode(key), json.dumps(saved).encode()))


@pytest.mark.parametrize("age", [0, 3600])
def test_a_finished_capture_is_neither_read_nor_written_again(age, tmp_path, caplog):
    daemon = InProcessDaemon(tmp_path)
    store_old_state(daemon, write_files(daemon.root / "job" / NAME, FILES) / PROF)
    daemon.clock.advance(age)
    for _ in range(2):
        with daemon:
            daemon.run_for(5)
            assert (daemon.states, daemon.total("read_bytes_total")) == ({"finished": 1}, 0)
            assert daemon.total("steps_total") == daemon.total("step_duration_seconds_count") == 8
            assert daemon.total("baseline_seconds", phase="step") > 0
    assert not (daemon.output.exists() or caplog.messages)


@pytest.mark.parametrize("place", [f"job/{NAME}", "other/renamed"])
def test_a_capture_that_has_moved_is_known_by_what_was_stored(place, tmp_path):
    daemon = InProcessDaemon(tmp_path)
    store_old_state(daemon, Path("/data/in/job", NAME, PROF))
    write_files(daemon.root / place, FILES)
    with daemon:
        daemon.wait_until_closed(1)
        assert daemon.total("steps_total") == 8
        assert daemon.total("step_phase_seconds_total", phase="compute") == 0.0563994


def test_an_export_that_has_moved_is_known_by_its_times(tmp_path):
    daemon, began_ns = InProcessDaemon(tmp_path), 1_750_000_000_001_000_000
    store_old_state(daemon, Path("/data/in/job/capture"), heads={}, extent=[began_ns, began_ns + 8 * 10**6])
    append(daemon.root / "other/renamed/trace_view.json", json.dumps(trace_events(8)).encode())
    with daemon:
        daemon.wait_until_closed(1)
        assert daemon.total("steps_total") == 8
