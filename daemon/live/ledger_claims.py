"""Gives each reading the ledger of its capture's identity, so that a capture counts once wherever it is found.

Only one reading uses a ledger at a time. Of a capture and its copy, one that has ended goes first, and else the larger.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ..reading.identity import Identity
from ..reading.updates import CaptureUpdate
from .counting import Counting
from .series_registry import Registry
from .state_db import LedgerRecord

if TYPE_CHECKING:
    from .capture import Capture


class LedgerInUse(Exception):
    """The same capture is being read at another path. `is_over` says when to try again."""

    def __init__(self, holder: "Capture", is_over: Callable[[], bool]) -> None:
        super().__init__(f"it is the same capture as {holder.source.folder}, which is being read")
        self.is_over = is_over


class WrongLedger(Exception):
    """Steps were checked against a ledger that has turned out to be another capture's."""


class Ledgers:
    """All ledgers. Those that are in memory exist there only once."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.holders: dict[int, Capture] = {}  # by ledger id
        self._in_memory = WeakValueDictionary[int, LedgerRecord]()

    def get(self, number: int) -> LedgerRecord | None:
        record = self._in_memory.get(number) or self.registry.state.ledger(number)
        return self._in_memory.setdefault(number, record) if record else None

    def new(self) -> LedgerRecord:
        record = LedgerRecord(self.registry.state.new_ledger_id())
        return self._in_memory.setdefault(record.id, record)

    def matching(self, identity: Identity) -> list[LedgerRecord]:
        """Those of the same capture. One that has counted steps comes first."""
        candidates = filter(None, map(self.get, self.registry.state.candidates(identity)))
        same = [record for record in candidates if record.identity.is_same(identity)]
        return sorted(same, key=lambda record: (not record.has_results, record.id))


class LedgerClaim:
    """One capture's link to its ledger, and the `Counting` that writes to it.

    `number` is the ledger that was last used at this path. It stays in use unless the content contradicts it.
    `old_bytes` were on disk when the daemon started.
    """

    def __init__(self, capture: "Capture", ledgers: Ledgers, number: int | None, old_bytes: int) -> None:
        self.number = number
        self.record: LedgerRecord | None = None
        self._capture, self._ledgers, self._old_bytes = capture, ledgers, old_bytes
        self._counting: Counting | None = None
        self._identity: Identity | None = None  # as the present reading last showed it
        self._has_results = False

    @property
    def is_old(self) -> bool:
        """Nothing has been read so far that is newer than the daemon."""
        return self._counting.is_old if self._counting else bool(self._old_bytes)

    def count(self, update: CaptureUpdate) -> Counting:
        """Raises LedgerInUse or WrongLedger if the reading cannot go on."""
        if update.identity != self._identity:
            self._identify(update.identity)
        assert self.record
        assert self._counting
        # Until a reading has results, it may know too little to see that the ledger is another capture's.
        if update.results or update.is_final or not self.record.has_results:
            self._learn(self.record, update)
        self._has_results |= bool(update.results)
        self._counting.count(update)
        return self._counting

    def release(self, is_unreadable: bool = False) -> None:
        """End the present reading. `is_unreadable` says that the job may go on unseen."""
        if is_unreadable:
            counting = self._counting or Counting(self._ledgers.registry, self._old_bytes, None, lambda: None)
            counting.could_not_read(self._capture.named)
        if self._counting and self._identity is not None:
            self._counting.end_reading()
        if self.number is not None and self._ledgers.holders.get(self.number) is self._capture:
            del self._ledgers.holders[self.number]
        self._identity, self._has_results = None, False

    def free_memory(self) -> None:
        self.record, self._counting, self._old_bytes = None, None, 0

    def save(self) -> None:
        if self.record:
            self._ledgers.registry.state.put_ledger(self.record)

    def _identify(self, identity: Identity) -> None:
        own = self.record or (None if self.number is None else self._ledgers.get(self.number))
        if own and own.identity.contradicts(identity):
            # A job that is run again may put a new capture at the same path.
            had_results = self._has_results
            self.release()
            self.free_memory()
            self.number = own = None
            if had_results:
                raise WrongLedger
        record = own
        if own is None or not own.has_results:
            matches = (each for each in self._ledgers.matching(identity) if each is not own)
            better = (each for each in matches if not own or each.has_results or each.id in self._ledgers.holders)
            record = next(better, own)
        self._take(record or self._ledgers.new())
        self._identity = identity

    def _take(self, record: LedgerRecord) -> None:
        holders = self._ledgers.holders
        if (holder := holders.get(record.id)) is self._capture:
            return
        if holder:
            self._displace(holder, record)
        if self.number is not None and holders.get(self.number) is self._capture:
            del holders[self.number]
        if self._counting is None:
            self._counting = Counting(self._ledgers.registry, self._old_bytes, record.ledger, self.save)
        elif record is not self.record:
            self._counting.use_ledger(record.ledger)
        if self._identity is None:
            self._counting.begin_reading()
        self.record, self.number, holders[record.id] = record, record.id, self._capture
        self.save()
        self._capture.save()

    def _displace(self, holder: "Capture", record: LedgerRecord) -> None:
        """Stop the other reading, or raise LedgerInUse if that has the better claim."""
        if not holder.source.exists():
            holder.pause(lambda: True)  # It has moved here. The next recheck removes its entry.
        elif holder.wholeness() < self._capture.wholeness():
            holder.pause(self._wait_for(record, holder=self._capture, waiting=holder))
        else:
            raise LedgerInUse(holder, self._wait_for(record, holder, waiting=self._capture))

    def _wait_for(self, record: LedgerRecord, holder: "Capture", waiting: "Capture") -> Callable[[], bool]:
        identity = record.identity

        def is_over() -> bool:
            # What the holder has learnt since may show that they are two captures after all.
            if self._ledgers.holders.get(record.id) is not holder or record.identity != identity:
                return True
            return waiting.wholeness() > holder.wholeness()

        return is_over

    def _learn(self, record: LedgerRecord, update: CaptureUpdate) -> None:
        identity = record.identity.merged(update.identity)
        has_results = record.has_results or bool(update.results)
        if (identity, has_results) != (record.identity, record.has_results):
            record.identity, record.has_results = identity, has_results
            self.save()
