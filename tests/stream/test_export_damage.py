"""Exports that are cut, damaged, or saved in another way."""

import gzip
import json
import sqlite3
from contextlib import closing
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.stream.formats.exports.chrome import MAX_EVENT_BYTES, EventSplitter
from stepwatch.stream.formats.exports.events import Event
from support.commands import Results, analyze, stepwatch
from support.exports import KERNELS, trace_events

NAMES = st.text(st.sampled_from('}{,"\\][: \nxé'), max_size=12)


def split(data, cuts=()):
    splitter, edges = EventSplitter(Event), [0, *sorted(cuts), len(data)]
    pieces = [*(data[a:b] for a, b in pairwise(edges)), None]
    return [event.name for piece in pieces for events in splitter.read(piece) for event in events], splitter


def written(folder, name, content):
    (folder / "run/capture").mkdir(parents=True, exist_ok=True)
    (folder / "run/capture" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "run/capture"


def without_paths(steps):
    return [step | {"path": None} for step in steps]


@given(st.lists(NAMES, max_size=8), st.booleans(), st.sampled_from([None, 1]), st.data())
@settings(max_examples=300)
def test_a_file_cut_anywhere_and_fed_in_any_pieces_gives_its_whole_events(names, is_object, indent, data):
    texts = [
        json.dumps({"name": name, "args": {"x": [{"a": 1}, {"b": name}]}}, indent=indent, ensure_ascii=False)
        for name in names
    ]
    opening, closing = (
        (b'{"a": [{"b": 1}], "traceEvents": [', b'], "c": [{"d": 1}, {"e": 2}]}') if is_object else (b"[", b"]")
    )
    whole = opening + ", ".join(texts).encode() + closing
    length = data.draw(st.integers(0, len(whole)) | st.just(len(whole)))
    found, splitter = split(whole[:length], data.draw(st.lists(st.integers(0, length), max_size=6)))
    ends = [len(opening + ", ".join(texts[: place + 1]).encode()) for place in range(len(texts))]
    assert found == [name for name, end in zip(names, ends, strict=True) if end <= length]
    assert bool(splitter.problems) == (length <= len(whole) - len(closing))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (b'{"name": "x" "ph"}', "delimiter"),
        (b'{"name": "x' + b"\0" * 4000 + b"}", "not a trace event"),
        (b'{"name": 7}', "Expected `str`"),
        (b'{"args": ' + b"[" * 100_000 + b"}", "nested too deeply"),
        (b'{"name": "' + b"x" * (2 * MAX_EVENT_BYTES) + b'"}', "longer than 4 MiB"),
    ],
    ids=range(5),
)
def test_a_damaged_event_is_named_and_the_rest_is_read(damage, cause):
    found, splitter = split(b'[{"name": "a"}, ' + damage + b', {"name": "b"}, {"name": "c"}]')
    assert found == ["a", "b", "c"]
    ((offset, said, _),) = splitter.problems
    assert (offset, cause in said) == (16, True)


def test_what_lenient_writers_leave_is_no_damage():
    found, splitter = split(b'[{"name": "a\tb", "args": {"x": NaN}}, {"name": "\xff\\ud800", "args": null},\n]')
    assert (found, splitter.problems) == (["a\tb", "\ufffd?"], [])


@pytest.mark.parametrize("zipped", [False, True])
def test_a_cut_trace_is_incomplete_and_has_no_phases(zipped, tmp_path):
    content = json.dumps(trace_events(300)).encode()
    content = gzip.compress(content) if zipped else content
    capture = written(tmp_path, "trace_view.json" + ".gz" * zipped, content[: len(content) * 9 // 10])
    results = Results.of(capture, tmp_path / "out", status=1)
    assert not results.manifest["complete"]
    assert {problem["damage"] for problem in results.manifest["problems"]} == {"torn_tail"}
    assert 0 < len(results.slices("Ascend Hardware")) < 300
    steps = analyze(capture, status=1)
    assert len(steps) == 300
    assert {(step["complete"], step["free_ns"]) for step in steps} == {(False, None)}


@pytest.mark.parametrize(
    "resave",
    [
        lambda events: "\ufeff" + json.dumps(events, indent=2).replace("\n", "\r\n"),
        lambda events: json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, sort_keys=True),
        lambda events: json.dumps(events[::-1], separators=",:"),
        lambda events: json.dumps(
            [e | {"ts": int(float(e["ts"])), "dur": str(e["dur"])} if "dur" in e else e for e in events]
        ),
    ],
)
def test_a_trace_saved_in_another_way_gives_the_same_steps(resave, tmp_path):
    clean = analyze(written(tmp_path / "a", "trace_view.json", json.dumps(trace_events(3))))
    assert [(step["compute_ns"], step["linked_kernels"]) for step in clean] == [(300_000, 1)] * 3
    assert without_paths(analyze(written(tmp_path / "b", "Trace_View.JSON", resave(trace_events(3))))) == without_paths(
        clean
    )


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeffKernels of rank 0\r\n\r\n" + text.replace("\n", "\r\n,,,,\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace("\t", "").replace(",", "\t").replace("\n", "\r").rstrip(),
        lambda text: text.replace(text.splitlines()[0], text.splitlines()[0].upper().replace(",", ", ")),
    ],
)
def test_a_table_saved_in_another_way_gives_the_same_steps(resave, tmp_path):
    (step,) = analyze(written(tmp_path, "kernel_details.csv", resave(KERNELS)))
    assert [step[key] for key in ("step", "start_ns", "compute_ns", "bubble_ns", "free_ns")] == [
        4,
        1750000000000000125,
        30_500,
        20_000,
        69_500,
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "kernel_details.csv",
            KERNELS.replace("20.000", "20 us"),
            "line 3: Duration(us) is '20 us', which is not a plain",
        ),
        ("kernel_details.csv", KERNELS[:-20], "line 4: it has 5 fields, where the header has 6"),
        (
            "kernel_details.csv",
            KERNELS.replace("1750000000000000.125", "1.75E+15").replace("1750000000000050.125", "1.75E+15"),
            "a spreadsheet has rounded",
        ),
        ("kernel_details.csv", KERNELS.encode("utf-16"), "save it as UTF-8"),
        ("kernel_details.csv", "a,b\n1,2\n", "no header with these columns: Name, Start Time(us), Duration(us)"),
        ("trace_view.json", "", "the file ends before its events do"),
        ("trace_view.json", "[]".encode("utf-16"), "save it as UTF-8"),
        ("trace_view.json", '{"events": []}', "traceEvents"),
        ("trace_view.json", '[{"ph": "X", "ts": "soon"}]', "ts or dur is not a time"),
        ("trace_view.json.gz", "[]", "cannot be unzipped"),
        ("trace_view.json.gz", gzip.compress(b"[" + b" " * (80 << 20)), "more than 300 times its size"),
        ("msprof_1.db", "not a database" * 100, "file is not a database"),
    ],
    ids=range(12),
)
def test_bad_input_names_its_file_and_cause(name, content, cause, tmp_path):
    errors = stepwatch("analyze", written(tmp_path, name, content), status=1).stderr
    assert any(f"capture/{name}, offset" in line and cause in line for line in errors.splitlines()), errors


