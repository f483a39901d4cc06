"""The layers of the host: the framework, its CPU kernels, and CANN."""

from collections.abc import Iterator

import msgspec
import numpy as np

from ...stream.columns import Array, OpKind, column_at, pick
from ...stream.joins import distinct_values, map_distinct
from ...stream.links import senders_of
from ...stream.store import Store
from ...stream.table import Spans
from .events import FIRST_EXTRA_THREAD, Process
from .scopes import Scopes

ANNOTATION_THREADS = FIRST_EXTRA_THREAD * 3 // 2
_CATEGORIES = {OpKind.FRAME: "python_function", OpKind.ENQUEUE: "enqueue", OpKind.DEQUEUE: "dequeue", OpKind.GC: "gc"}


def stored_args(store: Store, details: Array) -> list[msgspec.Raw | None] | None:
    if not details.any():
        return None
    distinct, inverse = distinct_values(details)
    args = [msgspec.Raw(store.strings[detail]) if detail else None for detail in distinct.tolist()]
    return list(map(args.__getitem__, inverse.tolist()))


def framework_layer(store: Store, process: Process, is_torch: bool, shift: int, spans: Spans) -> Iterator[None]:
    categories = np.array([_CATEGORIES.get(kind, "cpu_op" if is_torch else None) for kind in OpKind], object)
    flow = ("enqueue_to_dequeue", "async_task_queue") if is_torch else ("mindspore_to_self", "async_mindspore")
    for ops in store.ops.in_order(store.queue_ops, store.pauses, store.frames, spans=spans):
        start, names = ops["start"] + shift, store.strings.texts(ops["name"])
        args = _torch_args(store, ops) if is_torch else stored_args(store, ops["detail"])
        cats = categories[ops["kind"]].tolist()
        tids = process.slices("Thread {}", ops["thread"], start, ops["end"] + shift, names, args, cats)
        receives = np.flatnonzero((ops["flow"] >= 0) & (ops["kind"] != OpKind.SEND) & (ops["kind"] != OpKind.ENQUEUE))
        senders, sender = senders_of(store, ops.take(receives))
        source = process.pid, column_at(senders, "thread", sender, 0), column_at(senders, "start", sender, 0) + shift
        process.events.flows(*flow, source, (process.pid, tids[receives], start[receives]), sender >= 0, shift)
        yield


def _torch_args(store: Store, ops: Array) -> list[object]:
    def args(detail: int, number: int, forward_thread: int) -> object:
        pairing = {"Sequence number": number, "Fwd thread id": forward_thread} if number >= 0 else {}
        return store.strings.fields(detail) | pairing or None

    numbers = np.where(ops["kind"] == OpKind.MARK, -1, ops["number"])
    found: list[object] = map_distinct(args, object, ops["detail"], numbers, ops["forward_thread"]).tolist()
    return found


def cpu_layer(store: Store, process: Process, scopes: Scopes, spans: Spans) -> Iterator[None]:
    for rows in store.cpu_kernels.in_order(spans=spans):
        process.slices("Thread {}", rows["thread"], rows["start"], rows["end"], store.strings.texts(rows["name"]))
        scopes.add(rows["start"], rows["end"], rows["name"], np.zeros_like(rows["name"]))
        yield
    scopes.finish()


def cann_layer(store: Store, process: Process, level: int, spans: Spans) -> Iterator[None]:
    for rows in store.calls(spans) if level else ():
        if level < 2:
            rows = pick(
                rows, map_distinct(lambda name: not store.strings[name].startswith("Runtime@"), bool, rows["name"])
            )
        names, args = store.strings.texts(rows["name"]), stored_args(store, rows["detail"])
        process.slices("Thread {}", rows["thread"], rows["start"], rows["end"], names, args)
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
