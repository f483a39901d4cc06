"""One device of a PROF folder: its task log, joined with the host's launches, becomes its timeline."""

from typing import NamedTuple

import numpy as np

from ...columns.rows import NEVER, NO_TIME, TASK, TaskFlag, convert, join
from ...store.clock import Clock
from ...store.store import Store
from ...waiting import DUE_SECONDS, Delayed
from ..common.slice_buffer import Inbox
from .collective_launches import Operators
from .collectives import Collectives
from .host_records import HostRecords
from .launches import Launches
from .matching import MAX_PENDING, SLACK_NS, Matcher
from .mc2 import FusedOperators
from .task_log import RUN, TaskLog


class Host(NamedTuple):
    records: HostRecords
    operators: Operators
    launches: Launches


class Device:
    def __init__(self, number: int, host: Host, store: Store) -> None:
        self.log: TaskLog | None = None
        self.timeline = store.device(number)
        self._host, self._store = host, store
        self._queue = host.launches.of(number)
        self.transfers = host.launches.transfers[number]
        self._matcher = Matcher(self._queue, store.strings, host.records.is_v6)
        self._collectives = Collectives(host.operators, store.strings, self.transfers)
        self._fused = FusedOperators(host.records, host.operators, store.strings, number)
        self._undecided = np.zeros(0, RUN)
        self._long_received = Delayed(DUE_SECONDS)
        self._long_launched = Delayed(DUE_SECONDS)
        self._assumed_hostless_until = NO_TIME
        self._assumed_lost_until = NO_TIME
        self._came_late = self._awaits_a_task = False

    @property
    def came_late(self) -> bool:
        return self._came_late or self._queue.earliest_added < self._assumed_hostless_until - SLACK_NS

    @property
    def awaits_its_log(self) -> bool:
        """Whether nothing more can be learnt before the device's next bytes, whatever the host launches."""
        return self._awaits_a_task and not len(self._undecided) and (self.log is None or self.log.inbox.drained)

    def start_log(self, inbox: Inbox, clock: Clock, start_ns: int) -> None:
        self.log = TaskLog(inbox, clock, self._host.records.is_v6)
        self._matcher.start_ns = start_ns

    def caught_up(self, now: float) -> None:
        self._long_received.observe(now, self.log.inbox.received if self.log else 0)
        self._long_launched.observe(now, self._queue.added)

    def advance(self, final: bool) -> bool:
        """Does one batch of work, if there is any."""
        worked = self._match(final) or self._read(final) or self._shed()
        if not worked:
            self._matcher.pull(NO_TIME)
        self._publish(final=False)
        return worked

    def give_up(self) -> bool:
        """The files have ended: drops one batch of the launches that never ran."""
        self._matcher.pull(NO_TIME)
        self._matcher.give_up(TaskFlag.UNFINISHED)
        self._publish(final=True)
        return self._queue.backlog > 0

    def _read(self, final: bool) -> bool:
        if self.log is None or len(self._undecided) or (piece := self.log.inbox.take(final)) is None:
            return False
        self._undecided, count = self.log.read(piece, bool(self._host.records.wide_streams))
        self._store.records[self.log.inbox.format] += count
        self._came_late |= bool((self._undecided["start"] < self._assumed_lost_until).any())
        return True

    def _match(self, final: bool) -> bool:
        if self.log is None or not len(self._undecided):
            return False
        launches, latest = self._host.launches, int(self._undecided["start"].max())
        launches.advance_to(latest + self._matcher.slack_at(latest))
        # A host that waits for its device reports nothing, so only time shows that a task has no host record.
        overdue = 0 < launches.resolved == launches.total and self.log.inbox.taken <= self._long_received.value
        horizon = NEVER if overdue else launches.horizon
        tasks, replay_numbers, count = self._matcher.match(self._undecided, self.log.running, horizon)
        if overdue and not final:
            self._came_late = self.came_late
            self._assumed_hostless_until, self._queue.earliest_added = self._matcher.unmatched_until, NEVER
        self._undecided = self._undecided[count:]
        unfinished = join((self._undecided, self.log.running), RUN)
        self.timeline.add_collectives(self._fused.take(tasks, replay_numbers, unfinished["start"].min(initial=NEVER)))
        self._collectives.add(tasks, replay_numbers)
        self.transfers.add_ran(tasks, replay_numbers)
        self.timeline.add_tasks(convert(tasks, TASK))
        return count > 0

    def _shed(self) -> bool:
        """The device's log is due, but it is not awaited for ever."""
        recent = self._queue.added - self._long_launched.value
        if self._queue.backlog - recent <= MAX_PENDING or (self.log and not self.log.inbox.drained):
            return False
        self._assumed_lost_until = int(self._matcher.pending["start"].max(initial=self._assumed_lost_until))
        self._matcher.give_up(0)
        self._matcher.pull(NO_TIME)
        return True

    def _publish(self, final: bool) -> None:
        timeline, matcher, horizon = self.timeline, self._matcher, self._host.launches.horizon
        timeline.add_collectives(self._collectives.take_finished(matcher, horizon, final))
        timeline.lost.append(convert(matcher.take_lost(), TASK))
        if final:
            timeline.launched_until = timeline.started_until = NEVER
            return
        unfinished = self._collectives.open
        awaited = matcher.earliest_awaited()
        timeline.launched_until = int(unfinished["launch"].min(initial=min(horizon, awaited)))
        self._awaits_a_task = max(awaited, self._collectives.launched_by) < horizon
        if self.log:
            running = matcher.earliest_running(self.log.running, self.log.progress)
            starts = np.concatenate((unfinished["start"], self._undecided["start"]))
            timeline.started_until = int(starts.min(initial=min(self.log.progress, running)))
