"""Small captures, ways to damage them, and a run of one to its final files. `tests/soak/fuzz.py` drives them."""

import gzip
import json
import os
import re
import sqlite3
import struct
import tempfile
from collections import defaultdict
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from random import Random

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.daemon.config import Config
from stepwatch.stream.engine import is_stream
from stepwatch.stream.formats.framework import reader as framework
from stepwatch.stream.formats.msprof import reader as msprof
from stepwatch.stream.formats.registry import file_format_of
from stepwatch.stream.simulator import LAYOUTS, Job
from support import legacy, memory
from support.engine import files_of, final_files, one_pass, simulated
from support.exports import KERNELS, trace_events
from support.files import torch_range, write_files

_FAMILIES = {
    "framework": "op_range op_mark gc_record cpu_ops memory_usage memory_totals python_stack record_shapes",
    "cann": "stars_soc hwts ts_track hash_dic type_info_dic api_event task_track task_track_v2 node_basic_info "
    "hccl_op_info capture_stream_info expand_stream_spec tensor_info context_id_info hccl_info capture_op_info "
    "mc2_comm_info msproftx ai_core_counters aicpu npu_mem npu_module_mem_data task_memory_info control",
    "legacy": "gpu start_time step_ops host_info task_desc training_trace hwts_log ai_cpu minddata device_queue "
    "mindspore_tables",
    "traces": "trace_view msprof_json",
    "tables": "summaries step_trace_time operator_memory memory_record npu_module_mem kernel_details op_summary "
    "step_trace msprof_operator_memory msprof_memory_record msprof_npu_module_mem",
    "databases": "profiler_db msprof_db",
}
FAMILIES = {family: formats.split() for family, formats in _FAMILIES.items()}
SEED_BYTES = 48 << 10  # real files are cut to this, for the sake of many cases
DATABASE_ROWS = 150

_NUMBER = re.compile(rb"-?[0-9]+(?:\.[0-9]+)?")
_STRING = re.compile(rb'"[^"\n]{0,80}"')
_EDGES = [0, 1, -1, *(2**bits + by for bits in (7, 8, 15, 16, 31, 32, 53, 62, 63, 64) for by in (-1, 0)), -(2**63)]
_ODD_NUMBERS = [
    *map(str, _EDGES),
    "",
    "nan",
    "inf",
    "-inf",
    "1e308",
    "1e-320",
    "1e18",
    "0.5",
    "9" * 5000,
    "²",
    "\u0663",
]
_ODD_JSON = [
    "null",
    "true",
    "[]",
    "{}",
    '""',
    "1.5",
    "-1",
    '"\\ud800"',
    '"\\u0000"',
    "[[1], {}]",
    "[" * 900 + "]" * 900,
]
_ODD_CELLS = [None, "", "x", b"\xff", 0.5, 1e300, -1e300, *(edge for edge in _EDGES if edge < 2**63)]
_MSPROF_TABLES = {
    "step_trace_1.csv": "Device_id,Iteration ID,Iteration End(us),Iteration Time(us),Model ID\n"
    "0,1,1750000000000040.0,40.0,2\n0,2,1750000000000130.0,85.5,2\n",
    "operator_memory_0_1.csv": "Device_id,Name,Size(KB),Allocation Time(us),Duration(us),"
    "Allocation Total Allocated(KB)\n"
    "0,Add,2.5,1750000000000010.0,20.0,64.0\n0,Mul,1.0,1750000000000020.0,0,65.0\n",
    "npu_mem_1.csv": "Device_id,event,memory(KB),timestamp(us)\n"
    "0,APP,900,1750000000000010.0\n0,Device,4000,1750000000000020.0\n",
    "npu_module_mem_0_1.csv": "Device_id,Component,Timestamp(us),Total Reserved(KB),Device\n"
    "0,HCCL,1750000000000010.0,64.0,NPU:0\n0,GE,1750000000000020.0,8.0,NPU:0\n",
}


def formats_of(name):
    """Of the parsers that read this file."""
    found = {form.name} if (form := file_format_of(name)) else set()
    if file := framework.FILE.fullmatch(name):
        found.add(next((format for format in framework.FORMATS if file[format]), "control"))
    elif file := msprof.FILE.fullmatch(name):
        found.add("control" if file["control"] or file["done"] else file["log"] or msprof.format_of(file["kind"]))
    return found


