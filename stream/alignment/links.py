"""How two clocks differ, from the ends of the collectives that two devices share."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from ..columns.rows import Array
from .pairing import MAX_DRIFT, NOISE_NS, PROBE_ROWS, SLACK_NS, Guess, guess, pairs
from .rows import Member, Role, by_group, is_direct, neighbours

FEWEST_PAIRS = 4  # fewer say nothing about their scatter
OUTLIER_NS, OUTLIER_MEDIANS = 100_000, 10
COVERED = 0.95
ROUNDS = 8
# Collectives are not the same ones if their ends usually differ by more than this time and this share of their length.
LOOSE, LOOSE_IN_STEP = (50_000, 0.1), (100_000, 0.25)
SURE_SHARE, UNSURE_SHARE = 0.8, 0.4  # of the collectives that must pair up. A group of unknown name may be several
ALL_PAIRS_UP_TO = 8


class Line(NamedTuple):
    """What to add to one clock's time for another's."""

    offset: int = 0
    rate: float = 0
    origin: int = 0

    def drift(self, times: Array) -> Array:
        gained: Array = np.rint((times - self.origin) * self.rate).astype(np.int64)
        return gained

    def at(self, time: int) -> int:
        return self.offset + round((time - self.origin) * self.rate)

    def then(self, other: "Line") -> "Line":
        offset = self.offset + other.at(self.origin + self.offset)
        return Line(offset, self.rate + other.rate + self.rate * other.rate, self.origin)

    def inverse(self) -> "Line":
        return Line(-self.offset, -self.rate / (1 + self.rate), self.origin + self.offset)


class Link(NamedTuple):
    ours: int  # members
    theirs: int
    group: int
    line: Line
    error: int  # anywhere in the span
    scatter: int  # of the ends
    is_sure: bool  # from collectives that end together, in a group of known name
    is_direct: bool
    is_doubtful: bool


class Linker:
    """Each of the `unsure` groups may be several, since its name is cut short or missing."""

    def __init__(self, rows: Array, members: Sequence[Member], unsure: Collection[int], max_skew: int) -> None:
        self._rows, self._members, self._unsure, self._max_skew = rows, members, unsure, max_skew

    def links(self) -> Iterator[Link]:
        rows = self._rows
        for group, places in by_group(rows, rows["role"] == Role.ALL):
            for ours, theirs in _partners(places, group not in self._unsure):
                if found := self._link(group, rows.take(places[ours]), rows.take(places[theirs])):
                    yield found[0]
        for group, places in by_group(rows, is_direct(rows)):
            # A stage's transfers up and down look alike, and fit the next stage's at a wrong offset. But all of the
            # first stage's go to the second, and all that the second has left then go to the third.
            chain = neighbours(list(places), self._members)
            has_one_peer = {ours for ours, _ in chain if not self._members[ours].stage} - {each for _, each in chain}
            for ours, theirs in chain:
                if ours not in has_one_peer:
                    continue
                found = self._link(group, rows.take(places[ours]), rows.take(places[theirs]))
                if found and not found[0].is_doubtful:
                    yield found[0]
                    places[theirs] = np.delete(places[theirs], found[1])
                    has_one_peer.add(theirs)

    def _link(self, group: int, ours: Array, theirs: Array) -> tuple[Link, Array] | None:
        """With the places of their rows that went into it."""
        if not len(ours):
            return None
        who = int(ours["member"][0]), int(theirs["member"][0])
        one, other = (self._members[each] for each in who)
        direct = bool(is_direct(ours)[0])
        is_sure = not direct and group not in self._unsure
        max_skew = self._max_skew if one.is_dated and other.is_dated else None
        share = SURE_SHARE if is_sure or direct else UNSURE_SHARE
        if not (first := guess(ours, theirs, one.is_marked and other.is_marked, max_skew, share)):
            return None
        if not (followed := _follow(ours, theirs, first)):
            return None
        fit, own, found = followed
        ours, theirs = ours.take(own), theirs.take(found)
        shorter = np.minimum(ours["end"] - ours["start"], theirs["end"] - theirs["start"])
        loose_ns, loose_share = LOOSE_IN_STEP if first.is_in_step and not direct else LOOSE
        if fit.typical > max(loose_ns, loose_share * np.median(shorter)):
            return None
        error = fit.scatter
        if len(own) < FEWEST_PAIRS or set(ours["role"].tolist()) in ({Role.SEND}, {Role.RECEIVE}):
            # A steady lag of one side would not show. But neither can have ended before the other began.
            error += max(int((each["end"] - each["start"]).min()) for each in (ours, theirs))
        edges = *one.span, *(edge - fit.line.offset for edge in other.span)
        reach = max(abs(edge - fit.line.origin) for edge in edges)
        error += round(fit.rate_error * reach) + first.doubt
        return Link(*who, group, fit.line, error, fit.scatter, is_sure, direct, bool(first.doubt)), found


def _partners(places: dict[int, Array], is_one_group: bool) -> list[tuple[int, int]]:
    """Enough pairs that one bad capture parts nobody, and few enough for thousands of ranks."""
    present = list(places)
    if len(present) <= ALL_PAIRS_UP_TO:
        return list(combinations(present, 2))
    hub = max(present, key=lambda member: len(places[member]))
    chosen = {*pairwise(present), *((min(hub, each), max(hub, each)) for each in present if each != hub)}
    for power in range(1, len(present).bit_length()) if not is_one_group else ():
        chosen.update(zip(present, present[1 << power :], strict=False))
    return sorted(chosen)


class _Fit(NamedTuple):
    line: Line
    scatter: int
    rate_error: float
    typical: float = 0  # difference of the ends


def _follow(ours: Array, theirs: Array, first: Guess) -> tuple[_Fit, Array, Array] | None:
    """Outward from the probe, since over a long capture the drift exceeds the time between two collectives."""
    fit = _Fit(Line(first.offset, 0, int(ours["end"][first.middle])), 0, MAX_DRIFT)
    radius = PROBE_ROWS // 2
    while True:
        low = max(0, first.middle - radius)
        near, line = ours[low : first.middle + radius], fit.line
        slack = SLACK_NS + fit.scatter + (np.abs(near["end"] - line.origin) * fit.rate_error).astype(np.int64)
        own, found = pairs(near, theirs, line.offset + line.drift(near["end"]), slack)
        if not len(own):
            return None
        fit = _fit(near["end"][own], theirs["end"][found] - near["end"][own])
        if len(near) == len(ours):
            return fit, own, found
        radius *= 4


def _fit(times: Array, gaps: Array) -> _Fit:
    """Least squares that disregards outliers, and believes in drift only as far as the times show one."""
    origin, offset = int(times[len(times) // 2]), int(np.sort(gaps)[len(gaps) // 2])
    x, y = (times - origin).astype(float), (gaps - offset).astype(float)
    rest = y
    for _ in range(ROUNDS):
        scale = max(1.5 * float(np.median(np.abs(rest))), NOISE_NS)
        weights = 1 / (1 + (rest / (2.5 * scale)) ** 2)
        x_mean, y_mean = (float((weights * each).sum() / weights.sum()) for each in (x, y))
        spread = float((weights * (x - x_mean) ** 2).sum()) + (2 * scale / MAX_DRIFT) ** 2
        rate = float((weights * (x - x_mean) * (y - y_mean)).sum()) / spread
        rest = y - y_mean - rate * (x - x_mean)
    rest = np.abs(rest)
    typical = float(np.median(rest))
    usual = rest[rest <= max(OUTLIER_NS, OUTLIER_MEDIANS * typical)]
    scatter = NOISE_NS + float(np.quantile(usual, COVERED)) * (1 + FEWEST_PAIRS / len(usual))
    line = Line(offset + round(y_mean), rate, origin + round(x_mean))
    return _Fit(line, round(scatter), min(MAX_DRIFT, 3 * scale / spread**0.5), typical)
