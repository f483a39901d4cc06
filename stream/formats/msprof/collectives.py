"""A collective lasts from the first start to the last end of its master tasks, waiting included."""

import numpy as np

from ...columns.rows import COLLECTIVE, NEVER, NO_TIME, Array, TaskFlag, columns, convert, join, pick
from ...columns.strings import Strings
from .collective_launches import Operators
from .kernel_names import Role
from .matching import Matcher, has_role
from .transfers import Transfers

_OPEN = columns(i8="start end launch call serial replay", u4="thread", u2="flags role")


class Collectives:
    def __init__(self, operators: Operators, strings: Strings, transfers: Transfers) -> None:
        self.open = np.zeros(0, _OPEN)
        self.launched_by = NO_TIME  # when the host had launched all of those that have begun
        self._operators, self._strings, self._transfers = operators, strings, transfers

    def add(self, tasks: Array, replay_numbers: Array) -> None:
        is_master = has_role(tasks, Role.MASTER)
        if not is_master.any():
            return
        parts = convert(pick(tasks, is_master), _OPEN)
        parts["replay"] = replay_numbers[is_master]
        parts = join((self.open, parts), _OPEN)
        parts = parts.take(np.lexsort((parts["launch"], parts["replay"], parts["serial"])))
        firsts = np.flatnonzero(np.append(True, (np.diff(parts["serial"]) != 0) | (np.diff(parts["replay"]) != 0)))
        self.open = parts.take(firsts)
        self.open["start"] = np.minimum.reduceat(parts["start"], firsts)
        self.open["end"] = np.maximum.reduceat(parts["end"], firsts)

    def take_finished(self, matcher: Matcher, host_horizon: int, final: bool) -> Array:
        if not len(self.open):
            return np.zeros(0, COLLECTIVE)
        known = self._operators.table.containing(self.open["serial"], "serial")
        operators = known.take(np.searchsorted(known["serial"], self.open["serial"]))
        self.launched_by = int(operators["end"].max())
        finished = ~np.isin(self.open["serial"], matcher.pending["serial"][has_role(matcher.pending, Role.MASTER)])
        finished &= operators["end"] < min(host_horizon, matcher.next_launch())
        if (replayed := has_role(self.open, Role.STANDING)).any():
            finished[replayed] = self._replays_done(pick(self.open, replayed), matcher)
        finished |= final
        done, self.open = pick(self.open, finished), pick(self.open, ~finished)
        collectives = convert(pick(operators, finished), COLLECTIVE)
        for column in ("start", "end", "launch", "call", "thread"):
            collectives[column] = done[column]
        collectives["flags"] = collectives["flags"] & TaskFlag.BUBBLE | done["flags"] & TaskFlag.LINKED
        stems = zip(self._strings.texts(collectives["name"]).tolist(), done["replay"].tolist(), strict=True)
        collectives["name"] = [self._strings.intern(f"{stem}_{replay}") for stem, replay in stems]
        self._transfers.add_collectives(collectives, done["serial"], done["replay"])
        return collectives

    @staticmethod
    def _replays_done(replays: Array, matcher: Matcher) -> Array:
        """Each master task has run that often, or one has begun the next replay."""
        masters = np.flatnonzero(has_role(matcher.standing, Role.MASTER))
        serials, operator = np.unique(matcher.standing["serial"][masters], return_inverse=True)
        least, most = np.full(len(serials), NEVER), np.zeros(len(serials), np.int64)
        np.minimum.at(least, operator, matcher.replays[masters])
        np.maximum.at(most, operator, matcher.replays[masters])
        own = np.searchsorted(serials, replays["serial"])
        done: Array = (least[own] >= replays["replay"]) | (most[own] > replays["replay"])
        return done