def _simulated_seeds():
    def job(**choices):
        return files_of(simulated(Job(stages=2, replicas=2, microbatches=1, steps=2, level=1, **choices))[0])

    for name, layout in LAYOUTS.items():
        yield job(framework=layout.framework, layout=name, details=True, mstx=True)
    yield {name.replace("task_track.", "task_track_v2."): data for name, data in job(chip="950").items()}
    for chip in ("910b-narrow", "910a", "950"):
        yield job(chip=chip, slice_bytes=2048)
    for collectives in ("tasks", "aicpu", "mc2"):
        yield job(collectives=collectives, framework="torch")
    for graph in ("static", "captured"):
        yield job(graph=graph, marks="device")
    times = [memory.ticks(us) for us in range(1, 30)]
    blocks = [memory.Block(time, time // 100 % 3, 0xA0 + time // 300, 512, time, name="Add") for time in times]
    base = job()
    prof = next(name for name in base if "/device_" in name).rpartition("/device_")[0]
    start = int(re.search(rb"cntvct: *([0-9]+)", base[f"{prof}/host/host_start.log"])[1])
    yield job(graph="captured") | {
        f"{prof}/host/data/unaging.additional.capture_op_info.slice_0": b"".join(
            struct.pack("<HHIIIQ6I2Q16xII168x", 0x5A5A, 10000, 0, 1, 232, start, 0, 0, 2, task, 0, 8, 1, 2, 0, 1)
            for task in range(9)
        ),
        f"{prof}/device_0/data/npu_mem.data.0.slice_0": b"".join(memory.driver_sample(n, n % 2, n) for n in range(9)),
        f"{prof}/device_0/data/npu_module_mem.data.0.slice_0": memory.module_sample(3, start, 9) * 9,
        f"{prof}/host/data/aging.additional.task_memory_info.slice_0": b"".join(
            block._replace(time=start + place).ge(7) for place, block in enumerate(blocks)
        ),
    }
    edges = [(time, 1, place % 2, "" if place % 2 else "Linear######9f") for place, time in enumerate(times)]
    host = memory.CLOCK | {
        "FRAMEWORK/torch.op_range": torch_range("aten::add", times[0], times[-1]),
        "FRAMEWORK/torch.gc_record": b"".join(struct.pack("<3q", 1, time, time + 50) for time in times),
    }
    for layout in memory.TORCH_LAYOUTS:
        allocations = {memory.TORCH_MEMORY: b"".join(block.torch(layout) for block in blocks)}
        yield host | allocations | memory.stack_files(edges, layout)
    yield job() | {
        memory.MINDSPORE_MEMORY: b"".join(b._replace(time=memory.START_NS + b.time).mindspore() for b in blocks),
        memory.MINDSPORE_TOTALS: memory.mindspore_totals((memory.START_NS + n, n, 2 * n, n) for n in range(9)),
        "FRAMEWORK/mindspore.record_shapes": memory.tlv(1, memory.tlv(0, b"Add") + memory.tlv(1, b"2,3;3")) * 9,
        "FRAMEWORK/cpu_op_execute_timestamp_0.txt": b"Default/Add-op1;HostCpuOps;%d,0.5,7 \n" % memory.START_NS * 9,
    }
    yield {name: text.encode() for name, text in legacy.gpu_job().items()}
    starts = range(10**9, 10**9 + 30_000, 10_000)
    yield {
        "data/Framework.task_desc_info.0.slice_0": legacy.task_descriptions((1, 1, "Default/MatMul-op2")),
        "data/Framework.tensor_data_info.0.slice_0": legacy.tensor_data(1, 1, 2, 3),
        "data/hwts.log.data.45.dev.profiler_default_tag.0.slice_0": legacy.hwts(*((1, 1, t, t + 900) for t in starts)),
        "data/training_trace.46.dev.profiler_default_tag.0.slice_0": legacy.training_trace(
            *((tag, 1, time + place * 500) for time in starts for place, tag in enumerate((0, 1, 3, 4, 2, 255)))
        ),
    }
    exports = final_files(one_pass(job(framework="torch"))[0]) | final_files(one_pass(host | allocations)[0])
    exports |= {"trace_view.json": json.dumps(trace_events(3)).encode(), "op_summary_1.csv": KERNELS.encode()}
    exports |= {"msprof_1.json": exports["trace_view.json"], "msprof_1.db": small_database()}
    exports |= {name: text.encode() for name, text in _MSPROF_TABLES.items()}
    yield from (_export_seed(name, data) for name, data in exports.items() if file_format_of(name))


def small_database():
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(
            """
            CREATE TABLE STRING_IDS (id, value);
            INSERT INTO STRING_IDS VALUES (1, 'MatMul'), (2, 'KERNEL_AICORE'), (3, 'AI_CORE');
            CREATE TABLE TASK (startNs, endNs, deviceId, connectionId, globalTaskId, taskType, streamId, taskId);
            INSERT INTO TASK VALUES (1750000000000000000, 1750000000000090000, 0, 1, 1, 2, 1, 1);
            CREATE TABLE COMPUTE_TASK_INFO (name, globalTaskId, taskType, opType);
            INSERT INTO COMPUTE_TASK_INFO VALUES (1, 1, 3, 1);
            """
        )
        return database.serialize()


def _export_seed(name, data):
    """Alone, so that no richer form is read in its place."""
    companion = {} if file_format_of(name).makes_capture else {"kernel_details.csv": KERNELS.encode()}
    return {f"ASCEND_PROFILER_OUTPUT/{name}": data for name, data in (companion | {name: data}).items()}


def _real_seeds(root):
    for source in find_captures(root):
        paths = () if source.file else sorted(path for path in source.folder.rglob("*") if path.is_file())
        named = {str(path.relative_to(source.folder)): path for path in paths}
        raw = (name for name in named if is_stream(name) or ((form := file_format_of(name)) and _is_raw_or_old(form)))
        yield {name: _shortened(name, named[name].read_bytes()) for name in raw if not name.endswith(".done")}
    for path in sorted(root.rglob("*.*")):
        name = "trace_view.json" if "kineto" in path.parent.name and ".json" in path.name else path.name
        if (form := file_format_of(name := name.removesuffix(".gz"))) and not _is_raw_or_old(form):
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            yield _export_seed(name, _shortened(name, data))


def _is_raw_or_old(form):
    return form.is_raw or form.name in FAMILIES["legacy"]


def _shortened(name, data):
    if len(data) <= SEED_BYTES:
        return data
    if name.endswith(".db"):
        with closing(_opened(data)) as database:
            for table in set(_tables(database)) - {"STRING_IDS"}:
                database.execute(f'DELETE FROM "{table}" WHERE rowid NOT IN ({_first_rows(table)})')
            database.execute("VACUUM")
            return database.serialize()
    if formats_of(name) & set(FAMILIES["traces"]):
        trace, kinds = json.loads(data), defaultdict(list)
        events = trace["traceEvents"] if isinstance(trace, dict) else trace
        for event in events:
            kinds[event.get("ph"), event.get("pid"), event.get("cat"), *event.get("args") or ()].append(event)
        events[:] = [event for own in kinds.values() for event in own[:8]]
        return json.dumps(trace).encode()
    return data[: data.rfind(b"\n", 0, SEED_BYTES) + 1 if name.endswith((".csv", ".txt")) else SEED_BYTES]


def _first_rows(table):
    return f'SELECT rowid FROM "{table}" LIMIT {DATABASE_ROWS}'


def _opened(data):
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.deserialize(data[:18] + b"\1\1" + data[20:])  # one in memory cannot be in WAL mode
    return database


def _tables(database):
    return [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]


@cache
def seeds():
    """For each format: the captures that have it, each with the names of those files."""
    root, found = os.environ.get("STEPWATCH_CAPTURES"), defaultdict(list)
    for files in (*_simulated_seeds(), *(_real_seeds(Path(root)) if root else ())):
        names = defaultdict(list)
        for name in filter(files.get, files):
            for format in formats_of(name):
                names[format].append(name)
        for format, own in names.items():
            found[format].append((files, own))
    return dict(found)


def _span(random, data):
    start = random.randrange(len(data) + 1)
    return start, start + random.choice((1, 2, 8, 40, 64, 256, 5000))


def _bytes(random, data):
    start, size = random.randrange(len(data) + 1), random.choice((1, 1, 2, 8, 64))
    data[start : start + size] = random.choice((random.randbytes(size), bytes(size), b"\xff" * size))


def _field(random, data):
    """A length, count, id or time becomes an extreme, a near value or that of another record."""
    size = random.choice((1, 2, 4, 8))
    start, other = (random.randrange(len(data) + 1) // size * size for _ in range(2))
    start += random.choice((0, 0, 0, 2, 6))  # TLV records are not aligned
    old, others = (int.from_bytes(data[at : at + size], "little") for at in (start, other))
    near = old + random.choice((-1, 1)) * 2 ** random.randrange(size * 8)
    data[start : start + size] = (random.choice((random.choice(_EDGES), near, others)) % 256**size).to_bytes(
        size, "little"
    )


def _splice(random, data):
    (start, end), (first, stop) = _span(random, data), _span(random, data)
    end = random.choice((start, end, end, end, end, len(data)))
    data[start:end] = data[first:stop] * random.choice((0, 1, 1, 20))


def _replace(random, data, pattern, choices):
    if matches := list(pattern.finditer(bytes(data))):
        match, new = random.choice(matches), random.choice((random.choice(choices).encode(), random.choice(matches)[0]))
        if random.random() < 0.2 and len(new) < 100 and len(match[0]) > 2:
            data[:] = data.replace(match[0], new)
        else:
            data[match.start() : match.end()] = new


def _number(random, data):
    _replace(random, data, _NUMBER, _ODD_NUMBERS)


def _string(random, data):
    _replace(random, data, _STRING, _ODD_JSON)


def _line(random, data):
    separator = random.choice((b"\n", b"\n", b",", b";", b" ", b"}, {"))
    parts = data.split(separator)
    place, other = random.randrange(len(parts)), random.choice(parts)
    parts[place : place + random.randrange(2)] = random.choice(([], [b""], [other], [other[: len(other) // 2]]))
    data[:] = separator.join(parts)


def _cell(random, data):
    """Bytes alone seldom get past SQLite's own checks."""
    with suppress(sqlite3.Error, MemoryError, UnicodeError), closing(_opened(bytes(data))) as database:
        filled = [name for name in _tables(database) if database.execute(_first_rows(name)).fetchone()]
        table = random.choice(filled or ["none"])
        column = random.choice(database.execute(f'SELECT * FROM "{table}"').description)[0]
        every = random.choice((1, 2, 7, 50))
        if random.random() < 0.1:
            database.execute(random.choice((f'DROP TABLE "{table}"', f'ALTER TABLE "{table}" DROP "{column}"')))
        else:
            update = f'UPDATE "{table}" SET "{column}" = ? WHERE rowid % {every} = 1 % {every}'
            database.execute(update, [random.choice(_ODD_CELLS)])
        data[:] = database.serialize()


def _mutations(name, data):
    if name.endswith(".db"):
        return _bytes, _field, *[_cell] * 14
    if b"\0" in data[:200]:
        return _bytes, _field, _field, _field, _splice, _number
    return _bytes, _splice, _line, _line, _string, _number, _number, _number


def case(family, seed, number):
    """The files of one damaged capture. The same arguments and seed captures give the same files."""
    random = Random(f"{family} {seed} {number}")
    format = random.choice([format for format in FAMILIES[family] if format in seeds()])
    files, names = random.choice(seeds()[format])
    files, related = dict(files), [name for name in files if formats_of(name) & set(FAMILIES[family])]
    for name in dict.fromkeys([random.choice(names), *random.choices(related, k=random.choice((0, 0, 2)))]):
        data = bytearray(files[name])
        for mutate in random.choices(_mutations(name, data), k=random.choice((1, 2, 5, 20))):
            mutate(random, data)
        files[name] = bytes(data)
        if family in ("traces", "tables") and random.random() < 0.1:
            data = bytearray(gzip.compress(files.pop(name), 1, mtime=0))
            for mutate in random.choices((_bytes, _splice), k=random.randrange(2)):
                mutate(random, data)
            files[f"{name}.gz"] = bytes(data)
    if len(related) > 1 and random.random() < 0.05:
        files.pop(random.choice(related), None)
    return files


def run(files):
    """Reads the capture to its final files, as `stepwatch analyze` does."""
    with tempfile.TemporaryDirectory() as folder:
        for source in find_captures(write_files(Path(folder, "run/capture"), files)):
            for step in Analysis(source, Config(), Path(folder, "out"), keep_links=True):
                assert not step.phases() or sum(step.phases().values()) == step.duration_ns, step
