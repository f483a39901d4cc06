"""The layers of the host: the framework, its CPU kernels, and CANN."""

from collections.abc import Iterator

import numpy as np

from ...stream.columns.joins import map_distinct
from ...stream.columns.rows import Array, OpKind, column_at, pick
from ...stream.columns.table import Spans
from ...stream.store.launch_origins import senders_of
from ...stream.store.store import Store
from ..writing.column_text import Number, each_line
from .events import FIRST_EXTRA_THREAD, Process, encode
from .scopes import Scopes

ANNOTATION_THREADS = FIRST_EXTRA_THREAD * 3 // 2
_CATEGORIES: dict[int, bytes] = {
    OpKind.FRAME: b',"cat":"python_function"',
    OpKind.ENQUEUE: b',"cat":"enqueue"',
    OpKind.DEQUEUE: b',"cat":"dequeue"',
    OpKind.GC: b',"cat":"gc"',
}


def described(store: Store, rows: Array) -> Array:
    """Each row's name and stored arguments, as members of its event."""
    strings = store.strings

    def describe(name: int, detail: int) -> bytes:
        return b'"name":%b' % encode(strings[name]) + (b',"args":%b' % strings[detail].encode() if detail else b"")

    return map_distinct(describe, object, rows["name"], rows["detail"])


def framework_layer(store: Store, process: Process, is_torch: bool, shift: int, spans: Spans) -> Iterator[None]:
    flow = ("enqueue_to_dequeue", "async_task_queue") if is_torch else ("mindspore_to_self", "async_mindspore")
    for ops in store.ops.in_order(store.queue_ops, store.pauses, store.frames, spans=spans):
        start, about = ops["start"] + shift, _about_ops(store, ops, is_torch)
        tids = process.draw("Thread {}", ops["thread"], start, ops["end"] + shift, *about)
        receives = np.flatnonzero((ops["flow"] >= 0) & (ops["kind"] != OpKind.SEND) & (ops["kind"] != OpKind.ENQUEUE))
        senders, sender = senders_of(store, ops.take(receives))
        source = process.pid, column_at(senders, "thread", sender, 0), column_at(senders, "start", sender, 0) + shift
        process.events.flows(*flow, source, (process.pid, tids[receives], start[receives]), sender >= 0, shift)
        yield


def _about_ops(store: Store, ops: Array, is_torch: bool) -> list[Array]:
    """torch pairs an op with its backward one by numbers, which go last among the arguments."""
    strings, is_paired = store.strings, (ops["number"] >= 0) & (ops["kind"] != OpKind.MARK) & is_torch

    def describe(name: int, detail: int, kind: int, paired: bool) -> bytes:
        head = b'"name":' + encode(strings[name]) + _CATEGORIES.get(kind, b',"cat":"cpu_op"' * is_torch)
        args = strings[detail].encode() if detail else b""
        if paired:
            args = args[:-1] + b"," if detail else b"{"
        return head + b',"args":' * bool(args) + args

    about = [map_distinct(describe, object, ops["name"], ops["detail"], ops["kind"], is_paired)]
    if len(paired := pick(ops, is_paired)):
        numbers = (
            b'"Sequence number":',
            Number(paired["number"]),
            b',"Fwd thread id":',
            Number(paired["forward_thread"]),
        )
        about.append(np.full(len(ops), b"", object))
        about[1][is_paired] = each_line(len(paired), *numbers, b"}")
    return about


def cpu_layer(store: Store, process: Process, scopes: Scopes, spans: Spans) -> Iterator[None]:
    for rows in store.cpu_kernels.in_order(spans=spans):
        process.draw("Thread {}", rows["thread"], rows["start"], rows["end"], described(store, rows))
        scopes.add(rows["start"], rows["end"], rows["name"], np.zeros_like(rows["name"]))
        yield
    scopes.finish()


def cann_layer(store: Store, process: Process, level: int, spans: Spans) -> Iterator[None]:
    for rows in store.calls(spans) if level else ():
        if level < 2:
            rows = pick(
                rows, map_distinct(lambda name: not store.strings[name].startswith("Runtime@"), bool, rows["name"])
            )
        process.draw("Thread {}", rows["thread"], rows["start"], rows["end"], described(store, rows))
        yield
    yield from annotations(store, process, store.annotations.in_order(spans=spans), "mstx")


def annotations(store: Store, process: Process, batches: Iterator[Array], title: str) -> Iterator[None]:
    for rows in batches:
        for thread in np.unique(rows["thread"]).tolist():
            own = rows[rows["thread"] == thread]
            threads, names = (
                np.full(len(own), ANNOTATION_THREADS + thread % (1 << 28)),
                store.strings.texts(own["name"]),
            )
            process.slices(f"{title} {thread}", threads, own["start"], own["end"], names)
        yield
