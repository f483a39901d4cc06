"""AI Core counters: real captures against the vendor's op_summary, and every metric group against msprof."""

import json
import math
import struct
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from stepwatch.stream.columns import table
from stepwatch.stream.columns.rows import NEVER, NO_TIME, TaskFlag, flagged, pick
from stepwatch.stream.simulator import Job
from support.commands import Results, read_csv
from support.communication import finished, records_in
from support.engine import files_in, files_of, simulated
from support.files import write_files
from support.vendor import msprof_export

PIPE = "8,a,9,b,c,d,54,55"
SHARED = {
    "PipeUtilization": PIPE,
    "ArithmeticUtilization": "49,4a,4b,4c,4d,4e,4f",
    "Memory": "15,16,31,32,f,10,12,13",
    "MemoryL0": "1b,1c,21,22,27,28,29,2a",
    "MemoryUB": "10,13,37,38,3d,3e,43,44",
    "ResourceConflictRatio": "64,65,66",
}
L2 = {"L2Cache": "500,502,504,506,508,50a"}
CUSTOM = {"Custom:0x8,0x49": "8,49"}
EVENTS = {
    "910b": SHARED
    | L2
    | {"PipeUtilizationExct": "416,417,9,302,c,303,54,55", "MemoryAccess": "32,3d,3e,206,20c,50c,50d,50e"},
    "910a": SHARED | CUSTOM,
    "310p": {"ArithmeticUtilization": SHARED["ArithmeticUtilization"]},
    "310b": SHARED
    | L2
    | {
        "PipelineExecuteUtilization": "12c,49,4a,9,302,c,d,303",
        "Memory": "15,16,31,32,12,13",
        "MemoryUB": "37,38,1a5,1a6,17f,180,191",
    },
    "950": {
        "PipeUtilization": "501,301,1,701,202,203,34,35,714",
        "ArithmeticUtilization": "323,324",
        "Memory": "400,401,56f,571,570,572,707,709",
        "MemoryL0": "304,703,306,705,712,30a,308",
        "MemoryUB": "3,5,70c,206,204,571,572",
        "ResourceConflictRatio": "540,556,502,528",
        "L2Cache": "424,425,426,42a,42b,42c",
    },
}
JOB = Job(level=1, framework="none", marks="none", steps=2, stages=1, replicas=1)
# The simulator's chip, and the platform_version that makes it another.
CHIPS = {"910b": ("910b", "5"), "910a": ("910a", "1"), "310p": ("910a", "4"), "310b": ("910b-narrow", "7")}
CHIPS["950"] = "950", "15"
MAGIC = 0x6BD3
KERNEL_MIX_AIC = 108


def counted(chip="910b", group="PipeUtilizationExct", job=JOB):
    """A simulated capture, with random counts for each task that its log has on a core."""
    simulated_chip, platform = CHIPS[chip]
    files, random = files_of(simulated(replace(job, chip=simulated_chip))[0]), Random(3)
    vector_group = "PipeUtilization" if group == "PipeUtilizationExct" else group
    for name in [name for name in files if name.endswith(("sample.json", "info.json", "info.json.0"))]:
        content = json.loads(files[name]) | {"platform_version": platform}
        for core, own in (("ai_core", group), ("aiv", vector_group)) if "sample" in name else ():
            events = ",".join(f"0x{event}" for event in EVENTS[chip][own].split(","))
            content |= {f"{core}_metrics": own, f"{core}_profiling_events": events}
            content |= {f"{core}_profiling": "on", f"{core}_profiling_mode": "task-based"}
        files[name] = json.dumps(content).encode()
        files[f"{name}.done"] = b"filesize:%d\n" % len(files[name])

    def counts(number=8):
        return [random.randrange(1000, 90_000) for _ in range(number)]

    def cycles():
        return random.randrange(10**5, 10**6)

    def ffts(kind, log, mode, subtask=0):
        head = struct.pack("<HH4s8xBxHH10xQ8x", kind, MAGIC, log[4:8], subtask, 0, mode, cycles())
        return head + struct.pack("<8Q", *counts()) + 2 * log[8:16]

    def v6(log, flags, core):
        end = int.from_bytes(log[8:16], "little")
        head = struct.pack("<HH4sQxB2xB11x", 42, MAGIC, log[4:8], cycles(), flags, core)
        return head + struct.pack("<12Q", *counts(10), end - random.randrange(500, 900), end)

    tracks = b"".join(data for name, data in files.items() if name.endswith("task_track.slice_0"))
    records = []
    mixed = {bytes(track[28:32]) for track in records_in(tracks, 64) if track[32] == KERNEL_MIX_AIC and chip == "950"}
    log_name = next(name for name in files if name.endswith(("stars_soc.data.0.slice_0", "hwts.data.0.slice_0")))
    for log in map(bytes, records_in(files[log_name], 32 if chip == "950" else 64)):
        kind, entry = log[0] & 63, log[1] >> 2
        if simulated_chip == "910a":
            if log[0] & 7 == 1:
                head = struct.pack("<HH2x2s8xQ8x", len(records) % 16 << 4, MAGIC, log[6:8], cycles())
                records.append(head + struct.pack("<8Q", *counts()) + log[16:20].ljust(32, b"\0"))
        elif kind == 35 and log[16] == 6:
            mixed.add(log[4:8])
            lead = random.choice((6, 7))
            records += [ffts(41, log, 4 << 13 | (lead == 6), lead) for _ in range(48 * (chip == "910b"))]
            records.append(ffts(40, log, 4 << 13, lead))
        elif kind == 1 and entry == 0 and chip == "950":
            core, is_mix = random.randrange(2), log[4:8] in mixed
            records += [v6(log, 1 | 2 * is_mix, core), *[v6(log, 2, 1 - core)] * is_mix]
        elif kind == 1 and entry == 0 and log[4:8] not in mixed:
            records.append(ffts(40, log, random.randrange(2) << 13))
    name = log_name.replace("hwts", "aicore").replace("stars_soc", "ffts_profile")
    files[name] = b"".join(records)
    return files | {f"{name}.done": b"filesize:%d\n" % len(files[name])}, name


