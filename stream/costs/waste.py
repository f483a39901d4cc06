"""What the advice measures: the parts of a step that the job need not spend."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..columns.rows import MILLISECOND, NO_TIME, Array, OpKind, TaskFlag, flagged, pick
from ..results import ON_AI_CPU, Links, Step
from ..spikes.breakdown import Cause, collective_keys, collective_totals, covered, gaps, type_keys
from ..store.op_types import range_kind
from .totals import Costs, Kind
from .work import costs_by

SMALL_BYTES = 1 << 20  # below this, a collective's time is mostly its latency
LONG_GAP_NS = 10 * MILLISECOND  # no launch takes this long, so without host ranges it may be anything
START_UP_NS = 30_000  # from a launch to its kernel on an idle device: about 10 us in real captures. A queue hides it
GET_NEXT = "GetNext"  # the kernel in which a device waits for its data queue
QUEUED = "queued"  # idle time after the next work's launch


def measure_waste(step: Step, links: Links) -> Iterator[Costs]:
    if not step.phases():
        return
    rows = links.rows
    yield from _idle_time(links)
    yield Costs(Kind.TRANSFER, *collective_totals(links, pipeline=True)[:2])
    yield Costs(Kind.COLLECTIVE, *collective_totals(links, pipeline=False)[:2])

    computes = flagged(rows, TaskFlag.COMPUTE)
    on_ai_cpu = computes & flagged(rows, ON_AI_CPU)
    ns = _alone(pick(rows, on_ai_cpu), pick(rows, computes & ~on_ai_cpu))
    yield costs_by(Kind.AI_CPU, *type_keys(pick(rows, on_ai_cpu), links.names), ns)

    collectives = flagged(rows, TaskFlag.COLLECTIVE) & ~flagged(rows, TaskFlag.BUBBLE)
    small = collectives & (rows["bytes"] > 0) & (rows["bytes"] < SMALL_BYTES)
    if rows["bytes"][collectives].any() or not collectives.any():
        ns = _alone(pick(rows, small), pick(rows, flagged(rows, TaskFlag.COMPUTE | TaskFlag.COLLECTIVE) & ~small))
        yield costs_by(Kind.SMALL_COLLECTIVE, *collective_keys(pick(rows, small), links.names), ns)


def _alone(rows: Array, others: Array) -> Array:
    """Each row's time that lies beside none of the others. Where rows overlap, the earlier one has the time."""
    order = np.argsort(rows["start"], kind="stable")
    start = rows["start"].copy()
    start[order[1:]] = np.maximum(start[order[1:]], np.maximum.accumulate(rows["end"][order])[:-1])
    end = np.maximum(start, rows["end"])
    alone: Array = end - start - (covered(others, start, end) if len(rows) else 0)
    return alone


def _idle_time(links: Links) -> Iterator[Costs]:
    """By cause. A gap is the host's only until the work that ends it could have started."""
    start, end, cause, host_range = gaps(links)
    rows = pick(links.rows, flagged(links.rows, TaskFlag.COMPUTE | TaskFlag.COLLECTIVE))
    order = np.argsort(rows["start"], kind="stable")
    launch = np.append(rows["launch"][order], NO_TIME)[rows["start"][order].searchsorted(end)]
    is_linked = launch != NO_TIME
    until = np.where(is_linked, (launch + START_UP_NS).clip(start, end), end)
    for_data = covered(pick(links.host, links.host["kind"] == OpKind.DATA_WAIT), start, until)
    cause = np.where((cause == Cause.UNKNOWN) & is_linked & (end - start < LONG_GAP_NS), Cause.LAUNCH, cause)
    # The wait itself is counted exactly, and what is left of its gap is the launching that follows.
    cause = np.where(cause == Cause.DATA, Cause.LAUNCH, cause)
    rest = until - start - for_data
    ns = Counter({each.value: int(rest[cause == each].sum()) for each in Cause})
    ns[Cause.DATA.value] = int(for_data.sum())
    ns[QUEUED] = int((end - until).sum())
    yield Costs(Kind.IDLE, ns, Counter())
    long_ops = links.host["name"][host_range[host_range >= 0]]
    yield costs_by(Kind.LONG_OP, long_ops, lambda name: range_kind(links.names[name]), rest[host_range >= 0])
