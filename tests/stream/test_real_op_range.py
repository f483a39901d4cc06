"""op_range files from real MindSpore, against its own decoder."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from support.commands import Daemon, Results, analyze, stepwatch
from support.files import copy
from support.real_captures import anchored
from support.vendor import ns

DECODED = [f"ms-cpu-{version}-{mode}" for version in ("2.10.0", "2.5.0.dev20250119") for mode in ("pynative", "graph")]


@pytest.mark.parametrize("name", DECODED)
def test_every_event_equals_the_vendors(captures, name, tmp_path):
    results = Results.of(anchored(captures / name, tmp_path / "run")[0], tmp_path / "out")
    ours = sorted((e["tid"], e["name"], e["start_ns"], e["end_ns"]) for e in results.slices("MindSpore"))
    rows = map(json.loads, (captures / name / "expected/events.jsonl").read_text().splitlines())
    # A hand-off's end is read before its start, so the vendor gives it a negative length. It is an instant here.
    theirs = sorted((r["tid"], r["name"], ns(r["ts"]), ns(r["ts"]) + max(0, ns(r["dur"]))) for r in rows)
    assert [event[:2] for event in ours] == [event[:2] for event in theirs]
    for own, event in zip(ours, theirs, strict=True):
        assert abs(own[2] - event[2]) <= 1
        assert abs(own[3] - event[3]) <= 1


@pytest.mark.parametrize("name", DECODED)
def test_two_windows_continue_one_series(captures, name, tmp_path):
    with Daemon(tmp_path) as daemon:
        anchored(captures / name, tmp_path / "run")
        steps = analyze(tmp_path / "run")
        (tmp_path / "run").rename(daemon.root / "run")
        daemon.wait_until_closed(2)
        (series,) = daemon.samples("steps_total")
        assert (series.labels, series.value) == ({"run": "run", "worker": "host", "device": ""}, 6)
        assert daemon.total("last_step_number") == 9
        assert daemon.total("step_duration_seconds_sum") == sum(step["duration_ns"] for step in steps) / 1e9
        assert not daemon.samples("step_phase_seconds_total")
    assert [step["step"] for step in steps] == [2, 3, 4, 7, 8, 9]


def test_every_hand_off_has_a_flow_though_ids_repeat(captures, tmp_path):
    folder = captures / "ms-cpu-2.10.0-pynative"
    rows = [json.loads(line) for line in (folder / "expected/events.jsonl").read_text().splitlines()]
    sent = [row["flow_id"] for row in rows if row["name"] == "flow"]
    received = [row for row in rows if row["name"] != "flow" and row["flow_id"] in set(sent)]
    assert len(set(sent)) < len(sent)
    events = Results.of(anchored(folder, tmp_path / "run")[0], tmp_path / "out").events()
    assert sum(event["ph"] == "f" for event in events) == len(received)


def test_the_mark_that_stop_closes_is_no_step(captures):
    assert [step["step"] for step in analyze(captures / "ms-cpu-2.10.0-pynative-everystep")] == [0, 1, 2, 3]


def test_ticks_give_no_times_until_their_frequency_is_stated(captures):
    folder = captures / "ms-cpu-2.10.0-graph"
    first = min(folder.glob("*_ascend_ms"))
    untimed, undated = analyze(first)[0], analyze(first, "--counter-mhz", "2445.41")[0]
    assert (untimed["step"], untimed["duration_ns"], untimed["start_ns"]) == (2, None, None)
    assert "--counter-mhz" in untimed["missing"]
    rows = map(json.loads, (folder / "expected/events.jsonl").read_text().splitlines())
    mark = next(row for row in rows if row["name"].endswith("ProfilerStep#2"))
    assert abs(undated["duration_ns"] - ns(mark["dur"])) <= 1
    assert (undated["start_ns"], undated["compute_ns"], undated["free_ns"]) == (None, None, None)


def test_a_killed_jobs_whole_records_are_kept(captures):
    done = stepwatch("analyze", "--json", captures / "ms-cpu-2.10.0-pynative-killed", status=1)
    assert [json.loads(line)["step"] for line in done.stdout.splitlines()] == [204, 205, 206, 207, 208, 209]
    assert "mindspore.op_range, offset 307734: the file ends 73 bytes into a record" in done.stderr


def test_cpu_kernels_and_scopes_equal_the_vendors(captures, tmp_path):
    capture = min(captures.glob("ms-cpu-2.10.0-graph-stock/*_ascend_ms"))
    events = json.loads((capture / "ASCEND_PROFILER_OUTPUT/trace_view.json").read_text())
    results = Results.of(capture, tmp_path)
    for layer in ("CPU OP", "Scope Layer"):
        pid = next(e["pid"] for e in events if e["name"] == "process_name" and e["args"]["name"] == layer)
        theirs = sorted((ns(e["ts"]), e["name"]) for e in events if e["pid"] == pid and e["ph"] == "X")
        ours = sorted((e["start_ns"], e["name"]) for e in results.slices(layer))
        assert [name for _, name in ours] == [name for _, name in theirs]
        # The vendor's times pass through a float.
        assert all(abs(own - start) <= 256 for (own, _), (start, _) in zip(ours, theirs, strict=True))
    assert "ProfilerActivity.CPU" in results.manifest["notes"][0]


@pytest.mark.parametrize(("days_ago", "state"), [(0, "between_windows"), (30, "finished")])
def test_the_folder_that_stop_leaves_is_no_hang(days_ago, state, captures, tmp_path):
    """Its records have no date, so only the names say how old it is."""
    day = datetime.now(UTC) - timedelta(days=days_ago)
    for window in (captures / "ms-cpu-2.10.0-pynative-everystep").glob("*_ascend_ms"):
        copy(window, tmp_path / "run" / window.name.replace("_202701011129", f"_{day:%Y%m%d%H%M}"))
    with Daemon(tmp_path) as daemon:
        (tmp_path / "run").rename(daemon.root / "run")
        daemon.wait_until_closed(5)
        assert daemon.total("steps_total") == 4
        assert daemon.total("run_state", state=state) == 1