def read(files, task_ids=None):
    engine = finished(files)
    (timeline,) = engine.store.devices.values()
    tasks = timeline.tasks.starting(NO_TIME, NEVER)
    kernels = pick(tasks, flagged(tasks, TaskFlag.KERNEL))
    values = timeline.counters.of(kernels if task_ids is None else pick(kernels, np.isin(kernels["task"], task_ids)))
    return dict(zip(timeline.counters.names, values.T, strict=True)), engine.store.problems.listed()


def counters_in(rows):
    rows = sorted(rows, key=lambda row: row["Task Start Time(us)"])
    names = list(rows[0])[list(rows[0]).index("aicore_time(us)") :]
    return {name: np.array([math.nan if row[name] == "N/A" else float(row[name]) for row in rows]) for name in names}


def assert_same(ours, theirs, tolerance=0.0):
    assert list(ours) == list(theirs)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", ["eye-910b-level1", "addcmul-310b-level1"])
def test_real_counters_equal_the_vendors(name, captures):
    ours, problems = read(files_in(next((captures / name).glob("PROF_*"))))
    assert not problems
    for path in (paths := list((captures / name).glob("expected/*/op_summary.csv"))):
        assert_same(ours, counters_in(read_csv(path)))
    assert len(paths) == 2


@pytest.mark.parametrize(("chip", "group"), [(chip, group) for chip, groups in EVENTS.items() for group in groups])
def test_msprof_agrees_on_each_metric_group(chip, group, tmp_path):
    files, _ = counted(chip, group)
    rows = msprof_export(write_files(tmp_path / "PROF_1", files)).tables["op_summary"]
    # Where msprof has only its Python path, it loses the mix kernels.
    ours, _ = read(files, [int(row["Task ID"]) for row in rows] if chip == "310b" else None)
    assert_same(ours, counters_in(rows), tolerance=0.0011)


@pytest.mark.parametrize("graph", ["static", "captured"])
def test_msprof_agrees_on_each_replay_of_a_graph(graph, tmp_path):
    files, _ = counted(job=replace(JOB, graph=graph, steps=3))
    rows = msprof_export(write_files(tmp_path / "PROF_1", files)).tables["op_summary"]
    assert_same(read(files)[0], counters_in(rows), tolerance=0.0011)


