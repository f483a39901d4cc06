"""A trace that is decoded on several cores gives what it gives on one, whatever is at the edges of its stretches."""

import json
import random

import pytest

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.daemon.reading import whole_files
from stepwatch.stream.formats.exports.spans import Span
from support.commands import Results
from support.traces import load

TRACES = "pt-2rank-level1/text/rank0*/*/trace_view.json", "pt-2rank-level0/**/trace_view.json", "kineto-gpu/*.json.gz"


@pytest.fixture
def adopted(monkeypatch):
    spans, renumber = [], Span.renumber
    monkeypatch.setattr(whole_files, "CHUNK_BYTES", 60_000)
    monkeypatch.setattr(Span, "renumber", lambda span, *rest: spans.append(span.events) or renumber(span, *rest))
    return spans


def outcome(trace, output, jobs):
    analysis = Analysis(*find_captures(trace), output=output, jobs=jobs)
    return list(analysis), Results(analysis.folder).contents()


def same_on_any_cores(data, folder):
    (trace := folder / "trace_view.json").write_bytes(data)
    steps, files = outcome(trace, folder / "one", 1)
    assert outcome(trace, folder / "three", 3) == (steps, files)
    assert steps
    return json.loads(files["manifest.json"])


@pytest.mark.parametrize("pattern", TRACES)
def test_real_traces(pattern, captures, tmp_path, adopted):
    manifest = same_on_any_cores(json.dumps(load(min(captures.glob(pattern)))).encode(), tmp_path)
    assert sum(adopted) > 0.8 * sum(manifest["records"].values())


def test_damage_is_named_at_the_same_places(captures, tmp_path, adopted):
    data, chance = bytearray(next(captures.glob(TRACES[0])).read_bytes()), random.Random(3)
    for _ in range(8):
        at = chance.randrange(1000, len(data) - 1000)
        data[at : at + 40] = chance.randbytes(40)
    assert same_on_any_cores(bytes(data[:-500]), tmp_path)["problems"]
    assert adopted


def test_what_only_looks_like_events_is_not_taken_for_them(captures, tmp_path, adopted):
    events = load(next(captures.glob(TRACES[0])))
    decoy = next(event for event in events if "Task Type" in event.get("args", ()))
    events.insert(len(events) // 2, {"ph": "i", "name": "note", "args": {"quoted": [decoy] * 2000}})
    trace = {"before": [decoy] * 1000, "traceEvents": events, "after": [decoy] * 1000}
    assert sum(same_on_any_cores(json.dumps(trace).encode(), tmp_path)["records"].values()) == len(events)
    assert adopted
