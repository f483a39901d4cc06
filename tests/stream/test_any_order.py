"""However the bytes are cut and the files are ordered, the steps and final files are those of one pass."""

import io
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.stream.engine import Engine, Settings
from stepwatch.stream.simulator import Job
from support.engine import figures, files_in, files_of, final_files, one_pass, simulated, steps_in
from support.jobs import MODES

randoms = st.randoms(use_true_random=True)


@cache
def capture_of(mode):
    return files_of(simulated(replace(MODES[mode], slice_bytes=8192, run_ahead=2))[0])


def shuffled(files, random):
    """Pieces of every size, each file's in order."""
    pieces = {}
    for name, data in files.items():
        cuts = sorted(random.randrange(len(data) + 1) for _ in range(random.choice((0, 1, 5))))
        pieces[name] = [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]
    turns = [name for name, own in pieces.items() for _ in own]
    random.shuffle(turns)
    return [(name, pieces[name].pop(0)) for name in turns]


def assert_as_one_pass(files, random, seconds, **options):
    """The pieces land within `seconds`. Returns whether the engine asked to be fed again."""
    whole, expected = one_pass(files, **options)
    engine, steps, pieces = Engine(io.BytesIO, Settings(**options)), [], shuffled(files, random)
    for place, piece in enumerate(pieces):
        engine.feed(*piece)
        if random.random() < 0.2:
            steps += steps_in(engine.poll(seconds * place / len(pieces)))
    steps += steps_in(engine.poll(seconds)) + steps_in(engine.poll(seconds + 1)) + steps_in(engine.finish())
    if not engine.stale:
        assert steps == expected
        assert final_files(engine) == final_files(whole)
        assert engine.store.problems.listed() == whole.store.problems.listed()
    return engine.stale


@given(st.sampled_from(list(MODES)), randoms)
@settings(max_examples=60)
def test_simulated_files_that_land_together(mode, random):
    assert not assert_as_one_pass(capture_of(mode), random, seconds=0.2)


@given(st.sampled_from(list(MODES)), randoms, st.sampled_from([2, 10, 100]))
@settings(max_examples=100)
def test_files_that_land_far_apart_give_the_same_or_a_second_reading(mode, random, seconds):
    assert_as_one_pass(capture_of(mode), random, seconds)


@pytest.mark.parametrize(
    "pattern", ["qwen*/PROF_*", "addcmul*/PROF_*", "ms-cpu-2.10.0-pynative/*_ms", "ms-cpu-2.5*/*_ms"]
)
@given(random=randoms)
@settings(max_examples=5)
def test_real_files(captures, pattern, random):
    assert not assert_as_one_pass(files_in(min(captures.glob(pattern))), random, seconds=0.2, counter_mhz=2445.41)


@pytest.mark.parametrize("framework", ["mindspore", "torch"])
def test_one_byte_at_a_time(framework):
    files = files_of(simulated(Job(framework=framework, stages=1, replicas=1, microbatches=1, steps=1))[0])
    engine, steps = Engine(io.BytesIO), []
    for name, data in sorted(files.items(), key=lambda file: "FRAMEWORK" in file[0] or "/data/" in file[0]):
        for place in range(min(len(data), 300)):
            engine.feed(name, data[place : place + 1])
            steps += steps_in(engine.poll())
        engine.feed(name, data[300:])
    assert steps + steps_in(engine.finish()) == one_pass(files)[1]


@given(
    st.builds(
        Job,
        stages=st.integers(1, 3),
        replicas=st.integers(1, 2),
        microbatches=st.integers(1, 4),
        kernel_ns=st.sampled_from([3_000, 50_000, 2_000_000]),
        framework=st.sampled_from(["mindspore", "torch"]),
        collectives=st.sampled_from(["ffts", "tasks", "aicpu", "mc2"]),
        run_ahead=st.integers(0, 2),
        skew_ns=st.sampled_from([0, 0, 41_000, -41_000, 5_000_000]),
        fault_every=st.integers(0, 3),
        seed=st.integers(0, 1000),
    )
)
@settings(max_examples=60)
def test_phases_add_up_exactly(job):
    writes, truth = simulated(job, rank=job.ranks - 1)
    _, steps = one_pass(files_of(writes))
    assert [(step.step, step.kernels) for step in steps] == [(step.step, step.kernels) for step in truth]
    for step in steps:
        assert min(step.phases().values()) >= 0
        assert sum(step.phases().values()) == step.duration_ns
    if not job.skew_ns:
        assert figures(steps) == figures(truth)
