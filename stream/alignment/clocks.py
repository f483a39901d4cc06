"""From links between pairs of devices to one clock for all that they join.

Each clock is set along the chain of links whose errors add up to the least, so a bad link is not used while there is
a way round it. The links that are left over check the result.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .links import Line, Link
from .rows import Member

UNSURE_FACTOR = 4  # two groups may pass for one
LAST_RESORT = 10**12  # a send and its receive need not end together


class Setting(NamedTuple):
    """Add `line` to a clock's times for those of the `reference` clock, which is the first of all that are joined."""

    reference: int
    line: Line
    error: int = 0
    is_doubtful: bool = False  # it rests on a choice between offsets that fit equally well
    is_disputed: bool = False  # other links disagree, by no more than the error


def solve(links: Sequence[Link], members: Sequence[Member]) -> dict[int, Setting]:
    """For each clock that has a link to another."""
    ways: defaultdict[int, list[tuple[int, Line, Link]]] = defaultdict(list)
    for link in links:
        ours, theirs = members[link.ours].clock, members[link.theirs].clock
        if ours != theirs:
            ways[theirs].append((ours, link.line, link))
            ways[ours].append((theirs, link.line.inverse(), link))
    settings: dict[int, Setting] = {}
    used: dict[int, tuple[int, Link]] = {}
    for reference in sorted(ways):
        # A cost, a clock, the clock that leads to it, and the place of that way.
        reached = [(0, reference, reference, -1)]
        while reached:
            cost, clock, parent, way = heapq.heappop(reached)
            if clock in settings:
                continue
            if way < 0:
                settings[clock] = Setting(reference, Line())
            else:
                _, line, link = ways[parent][way]
                before, used[clock] = settings[parent], (parent, link)
                is_doubtful = before.is_doubtful or link.is_doubtful
                settings[clock] = Setting(reference, line.then(before.line), before.error + link.error, is_doubtful)
            for way, (other, _, link) in enumerate(ways[clock]):
                heapq.heappush(reached, (cost + _cost(link), other, clock, way))
    _widen(settings, links, members)
    for clock, (parent, link) in used.items():
        if settings[parent].is_disputed:
            error = max(settings[clock].error, settings[parent].error + link.error)
            settings[clock] = settings[clock]._replace(error=error, is_disputed=True)
    return settings


def _cost(link: Link) -> int:
    return link.error * (1 if link.is_sure else UNSURE_FACTOR) + LAST_RESORT * link.is_direct


def _widen(settings: dict[int, Setting], links: Sequence[Link], members: Sequence[Member]) -> None:
    """Where a link contradicts the solution, there is no telling which end is wrong."""
    before = dict(settings)
    for link in links:
        ends = members[link.ours].clock, members[link.theirs].clock
        if not link.is_sure or ends[0] == ends[1]:
            continue
        ours, theirs = (before[clock] for clock in ends)
        by_link = link.line.then(theirs.line)
        gap = max(abs(by_link.at(time) - ours.line.at(time)) for time in members[link.ours].span)
        for clock in ends if gap > link.error + ours.error + theirs.error else ():
            if clock != ours.reference:
                error = max(settings[clock].error, gap + before[clock].error)
                settings[clock] = settings[clock]._replace(error=error, is_disputed=True)