def test_msprof_agrees_when_the_frequency_changes(tmp_path):
    files, name = counted()
    steady, _ = read(files)
    middle = records_in(files[name], 128)[len(files[name]) // 256][120:]
    changes = name.replace("ffts_profile", "lpmFreqConv")
    files[changes] = struct.pack("<I4xQI4x8sI", 2, 1, 1500, bytes(middle), 800).ljust(888, b"\0")
    files[f"{changes}.done"] = b"filesize:888\n"
    ours, _ = read(files)
    assert_same(ours, counters_in(msprof_export(write_files(tmp_path / "PROF_1", files)).tables["op_summary"]), 0.0011)
    busy = steady["aiv_time(us)"] > 0
    assert set((ours["aiv_time(us)"][busy] / steady["aiv_time(us)"][busy]).round(2)) == {1800 / 1500, 1800 / 800}


@pytest.mark.parametrize("chip", ["910b", "910a", "950"])
def test_records_may_straddle_slices_and_batches(chip, monkeypatch):
    files, name = counted(chip, "PipeUtilization", replace(JOB, graph="static"))
    expected, _ = read(files)
    data = files.pop(name)
    files |= {f"{name[:-1]}{at // 333}": data[at : at + 333] for at in range(0, len(data), 333)}
    monkeypatch.setattr(table, "BLOCK_ROWS", 8)
    ours, problems = read(files)
    assert not problems
    assert_same(ours, expected)
    assert np.isfinite(ours["aicore_time(us)"]).mean() > 0.9


@pytest.mark.parametrize("chip", ["910b", "910a"])
def test_task_ids_may_wrap(chip):
    jobs = (replace(JOB, first_task_id=first, flips=False) for first in (0, 65_520))
    assert_same(*(read(counted(chip, "Memory", job)[0])[0] for job in jobs))


@pytest.mark.parametrize(
    ("edit", "damage"),
    [
        (lambda data: data[:-50], "torn_tail"),
        (lambda data: data[:2] + b"xx" + data[4:], "bad_magic"),
        (lambda data: data[:120] + b"\xff" * 8 + data[128:], "bad_time"),
        (lambda data: data[:17] + b"\x04" + data[18:], None),
    ],
    ids=["torn", "magic", "time", "overflow"],
)
def test_a_bad_record_costs_one_kernel_its_counters(edit, damage):
    files, name = counted()
    expected, _ = read(files)
    ours, problems = read(files | {name: edit(files[name])})
    assert [(problem.file, problem.damage) for problem in problems] == [(name, damage)] * bool(damage)
    known = ~np.isnan(ours["aic_total_cycles"])
    assert known.sum() == np.isfinite(expected["aic_total_cycles"]).sum() - 1
    assert_same(*({column: values[known] for column, values in each.items()} for each in (ours, expected)))


def test_what_was_not_recorded_is_absent_and_not_zero():
    files, name = counted()
    without_blocks = b"".join(record for record in records_in(files[name], 128) if record[0] == 40)
    whole, ours = read(files)[0], read(files | {name: without_blocks})[0]
    mix = (whole["aic_total_cycles"] > 0) & (whole["aiv_total_cycles"] > 0)
    assert mix.any()
    assert (np.isnan(ours["aic_total_cycles"][mix]) != np.isnan(ours["aiv_total_cycles"][mix])).all()
    # Level0 has no block counts, without which cycles are no time.
    level0, _ = read(counted(job=replace(JOB, level=0))[0])
    assert np.array_equal(level0["aiv_vec_ratio"], whole["aiv_vec_ratio"], equal_nan=True)
    assert np.isnan(level0["aiv_time(us)"][whole["aiv_time(us)"] > 0]).all()


def test_counters_of_level0_are_in_kernel_details(tmp_path):
    files, _ = counted(job=replace(JOB, level=0))
    rows = Results.of(write_files(tmp_path / "raw/PROF_1", files), tmp_path / "out").table("kernel_details")
    known, _ = read(files)
    assert list(rows[0])[-len(known) :] == list(known)
    ratios = [float(row["aiv_vec_ratio"].replace("N/A", "nan")) for row in rows]
    assert np.array_equal(ratios, known["aiv_vec_ratio"], equal_nan=True)
    assert {(row["Type"], row["aiv_time(us)"]) for row in rows if row["aiv_vec_ratio"] != "N/A"} == {("N/A", "0.0")}
    # The table, read as an export, gives itself again.
    (table_path,) = tmp_path.glob("out/*/*/*/kernel_details.csv")
    write_files(tmp_path / "export", {"kernel_details.csv": table_path.read_bytes()})
    again = Results.of(tmp_path / "export", tmp_path / "again").table("kernel_details")
    assert [[row[name] for name in known] for row in again] == [[row[name] for name in known] for row in rows]


def test_an_unknown_group_is_reported():
    files, _ = counted()
    sample = next(name for name in files if name.endswith("device_0/sample.json"))
    ours, problems = read(files | {sample: files[sample].replace(b"PipeUtilizationExct", b"Novel")})
    assert ours == {}
    assert [(problem.file, "'Novel'" in problem.cause) for problem in problems] == [(sample, True)]


def test_kernel_details_has_the_counters(captures, tmp_path):
    (row,) = Results.of(next(captures.glob("eye-910b-level1/PROF_*")), tmp_path).table("kernel_details")
    expected = counters_in(read_csv(captures / "eye-910b-level1/expected/original/op_summary.csv"))
    assert {name: float(row[name]) for name in expected} == {name: values[0] for name, values in expected.items()}
