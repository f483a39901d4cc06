"""Comparing the communication files, and giving the simulator's plain collectives some variety."""

import json
import re
import struct
from io import BytesIO
from random import Random

import pytest

from stepwatch.stream.engine import Engine, is_stream
from stepwatch.stream.formats.importing.importer import Access
from stepwatch.stream.store.op_types import name_hash

FILES = "communication", "communication_matrix"
UNSET = 0xFFFFFFFF
PIECES = 6
_COLLECTIVE_SUBTASKS = 3, 4, 8
_NAMES = "Memcpy", "Reduce_Inline", "Notify_Wait", "Notify_Record", "RDMASend"


def finished(files):
    """An engine that has read all the files, those that are no live streams included."""
    engine = Engine(BytesIO, access=Access(lambda name: BytesIO(files[name]), connect=None, exists=files.__contains__))
    engine.imports.offer(list(files))
    for name in filter(is_stream, files):
        engine.feed(name, files[name])
    list(engine.finish())
    return engine


def written(folder):
    return [json.loads((folder / "ASCEND_PROFILER_OUTPUT" / f"{name}.json").read_text()) for name in FILES]


def flat(value, path=()):
    if isinstance(value, dict | list) and value:
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, each in members for key, leaf in flat(each, (*path, name)).items()}
    return {path: value}


def assert_same(ours, theirs, ms=1e-9, share=0.0):
    """`ms` is how far times may be apart, and `share` how far what is derived from them may."""
    ours, theirs = flat(ours), flat(theirs)
    assert ours.keys() == theirs.keys()
    for path, value in theirs.items():
        name = str(path[-1])
        if not isinstance(value, float):
            tolerance = {}
        elif "(us)" in name:
            tolerance = {"abs": 1}
        elif "Ratio" in name or "Bandwidth" in name:
            tolerance = {"abs": 1.01e-4, "rel": share}
        else:
            tolerance = {"abs": 1e-9 if "(MB)" in name else ms}
        assert ours[path] == (pytest.approx(value, **tolerance) if tolerance else value), path


def records_in(data, size):
    return [bytearray(data[at : at + size]) for at in range(0, len(data), size)]


def edited(files, pattern, size, edit):
    """Puts what `edit` gives for each record in its place. The streams must have one slice each."""
    names = [name for name in files if re.search(rf"{pattern}.*slice_0$", name)]
    assert names
    for name in names:
        data = b"".join(new for record in records_in(files[name], size) for new in edit(record))
        files = files | {name: data, f"{name}.done": b"filesize:%d\n" % len(data)}
    return files


def varied(files, seed=1):
    """Cuts each FFTS+ context into several, on three planes, with every kind of link, and RDMA."""
    random, starts = Random(seed), {}

    def contexts(record):
        if struct.unpack_from("<H", record, 2) == (5500,):
            struct.pack_into("<I", record, 40, 3 * PIECES - 1)
        yield record

    def details(record):
        source, context = (struct.unpack_from("<I", record, at)[0] for at in (48, 68))
        for piece in range(PIECES):
            name = random.choice(_NAMES) if context or piece else "Notify_Wait"
            is_rdma, is_copy = name == "RDMASend", name in _NAMES[:2]
            link = 3 if is_rdma else random.choice((0, 1, 1, 2, 4, 5)) if is_copy else UNSET
            target = random.choice((source, UNSET)) if link == 0 else 8 + link % 8
            size = random.choice((4, 400_000, 2_000_000, 40_000_000))
            struct.pack_into("<Q", record, 24, name_hash(name))
            struct.pack_into("<I", record, 52, target)
            struct.pack_into("<2I", record, 64, random.choice((0, 0, 0, 0, 1, 2)), context * PIECES + piece)
            struct.pack_into("<Q", record, 112, size)
            kind = random.choice((0, 1, 1)) if is_rdma else UNSET
            struct.pack_into("<3I", record, 128, link, 1 if is_rdma else 0 if is_copy else 2, kind)
            yield bytes(record)

    def log(record):
        head, ticks, kind, context = struct.unpack_from("<H6xQBxH", record)
        key = bytes(record[4:8]), context
        if head & 63 not in (34, 35) or kind not in _COLLECTIVE_SUBTASKS:
            yield record
        elif head & 63 == 34:
            starts[key] = ticks
        else:
            for piece in range(PIECES):
                for edge in (0, 1):
                    at = starts[key] + (ticks - starts[key]) * (piece + edge) // PIECES
                    struct.pack_into("<H", record, 0, 34 + edge)
                    struct.pack_into("<QBxH", record, 8, at, kind, context * PIECES + piece)
                    yield bytes(record)

    files = edited(files, "context_id_info", 256, contexts)
    files = edited(edited(files, "hccl_info", 256, details), "stars_soc", 64, log)
    dictionary = next(name for name in files if name.endswith("hash_dic.slice_0"))
    text = files[dictionary] + "".join(f"{name_hash(name)}:{name}\n" for name in _NAMES).encode()
    return files | {dictionary: text, f"{dictionary}.done": b"filesize:%d\n" % len(text)}
