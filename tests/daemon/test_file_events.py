"""File events from the real inotify."""

import os
import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest

from stepwatch.daemon.live.file_events import FileEvents


@pytest.fixture
def events():
    with closing(FileEvents()) as events:
        yield events


def watches_in_the_kernel():
    texts = (path.read_text() for path in Path("/proc/self/fdinfo").iterdir() if path.exists())
    return sum(text.count("inotify wd:") for text in texts)


def test_writes_are_reported_only_while_they_are_asked_for(events, tmp_path):
    (file := tmp_path / "log").touch()
    for appends, is_reported in [(None, False), (True, True), (None, True), (False, False)]:
        events.watch(tmp_path, appends)
        file.write_text("more")
        assert events.take().changed_folders == ({tmp_path} if is_reported else set())


def test_a_name_that_is_not_text_is_reported(events, tmp_path):
    events.watch(tmp_path)
    (folder := tmp_path / os.fsdecode(b"\xff")).mkdir()
    assert events.wait(60)
    assert events.take().new_folders == [folder]


def test_no_watch_is_left_of_a_folder_that_was_deleted_moved_or_forgotten(events, tmp_path):
    before = watches_in_the_kernel()
    for name in ("in", "in/deleted", "in/moved", "in/moved/inner", "in/forgotten"):
        (tmp_path / name).mkdir()
        for _ in range(3):
            events.watch(tmp_path / name)
    assert watches_in_the_kernel() == before + 5
    shutil.rmtree(tmp_path / "in/deleted")
    (tmp_path / "in/moved").rename(tmp_path / "elsewhere")
    events.forget(str(tmp_path / "in/forgotten"))
    events.take()
    assert watches_in_the_kernel() == before + 1
    (tmp_path / "in/deleted").mkdir()
    events.watch(tmp_path / "in/deleted")
    (tmp_path / "in/deleted/file").touch()
    (tmp_path / "elsewhere/inner/file").touch()
    assert events.take().changed_folders == {tmp_path / "in/deleted"}


def test_what_is_no_folder_is_not_watched(events, tmp_path):
    before = watches_in_the_kernel()
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    for name in ("file", "link", "absent"):
        events.watch(tmp_path / name)
    assert watches_in_the_kernel() == before and not events.has_failed


def test_an_overflow_is_reported_and_events_go_on(events, tmp_path):
    events.watch(tmp_path, appends=True)
    with open(tmp_path / "a", "wb", 0) as one, open(tmp_path / "b", "wb", 0) as other:
        # The kernel merges an event with an equal one just before it, so the two files take turns.
        for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
            one.write(b"x")
            other.write(b"x")
    is_whole = True
    while events.wait(0):
        is_whole &= events.take().is_whole
    assert not is_whole
    (tmp_path / "new").mkdir()
    assert events.take() == ([tmp_path / "new"], set(), True)


def test_it_starts_no_thread_and_leaves_no_descriptor(tmp_path):
    threads, descriptors = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    with closing(FileEvents()) as events:
        events.watch(tmp_path)
        assert not events.wait(0.01)
        assert set(threading.enumerate()) <= threads
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
