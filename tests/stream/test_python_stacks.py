"""torch_npu's Python stack records."""

import random

import pytest

from stepwatch.stream.columns.rows import OpKind
from stepwatch.stream.simulator import Job
from stepwatch.stream.store.problems import Damage
from support.commands import Results
from support.engine import fed, files_in, one_pass
from support.files import torch_range, write_files
from support.jobs import write_rank
from support.memory import C_CALL, C_RETURN, CALL, CLOCK, RETURN, START_NS, stack_files, ticks
from support.vendor import ns, vendor_results

BASE = CLOCK | {"FRAMEWORK/torch.op_range": torch_range("aten::add", ticks(1), ticks(2))}
EDGES = [
    (ticks(us), *rest)
    for us, *rest in [
        (5, 1, RETURN, ""),  # from a frame that began before recording
        (10, 1, CALL, "train.py(3): main"),
        (20, 1, CALL, "Linear######9f"),
        (21, 2, CALL, "loader.py(8): fetch"),
        (22, 1, C_CALL, "<built-in function linear>"),
        (24, 2, RETURN, ""),
        (25, 1, C_RETURN, ""),
        (30, 1, RETURN, ""),
        (40, 1, CALL, "Linear######1a"),
        (45, 1, RETURN, ""),
        (50, 1, CALL, "Linear######9f"),
        (60, 1, RETURN, ""),
    ]
]
FRAMES = [
    (10, 60, 1, "train.py(3): main"),
    (20, 30, 1, "nn.Module: Linear_0"),
    (21, 24, 2, "loader.py(8): fetch"),
    (22, 25, 1, "<built-in function linear>"),
    (40, 45, 1, "nn.Module: Linear_1"),
    (50, 60, 1, "nn.Module: Linear_0"),
]


def frames_of(engine):
    store = engine.store
    rows = [row for batch in store.frames.in_order() for row in batch]
    assert all(row["kind"] == OpKind.FRAME for row in rows)
    return [
        (*((int(row[edge]) - START_NS) / 1000 for edge in ("start", "end")), row["thread"], store.strings[row["name"]])
        for row in rows
    ]


def program(count, threads, seed=0):
    """Calls and returns, and the frames that they make. Every call returns."""
    choice, stacks, edges, frames = random.Random(seed), {thread: [] for thread in threads}, [], []
    while len(edges) < count or any(stacks.values()):
        thread, us = choice.choice(threads), len(edges) + 1
        if len(edges) < count and (not stacks[thread] or choice.random() < 0.5):
            stacks[thread].append((us, name := f"model.py({choice.randrange(50)}): forward"))
            edges.append((ticks(us), thread, CALL, name))
        elif stacks[thread]:
            start, name = stacks[thread].pop()
            edges.append((ticks(us), thread, RETURN, ""))
            frames.append((start, us, thread, name))
    return edges, sorted(frames)


@pytest.mark.parametrize("layout", ["6.0", "6.0.rc3", "6.0.rc2"])
@pytest.mark.parametrize("cut", [1, 7, 10_000])
def test_calls_and_returns_become_frames_however_the_bytes_are_cut(layout, cut):
    engine = fed(BASE)
    for name, data in stack_files(EDGES, layout).items():
        for first in range(0, len(data), cut):
            engine.feed(name, data[first : first + cut])
            list(engine.poll(0))
    list(engine.finish())
    assert frames_of(engine) == FRAMES
    assert engine.store.problems.listed() == []


@pytest.mark.parametrize("layout", ["6.0", "6.0.rc2"])
def test_frames_stay_open_from_batch_to_batch(layout):
    edges, frames = program(60_000, threads=(1, 2, 3))
    assert frames_of(one_pass(BASE | stack_files(edges, layout))[0]) == frames


def test_damage_is_named_and_the_other_frames_are_kept():
    files = stack_files([*EDGES[:2], (2**63, 1, CALL, "lost"), *EDGES[2:]])
    calls = "FRAMEWORK/torch.python_tracer_func"
    engine, _ = one_pass(BASE | {calls: files[calls] + b"torn"})
    assert [frame[:3] for frame in frames_of(engine)] == [frame[:3] for frame in FRAMES]
    assert frames_of(engine)[0][3] == str(2**64 - 1 - 977)
    assert [(problem.file, problem.offset, problem.damage) for problem in engine.store.problems.listed()] == [
        (calls, 66, Damage.BAD_TIME),
        (calls, 429, Damage.TORN_TAIL),
        ("FRAMEWORK/torch.python_tracer_hash", 0, Damage.MISSING_FILE),
    ]


def test_the_trace_shows_them_as_torch_npu_does(tmp_path):
    capture, steps = write_rank(Job(stages=1, replicas=1, steps=2, framework="torch"), tmp_path / "run")
    clock = one_pass(files_in(capture))[0].store.clock
    shift = clock.anchor_ticks + clock.ticks_in(steps[0].start_ns - clock.anchor_ns) - ticks(0)
    edges = EDGES + [(time + 10_000, *rest) for time, *rest in program(400, threads=(3, 4))[0][:-5]]
    write_files(capture, stack_files([(time + shift, *rest) for time, *rest in edges]))
    theirs = vendor_results("torch", capture)["frames"]
    ours = [event for event in Results.of(capture, tmp_path / "out").events() if event.get("cat") == "python_function"]
    assert len(ours) > 200
    assert sorted((event["start_ns"], event["end_ns"], event["tid"], event["name"]) for event in ours) == sorted(
        (ns(event["ts"]), ns(event["ts"]) + ns(event["dur"]), event["tid"], event["name"]) for event in theirs
    )
