"""One made-up job, written in each format that a profiler exports, so that tests can damage any of its records."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

from stepwatch.daemon.analysis import Analysis, find_captures

US, MS = 1000, 10**6
START = 1_750_000_000 * 10**9
STEP_NS = 10 * MS
KERNELS, COLLECTIVES = 48, 24  # in each step
KERNEL_NS, COLLECTIVE_NS = 120 * US, 100 * US
ON_DEVICE = "kernel", "collective"
_TURN_NS = 136 * US


@dataclass
class Record:
    kind: str  # mark, op, launch, kernel or collective
    step: int
    name: str
    start: int
    duration: int
    link: int = 0


def job(steps=6):
    """Each step launches two kernels and then a collective, over and over. The device keeps up with the host."""
    records = []
    for step in range(1, steps + 1):
        start = START + (step - 1) * STEP_NS
        records.append(Record("mark", step, f"ProfilerStep#{step}", start, STEP_NS))
        for turn in range(KERNELS + COLLECTIVES):
            at, link = start + 20 * US + turn * _TURN_NS, step * 1000 + turn
            kind, name, duration = "kernel", ("MatMul", "Gelu")[turn % 3 == 1], KERNEL_NS
            if turn % 3 == 2:
                kind, name, duration = "collective", f"hcom_allReduce__123_{link}_1", COLLECTIVE_NS
            records.append(Record("op", step, "aten::op", at, 40 * US, link))
            records.append(Record("launch", step, name.partition("_1")[0], at + 10 * US, 10 * US, link))
            records.append(Record(kind, step, name, at + 30 * US, duration, link))
    return records


def record(records, kind, step, place=0):
    return [each for each in records if (each.kind, each.step) == (kind, step)][place]


def _us(ns):
    return f"{Decimal(ns) / 1000:.3f}"


def _slice(record, pid, tid, name=None, cat="", **args):
    times = {"ts": _us(record.start), "dur": record.duration / 1000}
    return {"ph": "X", "cat": cat, "name": name or record.name, "pid": pid, "tid": tid, **times, "args": args}


def kineto_events(records):
    def event(each):
        match each.kind:
            case "mark" | "op":
                return _slice(each, 9, 9, cat="user_annotation" if each.kind == "mark" else "cpu_op")
            case "launch":
                return _slice(each, 9, 9, "cudaLaunchKernel", "cuda_runtime", correlation=each.link)
            case "kernel":
                return _slice(each, 0, 7, cat="kernel", correlation=each.link)
        return _slice(each, 0, 20, "ncclDevKernel_AllReduce_Sum", "kernel", correlation=each.link)

    return list(map(event, records))


def ascend_events(records, arrows=False):
    """With `arrows` it is a trace of Level0, which has those in place of the launch calls."""
    processes = {1: "Python", 2048: "CANN", 2080: "Ascend Hardware", 2112: "Communication"}
    events = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": n}} for pid, n in processes.items()]
    for each in records:
        if each.kind in ("mark", "op"):
            events.append(_slice(each, 1, 5, cat="cpu_op"))
            continue
        if each.kind == "launch":
            event = _slice(each, 2048, 5, "Node@launch", item_id=each.name, connection_id=each.link)
        elif each.kind == "kernel":
            event = _slice(each, 2080, 2, connection_id=each.link, **{"Task Type": "AI_CORE", "Task Id": each.link})
        else:
            event = _slice(each, 2112, 0, connection_id=each.link, count=8)
        if arrows:
            arrow = {"ph": "s" if each.kind == "launch" else "f", "cat": "HostToDevice", "id": each.link << 32}
            events.append(arrow | {key: event[key] for key in ("pid", "tid", "ts")})
        if not (arrows and each.kind == "launch"):
            events.append(event)
    return events


def _write_kineto(records, folder):
    (folder / "host.pt.trace.json").write_text(json.dumps({"traceEvents": kineto_events(records)}))


def _write_trace_view(records, folder):
    (folder / "trace_view.json").write_text(json.dumps(ascend_events(records)))


def _write_arrows(records, folder):
    (folder / "trace_view.json").write_text(json.dumps(ascend_events(records, arrows=True)))


def _session_end(records):
    ops = sorted(each.start for each in records if each.kind == "op")
    return ops[-2] + MS  # the last may have been damaged


def _write_database(records, folder):
    ids = {}

    def text(value):
        return ids.setdefault(value, len(ids))

    def rows(kinds, *columns):
        own = (each for each in records if each.kind in kinds)
        return [(e.start, min(e.start + e.duration, 2**63 - 1), *(column(e) for column in columns)) for e in own]

    def link(each):
        return each.link

    def name(each):
        return text(each.name)

    def same(value):
        return lambda _: value

    times = "startNs, endNs"
    tables = {
        f"PYTORCH_API ({times}, globalTid, name)": rows(("mark", "op"), same(5), name),
        f"CANN_API ({times}, globalTid, connectionId, type, name)": rows(
            ["launch"], same(5), link, same(10_000), same(text("launch"))
        ),
        f"TASK ({times}, deviceId, connectionId, globalTaskId, taskId, streamId, taskType)": rows(
            ["kernel"], same(0), link, link, link, same(2), same(text("KERNEL_AICORE"))
        ),
        "COMPUTE_TASK_INFO (globalTaskId, name)": [row[2:] for row in rows(["kernel"], link, name)],
        f"COMMUNICATION_OP ({times}, connectionId, opName, groupName)": rows(
            ["collective"], link, name, same(text("9123"))
        ),
        "SESSION_TIME_INFO (startTimeNs, endTimeNs)": [(START - MS, _session_end(records))],
        "STRING_IDS (value, id INTEGER PRIMARY KEY)": list(ids.items()),
    }
    with closing(sqlite3.connect(folder / "ascend_pytorch_profiler.db")) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        for table, values in tables.items():
            database.execute(f"CREATE TABLE {table}")
            database.executemany(f"INSERT INTO {table.split()[0]} VALUES (?{', ?' * table.count(',')})", values)


def _kernel_rows(records):
    for each in records:
        if each.kind in ON_DEVICE:
            core, stream = ("AI_CORE", 2) if each.kind == "kernel" else ("HCCL", "N/A")
            yield each.step, f"{stream},{each.name},{core},{_us(each.start)}\t,{_us(each.duration)}\n"


def _write_kernel_details(records, folder):
    header = "Step Id,Stream ID,Name,Accelerator Core,Start Time(us),Duration(us)\n"
    (folder / "kernel_details.csv").write_text(header + "".join(f"{n},{row}" for n, row in _kernel_rows(records)))


def _write_op_summary(records, folder):
    header = "Stream ID,Op Name,Task Type,Task Start Time(us),Task Duration(us)\n"
    (folder / "op_summary_1.csv").write_text(header + "".join(row for _, row in _kernel_rows(records)))
    steps = (f"{e.step},{_us(e.start + e.duration)},{_us(e.duration)}\n" for e in records if e.kind == "mark")
    (folder / "step_trace_1.csv").write_text("Iteration ID,Iteration End(us),Iteration Time(us)\n" + "".join(steps))


WITH_LAUNCHES = {
    "kineto": _write_kineto,
    "trace_view": _write_trace_view,
    "arrows": _write_arrows,
    "database": _write_database,
}
TABLES = {"kernel_details": _write_kernel_details, "op_summary": _write_op_summary}
FORMATS = WITH_LAUNCHES | TABLES


def write(file_format, records, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        old.unlink()
    FORMATS[file_format](records, folder)
    return folder


def read(folder):
    """The steps of the one capture there, by number, and its manifest."""
    (source,) = find_captures(folder)
    analysis = Analysis(source)
    steps = {step.step: step for step in analysis}
    return steps, analysis.manifest


def exported(file_format, records, folder):
    return read(write(file_format, records, folder))
