"""One flipped bit in a time, or a run of missing device records, never gives a wrong step that is called complete."""

import random

import pytest

from support.exported_job import FORMATS, ON_DEVICE, STEP_NS, TABLES, WITH_LAUNCHES, exported, job

FIGURES = "duration_ns", "compute_ns", "communication_ns", "bubble_ns", "free_ns"
CASES = 40


def wrong_steps(steps, truth, damaged):
    """Those that are far from the damage and not exact, or are called complete and more than 5% off."""
    wrong = list(steps.keys() - truth.keys())
    for number, true in truth.items():
        step = steps.get(number)
        if min(abs(number - each) for each in damaged) > 1:
            is_right = step and all(getattr(step, name) == getattr(true, name) for name in (*FIGURES, "complete"))
        elif step is None or not step.complete:
            is_right = step is not None and step.duration_ns < 3 * STEP_NS
        else:
            is_right = all(abs(getattr(step, name) - getattr(true, name)) <= 0.05 * STEP_NS for name in FIGURES)
        wrong += [] if is_right else [step or number]
    return wrong


def cannot_be_known(file_format, records, record, field, bit):
    """The cases in which the changed file is what a real job could have written."""
    if 2**bit > 10**9 * (3600 if file_format in TABLES else 1):
        return False
    # No record comes after the last of a kind, or before the first, to contradict it.
    own = [each for each in records if each.kind == record.kind]
    if record is own[-1] or (record is own[0] and field == "start"):
        return True
    # A device may pause between two iterations, so one that is cut short is possible.
    return file_format == "op_summary" and record.kind == "mark" and 2**bit < STEP_NS


@pytest.mark.parametrize("file_format", FORMATS)
def test_one_flipped_bit_harms_only_its_own_step(file_format, tmp_path):
    truth, _ = exported(file_format, job(), tmp_path)
    assert [step.complete for step in truth.values()] == [True] * 6
    choose = random.Random(12)
    kinds = [*ON_DEVICE, "mark", *(["launch", "op"] if file_format in WITH_LAUNCHES else [])]
    for _ in range(CASES):
        records, kind = job(), choose.choice(kinds)
        record = choose.choice([each for each in records if each.kind == kind])
        # Most of a time's bits are too low to matter or too high to miss.
        field, bit = choose.choice(["start", "duration"]), choose.choice([*range(63), *range(18, 36), *range(18, 28)])
        if cannot_be_known(file_format, records, record, field, bit):
            continue
        setattr(record, field, getattr(record, field) ^ 1 << bit)
        steps, manifest = exported(file_format, records, tmp_path)
        assert wrong_steps(steps, truth, [record.step]) == [], (record, field, bit)
        assert manifest.problems or all(step.complete for step in steps.values()), (record, field, bit)


@pytest.mark.parametrize("file_format", WITH_LAUNCHES)
def test_a_run_of_missing_device_records_harms_only_its_own_steps(file_format, tmp_path):
    """A table has no launches, so it cannot show that some of a step's rows are missing."""
    truth, _ = exported(file_format, job(), tmp_path)
    choose = random.Random(12)
    for _ in range(CASES // 2):
        records = job()
        on_device = [each for each in records if each.kind in ON_DEVICE]
        first = choose.randrange(len(on_device))
        removed = on_device[first : first + choose.choice([1, 2, 5, 20, 80, 200])]
        links = {each.link for each in removed}
        kept = [each for each in records if not (each.kind in ON_DEVICE and each.link in links)]
        steps, _ = exported(file_format, kept, tmp_path)
        assert wrong_steps(steps, truth, {each.step for each in removed}) == [], (first, len(removed))
