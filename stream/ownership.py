"""Which device work belongs to which mark."""

from collections.abc import Iterator

import numpy as np

from .columns import NEVER, NO_TIME, Array, TaskFlag, column_at, columns, convert, flagged, join, pick
from .joins import groups
from .links import Origins, launching_ops, mark_at, origins
from .results import LINK, Links
from .store import Store, Timeline, lead_of
from .table import Table

MAX_LINKS = 250_000  # in one batch of steps; a step with more keeps none

# `opening` and `closing` are the start of the task that was launched first and the end of the one launched last.
OWNED = columns(i8="first last lead tasks work kernels linked lost unfinished first_launch last_launch opening closing")


class Ownership:
    """Host marks own what they launched up to `until`. The device's own marks own what starts in them."""

    def __init__(self, store: Store, timeline: Timeline, marks: Array, until: int | None, keep_links: bool) -> None:
        self.totals = np.zeros(len(marks), OWNED)
        for column in ("first", "first_launch"):
            self.totals[column] = NEVER
        for column in ("last", "last_launch"):
            self.totals[column] = NO_TIME
        self._store, self._marks, self._until = store, marks, until
        self._links: list[tuple[Array, Array]] = []
        self._room = MAX_LINKS if keep_links else -1
        for tasks, owner, known in self._owned(timeline.tasks):
            self._add_tasks(tasks, owner)
            self._keep(tasks, owner, known, flagged(tasks, TaskFlag.KERNEL), 0)
        for tasks, owner, _ in self._owned(timeline.lost):
            self._count("lost", owner)
            self._count("unfinished", owner[flagged(tasks, TaskFlag.UNFINISHED)])
        for rows, owner, known in self._owned(timeline.collectives) if keep_links else ():
            self._keep(rows, owner, known, np.ones(len(rows), bool), TaskFlag.COLLECTIVE)

    def links(self, offsets: Array) -> list[Links | None]:
        if self._room < 0:
            return [None] * len(offsets)
        rows = join((rows for rows, _ in self._links), LINK)
        owner = np.concatenate([np.zeros(0, np.intp), *(owner for _, owner in self._links)])
        rows["start"] += offsets[owner]
        rows["end"] += offsets[owner]
        identities = np.unique(np.concatenate([rows[column] for column in ("name", "op_type", "op")]))
        names = {identity: self._store.strings[identity] for identity in identities.tolist()}
        members = dict(groups(owner))
        return [Links(rows.take(members.get(place, [])), names) for place in range(len(offsets))]

    def _owned(self, table: Table) -> Iterator[tuple[Array, Array, Origins | None]]:
        marks, low = self._marks, int(self._marks["start"].min())
        if self._until is None:
            for rows in table.overlapping(low, int(marks["end"].max())):
                owner = mark_at(marks, rows["start"])
                yield pick(rows, owner >= 0), owner[owner >= 0], None
            return
        for rows in table.overlapping(low, self._until, "launch"):
            time, thread = origins(self._store, rows)
            # An earlier mark may have asked for what was launched during these.
            around = self._store.marks.containing(np.concatenate((time, rows["launch"])))
            found = mark_at(around, time)
            found = np.where(found >= 0, found, mark_at(around, rows["launch"]))
            owner = column_at(around, "index", found, -1) - marks["index"][0]
            own = (owner >= 0) & (owner < len(marks))
            yield pick(rows, own), owner[own], Origins(time[own], thread[own])

    def _count(self, column: str, owner: Array) -> None:
        self.totals[column] += np.bincount(owner, minlength=len(self.totals))

    def _add_tasks(self, tasks: Array, owner: Array) -> None:
        totals, computes = self.totals, flagged(tasks, TaskFlag.COMPUTE)
        self._count("tasks", owner)
        self._count("work", owner[flagged(tasks, TaskFlag.KERNEL | TaskFlag.COLLECTIVE)])
        self._count("kernels", owner[computes & (tasks["launch"] != NO_TIME)])
        self._count("linked", owner[computes & flagged(tasks, TaskFlag.LINKED)])
        np.minimum.at(totals["first"], owner, tasks["start"])
        np.maximum.at(totals["last"], owner, tasks["end"])
        np.maximum.at(totals["lead"], owner, lead_of(tasks))
        for best, launch, time, column, unset in (
            (np.minimum, "first_launch", "start", "opening", NEVER),
            (np.maximum, "last_launch", "end", "closing", NO_TIME),
        ):
            before = totals[launch].copy()
            best.at(totals[launch], owner, tasks["launch"])
            totals[column][totals[launch] != before] = unset
            leads = tasks["launch"] == totals[launch][owner]
            best.at(totals[column], owner[leads], tasks[time][leads])

    def _keep(self, rows: Array, owner: Array, known: Origins | None, wanted: Array, flags: int) -> None:
        self._room -= int(wanted.sum())
        if self._room < 0:
            self._links.clear()
            return
        rows = pick(rows, wanted)
        ops, op = launching_ops(self._store, rows, known and Origins(known.time[wanted], known.thread[wanted]))
        links = convert(rows, LINK)
        links["op"] = column_at(ops, "name", op, 0)
        links["flags"] = links["flags"] & ~np.uint16(TaskFlag.COLLECTIVE) | flags
        self._links.append((links, owner[wanted]))
