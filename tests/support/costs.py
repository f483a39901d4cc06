"""Simulated jobs whose program is changed in one place, for `diff` and the advice."""

from dataclasses import replace
from unittest.mock import patch

from stepwatch.stream.simulator import _program

from .files import write_job


def write_changed_job(root, job, change):
    """`change` takes each op of the program, and gives the fields to replace in it. Returns the true steps."""
    step = _program._Builder.step
    with patch.object(_program._Builder, "step", lambda self: (replace(op, **change(op)) for op in step(self))):
        return write_job(root, job)


def slower(name, factor):
    return lambda op: {"weight": op.weight * factor} if op.name == name else {}
