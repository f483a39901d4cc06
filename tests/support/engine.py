"""Drives the engine without the daemon."""

import io
from collections import defaultdict

from stepwatch.stream.engine import Engine, Settings
from stepwatch.stream.results import Finished
from stepwatch.stream.simulator import TrueStep, Write, simulate

FIGURES = "step start_ns duration_ns compute_ns communication_ns bubble_ns free_ns overlapped_ns preparing_ns kernels"


def figures(steps):
    return [{name: getattr(step, name) for name in FIGURES.split()} for step in steps]


def steps_in(progress):
    return [found.step for found in progress if isinstance(found, Finished)]


def one_pass(files, **settings):
    engine = Engine(io.BytesIO, Settings(**settings))
    for name, data in files.items():
        engine.feed(name, data)
    return engine, steps_in(engine.finish())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def simulated(job, rank=0):
    """One rank's first window: its writes, with paths inside the capture, and its true steps."""
    items = list(simulate(job))
    capture = next(item.capture for item in items if isinstance(item, TrueStep) and item.rank == rank)
    writes = [
        Write(item.at_ns, item.path.removeprefix(f"{capture}/"), item.data)
        for item in items
        if isinstance(item, Write) and item.path.startswith(f"{capture}/")
    ]
    return writes, [item for item in items if isinstance(item, TrueStep) and item.capture == capture]


def files_of(writes):
    files = defaultdict(bytes)
    for write in writes:
        files[write.path] += write.data
    return dict(files)
