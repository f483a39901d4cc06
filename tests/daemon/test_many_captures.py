"""More captures than the daemon keeps in memory. Its limits are lowered, and its loop is turned by hand."""

import gzip
import re
import shutil
from contextlib import contextmanager
from importlib.metadata import version

import pytest

from stepwatch.daemon.analysis import find_captures
from stepwatch.daemon.config import Config
from stepwatch.daemon.discovery.names import named
from stepwatch.daemon.live import closed, shelf
from stepwatch.daemon.live import file_events as hints
from stepwatch.daemon.live import lifecycle as capture
from stepwatch.daemon.live import loop as service
from stepwatch.daemon.live import scanner as finder
from stepwatch.daemon.live.state_db import StateFile
from stepwatch.daemon.version import VERSION
from stepwatch.stream.simulator import Job
from support.commands import until
from support.engine import files_of, simulated
from support.files import append, write_files

COUNT = 6
FILES = files_of(simulated(Job(stages=1, replicas=1, steps=2))[0])
OP_RANGE = "FRAMEWORK/mindspore.op_range"


class Crowd:
    def __init__(self, folder):
        self.root = folder / "in"
        (folder / "state").mkdir()
        self.config = Config(watch=(str(self.root),), state=str(folder / "state"), rescan_seconds=0.1)
        for number in range(COUNT):
            # As in real windows. With equal names and bytes, a moved capture could be any that is gone.
            stamp = f"_{20260101000000000 + number}_"
            write_files(self.folder(number), {re.sub(r"_\d{17}_", stamp, path): data for path, data in FILES.items()})

    def folder(self, number):
        return self.root / "run" / f"node0_99000000_{20260101000000000 + number}_ascend_ms"

    @contextmanager
    def running(self):
        self.service = service.Service(self.config, StateFile(self.config.state_folder))
        self.figures = self.service.registry.figures
        try:
            self.settle(COUNT)
            yield self
        finally:
            self.service.stopping.set()
            self.service.run()
            self.service.registry.state.close()

    def until(self, condition):
        until(lambda: (self.service._work(), condition())[1])

    def settle(self, count):
        self.until(lambda: self.figures.captures.get("finished") == count and len(self.service.captures) == 2)

    @property
    def steps(self):
        return sum(series.steps for series in self.service.registry.series.values())


@pytest.fixture
def crowd(tmp_path, monkeypatch):
    for module, name, value in (
        (capture, "RECHECK_SECONDS", 0.1),
        (capture, "SETTLE_SECONDS", 0.1),
        (closed, "RECHECK_SECONDS", 0.1),
        (shelf, "RECHECK_SECONDS", 0.1),
        (finder, "SAFEGUARD_SHARE", 1),
        (finder, "SCAN_SHARE", 0.9),
        (closed, "KEPT_OF_A_RUN", 2),
        (service, "MAX_WAITING", 2),
        (service, "OLD_SECONDS", 0),
        (service, "HOUSEKEEPING_SECONDS", 0),
    ):
        monkeypatch.setattr(module, name, value)
    return Crowd(tmp_path)


def test_all_are_counted_once_and_only_the_latest_stay_in_memory(crowd):
    for is_restart in (False, True):
        with crowd.running():
            assert crowd.steps == 2 * COUNT
            assert bool(crowd.figures.bytes_read) != is_restart
            assert sum(crowd.figures.captures.values()) == len(crowd.service.registry.state.present()) == COUNT
            assert {each.source.folder for each in crowd.service.captures.values()} == set(map(crowd.folder, (4, 5)))
            assert not any(str(crowd.folder(0)) in each for each in crowd.service._finder._hints._watches)


def test_growth_of_a_shelved_capture_is_read_and_nothing_counts_twice(crowd):
    with crowd.running():
        append(crowd.folder(0) / OP_RANGE, b"torn")
        crowd.until(lambda: crowd.figures.decode_errors["op_range"])
        crowd.settle(COUNT)
        assert crowd.steps == 2 * COUNT


def test_events_tell_of_new_captures_and_of_appends_to_the_latest(crowd):
    with crowd.running():
        crowd.service._finder._scan, crowd.service._finder._due = None, float("inf")
        crowd.service._closed.shelf._due = float("inf")
        append(crowd.folder(COUNT - 1) / OP_RANGE, b"torn")
        write_files(crowd.root / "deep/er/other" / crowd.folder(0).name, FILES)
        crowd.until(lambda: crowd.figures.decode_errors["op_range"] and crowd.steps == 2 * COUNT + 2)


def test_without_events_the_scan_finds_new_captures_and_is_given_more_time(crowd, monkeypatch):
    monkeypatch.setattr(hints.Hints, "watch", lambda *_: None)
    with crowd.running():
        assert crowd.service._finder.share == finder.SAFEGUARD_SHARE
        write_files(crowd.folder(COUNT), FILES)
        crowd.settle(COUNT + 1)
        assert crowd.service._finder.share == finder.SCAN_SHARE


def test_shelved_captures_may_be_deleted_stripped_or_moved(crowd):
    with crowd.running():
        shutil.rmtree(crowd.folder(0))
        shutil.rmtree(next(crowd.folder(1).glob("PROF_*")))
        (crowd.root / "run/rank_0").mkdir()
        crowd.folder(2).rename(moved := crowd.root / "run/rank_0" / crowd.folder(2).name)
        crowd.until(lambda: crowd.service._closed.shelf.get(moved))
        crowd.settle(COUNT - 1)
        assert crowd.steps == 2 * COUNT
        shutil.rmtree(crowd.root / "run")
        crowd.until(lambda: not any(crowd.figures.captures.values()))


def test_a_reload_lets_go_of_shelved_captures_that_are_no_longer_wanted(crowd):
    with crowd.running():
        crowd.service.reconfigure(crowd.config.changed(workers=("other",)))
        crowd.until(lambda: not any(crowd.figures.captures.values()))


@pytest.mark.parametrize("end", [".gz", ".GZ"])
def test_a_zipped_trace_is_the_same_capture_in_any_letter_case(tmp_path, end):
    plain, trace = tmp_path / "node7_12.1700000000.pt.trace.json", b'{"schemaVersion": 1, "traceEvents": []}'
    plain.with_name(plain.name + end).write_bytes(gzip.compress(trace))
    (zipped,) = find_captures(tmp_path)
    plain.write_bytes(trace)
    (unzipped,) = find_captures(tmp_path)
    plain.unlink()
    assert zipped.exists()
    assert (zipped.key, zipped.name, named(zipped, None)) == (unzipped.key, unzipped.name, named(unzipped, None))
    assert named(zipped, None).worker == "node7"


def test_the_version_is_the_packages():
    assert version("stepwatch") == VERSION