def test_a_database_is_only_read_and_its_views_are_not_run(tmp_path):
    capture = written(tmp_path, "msprof_1.db", b"")
    with closing(sqlite3.connect(capture / "msprof_1.db")) as database:
        database.executescript(
            """
            PRAGMA journal_mode = WAL;
            CREATE TABLE STRING_IDS (id, value);
            CREATE VIEW TASK AS WITH RECURSIVE endless(x) AS (SELECT 1 UNION ALL SELECT x FROM endless)
                SELECT x FROM endless;
            """
        )
    before = {path.name: path.read_bytes() for path in capture.iterdir()}
    assert "it holds no records" in stepwatch("analyze", capture).stderr
    assert {path.name: path.read_bytes() for path in capture.iterdir()} == before


def test_a_name_that_starts_like_a_formula_stays_text_in_every_table(tmp_path):
    events = [
        e | {"name": f"={e['name']}"} if e["ph"] == "X" and "Step" not in e["name"] else e for e in trace_events(2)
    ]
    capture = written(tmp_path, "trace_view.json", json.dumps(events))
    written(tmp_path, "l2_cache.csv", "Op Name,Rate\n=cmd(),-0.5\n")
    results = Results.of(capture, tmp_path / "out")
    tables = {path.stem: results.table(path.stem) for path in results.trace_path.parent.glob("*.csv")}
    assert not [cell for rows in tables.values() for row in rows for cell in row.values() if cell.startswith("=")]
    assert [tables[name][0]["Name"] for name in ("kernel_details", "operator_details")] == ["'=MatMul", "'=aten::mm"]
    assert tables["l2_cache"] == [{"Op Name": "'=cmd()", "Rate": "-0.5"}]


def test_a_folder_with_nothing_readable_says_what_was_looked_for_and_found(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/train.log").write_text("loss")
    (tmp_path / "config.json").write_text('{"layers": 2}')
    errors = stepwatch("analyze", tmp_path, status=1).stderr
    assert all(word in errors for word in ("FRAMEWORK", "trace_view.json", "Kineto", "kernel_details.csv"))
    assert "Found config.json, logs/train.log" in errors


def test_every_trace_in_a_downloads_folder_is_read(tmp_path):
    for name in ("trace_view.json", "trace_view (1).json", "w.pt.trace.json", "task_time_0.json"):
        written(tmp_path, name, json.dumps(trace_events(1)))
    assert [step["capture"] for step in analyze(tmp_path)] == ["capture", "trace_view (1)", "w.pt.trace"]


@given(st.randoms(use_true_random=True))
@settings(max_examples=60)
def test_any_mix_of_keys_and_values_ends_in_steps_and_files(tmp_path_factory, random):
    odd = [
        None,
        -1,
        2**70,
        1.5,
        "",
        "x",
        "HCCL",
        "kernel",
        "Python",
        "nccl:send",
        "ncclKernel_x",
        "hcom_send__1_0_1",
        [],
        {},
    ]
    keys = ["Task Type", "item_id", "count", "transport type", "connection_id", "correlation", "Input Dims", "name"]
    events = trace_events(3)
    for event in random.choices(events, k=12):
        own = random.choice(["name", "cat", "ph", "pid", "tid", "ts", "dur", "id", *keys[:-1], "args"])
        fields, key = (event["args"], random.choice(keys)) if own in (*keys, "args") and own != "name" else (event, own)
        fields[key] = random.choice([*odd, "s", "f"])
    folder = tmp_path_factory.mktemp("odd")
    (source,) = find_captures(written(folder, "trace_view.json", json.dumps(events)))
    analysis = Analysis(source, output=folder / "out", keep_links=True)
    assert all(sum(step.phases().values()) == step.duration_ns for step in analysis if step.phases())
    assert json.loads((analysis.folder / "ASCEND_PROFILER_OUTPUT/trace_view.json").read_text())["traceEvents"]
