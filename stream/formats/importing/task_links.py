"""Links one device's tasks and collectives to their launches: by id, by arrow, or through a graph's execution."""

from collections.abc import Iterator

import numpy as np

from ...columns.joins import map_distinct, nearest_start
from ...columns.rows import (
    NEVER,
    NO_TIME,
    TASK,
    UNSET,
    Array,
    Blindness,
    TaskFlag,
    columns,
    convert,
    flagged,
    pick,
)
from ...columns.table import Table
from ...store.store import Store
from ..staging import ON_COLLECTIVES, STAGED_CALL, STAGED_COLLECTIVE, STAGED_TASK, Staging
from .bad_times import CaptureSpan, Fault, sound_rows
from .blind_spots import add_blind_spots
from .launches import Launches

ARROW_REACH_NS = 2000  # an arrow that ends this close to a task shows that the task was exported
# The end of an arrow. `start` and `lane` say where it points, and `call` when it left the host.
_ARROW_END = columns(i8="start end call link", u4="lane thread")


class TaskLinks:
    """Call `follow_arrows`, then `link` on all tasks and then on all collectives, each in order of start."""

    def __init__(self, staging: Staging, store: Store, number: int, span: CaptureSpan, launches: Launches) -> None:
        self._staging, self._store, self._number, self._span, self._launches = staging, store, number, span, launches
        self._timeline = store.device(number)
        self._arrows, self._executions = Table(store.spool, _ARROW_END), Table(store.spool, TASK)
        self._executions_from = {STAGED_TASK: NO_TIME, STAGED_COLLECTIVE: NO_TIME}  # the last one that was needed
        self._recording_from = store.marks.extent()[0]
        # These are the first of the work that was launched while recording: its link, and two of its starts.
        self._first_link = NEVER if launches.by_arrows else launches.first_link
        self._first_execution = self._first_kernel = NEVER

    def follow_arrows(self) -> Iterator[None]:
        staged, by_start = self._staging.devices[self._number].arrows, self._staging.new_rows(_ARROW_END)
        for ends in staged.batches() if self._launches.by_arrows else ():
            ends = sound_rows(self._store, self._span, staged, "launch arrow", ends)
            linked, launches = self._launches.find(ends["link"])
            rows = convert(ends.take(linked), _ARROW_END)
            rows["lane"], rows["thread"], rows["call"] = rows["thread"], launches["thread"], launches["start"]
            by_start.add(rows)
            # Some releases draw these to a collective's first task instead of its start.
            self._note_arrows(pick(rows, rows["lane"] & ON_COLLECTIVES != 0))
            yield
        for rows in by_start.batches():
            self._arrows.append(rows)
            yield

    def _note_arrows(self, arrows: Array) -> Array:
        """Notes that their work was found, and gives their launches."""
        launches = convert(arrows, STAGED_CALL)
        launches["start"] = launches["end"] = arrows["call"]
        self._launches.note_matches(launches, self._number, arrows["lane"])
        return launches

    def link(self, rows: Array) -> Array:
        """Gives the rows their launches. Returns the end of each call, or NEVER if it does not fix the row's order."""
        call_ends, is_task = np.full(len(rows), NEVER), rows.dtype == STAGED_TASK
        if len(self._launches):
            if self._launches.by_arrows:
                linked, launches = self._find_by_arrows(rows, is_task)
            else:
                linked, launches = self._find_by_links(rows)
            is_timed = launches["start"] != NO_TIME
            untimed = rows["start"][linked[~is_timed]]
            add_blind_spots(self._timeline, untimed, untimed + 2, Blindness.BAD_TIME)
            linked, launches = linked[is_timed], pick(launches, is_timed)
            rows["launch"][linked] = rows["call"][linked] = launches["start"]
            rows["thread"][linked], call_ends[linked] = launches["thread"], launches["end"]
            rows["flags"][linked] |= TaskFlag.LINKED
        if is_task:
            self._note_executions(rows)
        self._follow_replays(rows)
        is_own = flagged(rows, TaskFlag.COMPUTE) & (rows["launch"] >= self._recording_from) & (rows["start"] > 0)
        self._first_kernel = int(rows["start"][is_own].min(initial=self._first_kernel))
        call_ends[rows["model"] != UNSET] = NEVER
        return call_ends

    def _find_by_links(self, rows: Array) -> tuple[Array, Array]:
        linked, launches = self._launches.find(rows["link"])
        self._launches.note_matches(launches, self._number, rows["stream"][linked])
        return linked, launches

    def _find_by_arrows(self, rows: Array, is_task: bool) -> tuple[Array, Array]:
        lanes = rows["stream"] if is_task else rows["stream"] | np.uint32(ON_COLLECTIVES)
        starts = rows["start"].clip(min=0)
        arrows = self._arrows.between(int(starts[0]) - ARROW_REACH_NS, int(starts[-1]) + ARROW_REACH_NS)
        found = nearest_start(arrows["lane"], arrows["start"], lanes, starts, 0)
        linked = np.flatnonzero(found >= 0)
        launches, links = self._note_arrows(arrows.take(found[linked])), rows["link"][linked]
        self._first_link = int(links[links >= 0].min(initial=self._first_link))
        others = pick(arrows, ~np.isin(np.arange(len(arrows)), found))
        is_near_a_task = nearest_start(lanes, starts, others["lane"], others["start"], ARROW_REACH_NS) >= 0
        self._note_arrows(pick(others, is_near_a_task))
        # The arrow of a copy or an event starts in an outer call, which may have launched kernels first.
        is_exact = (flagged(rows, TaskFlag.KERNEL)[linked] | (not is_task)) & self._staging.arrows_are_launches
        launches["end"] = np.where(is_exact, launches["end"], NEVER)
        return linked, launches

    def _note_executions(self, tasks: Array) -> None:
        is_execution = map_distinct(lambda name: self._store.strings[name] == "MODEL_EXECUTE", bool, tasks["name"])
        executions = pick(tasks, is_execution)
        executions = pick(executions, self._span.faults(executions) == Fault.NONE)
        self._executions.append(convert(executions, TASK))
        launched = executions["start"][executions["launch"] != NO_TIME]
        self._first_execution = int(launched.min(initial=self._first_execution))

    def _follow_replays(self, rows: Array) -> None:
        """A graph's tasks are linked to the calls that built it, but it is each execution that asks for them."""
        in_graph = np.flatnonzero(rows["model"] != UNSET)
        if not (len(in_graph) and len(self._executions)):
            return
        starts = rows["start"][in_graph]
        executions = self._executions.between(self._executions_from[rows.dtype], int(starts[-1]))
        found = executions["start"].searchsorted(starts, "right") - 1
        self._executions_from[rows.dtype] = int(executions["start"].max(initial=self._executions_from[rows.dtype]))
        in_graph, executions = in_graph[found >= 0], executions.take(found[found >= 0])
        for column in ("launch", "call", "thread"):
            rows[column][in_graph] = executions[column]
        rows["flags"][in_graph] = (
            rows["flags"][in_graph] & ~np.uint16(TaskFlag.LINKED) | executions["flags"] & TaskFlag.LINKED
        )

    def backlog_end(self, rows: Array) -> int:
        """When those of the rows end that were launched before recording began, as in a warm-up step."""
        marks, is_gpu = self._store.marks, self._store.dialect.is_gpu
        if not (len(marks) and len(rows) and self._store.is_aligned(self._timeline)):
            return NO_TIME
        first_mark_end, is_launched = int(marks.read(0, 1)["end"][0]), rows["launch"] != NO_TIME
        is_early = is_launched & (rows["launch"] < self._recording_from) & (not is_gpu)
        # The calls from before recording began are left out. If the first step has none either, they were lost instead.
        if self._launches.first_start <= first_mark_end:
            has_earlier_call = (rows["link"] > 0) & (rows["link"] < self._first_link) & (self._first_link != NEVER)
            is_early |= ~is_launched & np.where(
                rows["model"] == UNSET, has_earlier_call, self._first_execution != NEVER
            )
        # Later work is no backlog, whatever its link says: a graph's collectives keep the links of its recording.
        own_work_from = max(first_mark_end, self._first_kernel if self._first_kernel != NEVER else 0)
        is_early &= rows["start"] < min(own_work_from, self._first_execution)
        if rows.dtype == STAGED_TASK and not is_gpu:
            is_early &= flagged(rows, TaskFlag.KERNEL)
        return int(rows["end"][is_early].max(initial=NO_TIME))
