"""The search names all that it leaves out, and no state of a path makes it raise."""

import errno
import os
import shutil

import pytest

from stepwatch.daemon.analysis import find_captures
from stepwatch.daemon.discovery.skipped import SkipReason
from stepwatch.daemon.discovery.sources import Source, captures_at, walk
from stepwatch.daemon.discovery.worker_filter import is_wanted
from stepwatch.stream.simulator import Job
from support.commands import analyze, stepwatch
from support.files import write_files, write_job

ONE_RANK = Job(stages=1, replicas=1)
TRACE = b'{"schemaVersion": 1, "traceEvents": []}'
APPLE_DOUBLE = b"\0\5\26\7\0\2\0\0Mac OS X" + bytes(150)


def search(root):
    skips = []
    sources = find_captures(root, skips.append)
    return sources, {str(each.path.relative_to(root)): each.reason for each in skips}


def test_links_that_may_hide_a_capture_are_named(tmp_path):
    write_job(tmp_path / "elsewhere", ONE_RANK)
    write_job(tmp_path / "in/run", ONE_RANK)
    links = {"llama-3.1": "../elsewhere", "latest": "run", "loop": "loop", "train.log": "../train.log"}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    sources, skips = search(tmp_path / "in")
    assert (len(sources), skips) == (1, {"llama-3.1": SkipReason.LINK})
    said = f"llama-3.1 is skipped: it is a symbolic link to {tmp_path / 'elsewhere'}"
    assert said in stepwatch("analyze", tmp_path / "in").stderr
    assert said in stepwatch("check", tmp_path / "in", "--listen", "127.0.0.1:0", "--state", tmp_path / "s").stdout


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"h_7_20260101000000000_ascend_pt/PROF_1/notes": b""}, ["h_7_20260101000000000_ascend_pt"]),
        ({"b/profiler_info_1.json": b"{}"}, ["b"]),
        ({"rank_1/profiler/notes": b"", "log/rank_0/train.log": b""}, ["rank_1"]),
        ({"rank_0/t1.json": b"", "rank_0/args.json": b"{}"}, ["rank_0/t1.json"]),
        ({"rank_0/profiler_info_0.json": b"{}", "rank_0/profiler_info_1.json": b"{}"}, ["rank_0/profiler_info_*.json"]),
    ],
)
def test_a_rank_without_data_is_named(files, named, tmp_path):
    sources, skips = search(write_files(tmp_path, {"rank_0/t0.json": TRACE} | files))
    assert (len(sources), skips) == (1, dict.fromkeys(named, SkipReason.NO_DATA))


def test_a_healthy_job_has_nothing_skipped(tmp_path):
    write_job(tmp_path, Job())
    assert search(tmp_path)[1] == {}


def test_a_macs_metadata_is_never_input(tmp_path):
    write_job(tmp_path / "run", ONE_RANK)
    clean = analyze(tmp_path)
    for path in list(tmp_path.glob("run/**/*")):
        beside = path.with_name(f"._{path.name}").relative_to(tmp_path)
        write_files(tmp_path, {beside: APPLE_DOUBLE, f"__MACOSX/{beside}": APPLE_DOUBLE})
    write_files(tmp_path, {"run/._w.pt.trace.json": APPLE_DOUBLE})
    assert analyze(tmp_path) == clean
    assert search(tmp_path)[1] == {}
    assert not captures_at(next(tmp_path.glob("__MACOSX/run/*_ascend_*/FRAMEWORK")).parent)


@pytest.mark.parametrize("number", [errno.EACCES, errno.ESTALE, errno.EIO, errno.ELOOP])
def test_a_failure_of_any_call_is_survived(number, tmp_path, monkeypatch):
    write_job(tmp_path, ONE_RANK)
    write_files(tmp_path, {"gpu/t0.json": TRACE})
    sources = find_captures(tmp_path)
    calls_left = [0]

    def failing(call):
        def wrapper(*arguments, **options):
            calls_left[0] -= 1
            if calls_left[0] < 0:
                raise OSError(number, os.strerror(number))
            return call(*arguments, **options)

        return wrapper

    for good_calls in range(40):
        calls_left[0], skips = good_calls, []
        with monkeypatch.context() as patch:
            for name in ("scandir", "listdir", "stat", "lstat", "open", "readlink"):
                patch.setattr(os, name, failing(getattr(os, name)))
            found = list(filter(None, walk(tmp_path, skips.append)))
            exist = [source.exists() for source in sources]
            wanted = [is_wanted(Source(source.prof, source.prof), ("*",)) for source in sources if source.prof]
        assert all(exist + wanted)
        assert skips or found
    assert found == sources


def test_folders_that_vanish_during_the_search(tmp_path):
    write_job(tmp_path / "a", ONE_RANK)
    write_job(tmp_path / "b", ONE_RANK)
    skips = []
    search = filter(None, walk(tmp_path, skips.append))
    first = next(search)
    shutil.rmtree(tmp_path)
    assert (list(search), skips, first.exists()) == ([], [], False)
