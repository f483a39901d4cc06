"""Which collectives of two devices are the same ones, when their clocks differ by an unknown amount.

Names cannot tell: their counters restart with each window, ranks may begin a window apart, and NCCL has none. So each
offset that would make some collective end on both at once is tried on a short probe, and the closest fit wins. A
training loop repeats itself, so offsets a step apart may fit equally well. Step numbers, names and the clocks decide
between those, in that order.
"""

from typing import NamedTuple

import numpy as np

from ..columns import MILLISECOND, SECOND, Array
from ..joins import groups
from .rows import Role, is_direct

MAX_DRIFT = 1e-4  # between two hosts' counters, whose crystals are commonly rated at 50 ppm
SLACK_NS = 20_000
NOISE_NS = 1000  # no fit counts as closer than this
PROBE_ROWS, FEWEST_PROBE_ROWS, PROBE_REACH_NS = 48, 8, SECOND // 2
ANCHORS = 4
NEAREST_TRIED, NEAREST_UNDATED, ORDINALS_TRIED = 256, 4096, 8  # to either side
SIGMAS = 2.5  # by which a fit must be worse to be ruled out
AGREEING = 0.75
SHARE_MARGIN = 0.1
DIRECT_GAP_NS = MILLISECOND  # a send and a receive that end further apart are not taken for a pair


class Guess(NamedTuple):
    """Our time plus `offset` is theirs, around our row `middle`."""

    offset: int
    middle: int
    doubt: int  # how far off is another offset that fits as well, and agrees as well with the clocks


def pairs(ours: Array, theirs: Array, shift: Array | int, slack: Array | int) -> tuple[Array, Array]:
    """The places of the rows that are each other's counterparts. Both come by end; our time plus `shift` is theirs."""
    found, gaps, meet = _counterparts(ours, theirs, shift, slack)
    own = np.flatnonzero(meet)
    own = own[np.argsort(np.abs(gaps[own]), kind="stable")]
    own = np.sort(own[np.unique(found[own], return_index=True)[1]])
    return own, found[own]


def guess(ours: Array, theirs: Array, are_marked: bool, max_skew: int | None, least_share: float) -> Guess | None:
    """None if at no offset within `max_skew` that share of our collectives has a counterpart."""
    our_part, their_part = _common(ours, theirs, are_marked)
    places = _probe(ours, our_part)
    reach = NEAREST_UNDATED if max_skew is None else NEAREST_TRIED
    probe, offsets = ours.take(places), _candidates(ours, theirs, places, our_part, their_part, reach)
    if not len(offsets := offsets[np.abs(offsets) <= max_skew] if max_skew is not None else offsets):
        return None
    slack = SLACK_NS + int(MAX_DRIFT * np.ptp(probe["end"]))
    found, gaps, meet = _counterparts(probe, theirs, offsets[:, None], slack)
    ends = probe["end"] + offsets[:, None]
    covered = meet | ((ends >= theirs["start"].min()) & (ends <= theirs["end"][-1]))
    count = meet.sum(axis=1)
    share = count / np.maximum(1, covered.sum(axis=1))

    def agree(column: str) -> Array:
        same = meet & (theirs[column][found] == probe[column])
        agrees: Array = same.sum(axis=1) >= AGREEING * count
        return agrees

    same_steps = agree("step") & are_marked
    alive = (share >= least_share) & (count > 0)
    # Any few rows fit where the ends of two windows are laid over each other.
    alive &= same_steps | (count >= max(min(3, count.max()), count.max() / 4))
    if not alive.any():
        return None
    alive &= share >= share[alive].max() - SHARE_MARGIN
    rest = np.where(meet, gaps, np.nan)[alive]
    centre = np.nanmedian(rest, axis=1)
    offsets, same_steps, same_names = offsets[alive] + centre.astype(np.int64), same_steps[alive], agree("name")[alive]
    misfit = np.nanmean(np.log(np.abs(rest - centre[:, None]) + NOISE_NS), axis=1)
    variance = 1 / np.maximum(count[alive] - 1, 1e-3)
    best = np.argmin(misfit + SIGMAS * np.sqrt(variance))
    alive = misfit - misfit[best] <= SIGMAS * np.sqrt(variance + variance[best])
    if (alive & same_steps).any():
        alive &= same_steps
    chosen = np.lexsort((np.abs(offsets), np.where(same_steps, misfit, 0), ~same_names, ~alive))[0]
    rivals = offsets[alive & (np.abs(offsets) <= 2 * abs(offsets[chosen]))]
    doubt = int(np.abs(rivals - offsets[chosen]).max())
    return Guess(int(offsets[chosen]), int(places[len(places) // 2]), doubt if doubt > slack else 0)


def _keys(rows: Array, mirrored: bool = False) -> Array:
    """Equal for counterparts, if one side's are mirrored."""
    role = rows["role"].astype(np.int64)
    if mirrored:
        role = np.select([role == Role.SEND, role == Role.RECEIVE], [Role.RECEIVE, Role.SEND], role)
    return np.where(is_direct(rows), -role, rows["kind"])


def _counterparts(ours: Array, theirs: Array, shift: Array | int, slack: Array | int) -> tuple[Array, Array, Array]:
    """For each of our rows, at each shift: theirs that ends nearest, how much later, and whether the two overlap."""
    starts, ends = ours["start"] + shift, ours["end"] + shift
    found, by_key = np.full(ends.shape, -1), dict(groups(_keys(theirs, mirrored=True)))
    for key, own in groups(_keys(ours)):
        if (others := by_key.get(key)) is not None:
            times = theirs["end"][others]
            found[..., own] = others[(times[:-1] + np.diff(times) // 2).searchsorted(ends[..., own])]
    gaps = theirs["end"][found] - ends
    meet = (found >= 0) & (theirs["start"][found] <= ends + slack) & (starts <= ends + gaps + slack)
    # A pipeline's stages wait so much that their transfers overlap with nearly anything.
    return found, gaps, meet & ~(is_direct(ours) & (np.abs(gaps) > DIRECT_GAP_NS + slack))


def _common(ours: Array, theirs: Array, are_marked: bool) -> tuple[Array, Array]:
    """The places of each side's rows that the other is likely to have too."""
    steps = np.intersect1d(ours["step"], theirs["step"])
    if are_marked and len(steps := steps[steps >= 0]):
        return np.flatnonzero(np.isin(ours["step"], steps)), np.flatnonzero(np.isin(theirs["step"], steps))
    within = np.flatnonzero((ours["end"] >= theirs["start"].min()) & (ours["start"] <= theirs["end"][-1]))
    return within if len(within) >= PROBE_ROWS else np.arange(len(ours)), np.arange(len(theirs))


def _probe(ours: Array, part: Array) -> Array:
    """Rows near each other in time, so that drift does not blur the fit."""
    distance = np.abs(ours["end"][part] - ours["end"][part[len(part) // 2]])
    count = min(PROBE_ROWS, max(FEWEST_PROBE_ROWS, int((distance <= PROBE_REACH_NS).sum())))
    return np.sort(part[np.argsort(distance, kind="stable")[:count]])


def _candidates(ours: Array, theirs: Array, probe: Array, our_part: Array, their_part: Array, reach: int) -> Array:
    our_keys, their_keys, offsets = _keys(ours), _keys(theirs, mirrored=True), []
    for anchor in np.unique(probe[np.linspace(0, len(probe) - 1, ANCHORS).astype(np.intp)]).tolist():
        end, alike = ours["end"][anchor], their_keys == our_keys[anchor]
        times = theirs["end"][alike]
        nearest, ordinal = times.searchsorted(end), (our_keys[our_part[our_part < anchor]] == our_keys[anchor]).sum()
        in_order = their_part[alike[their_part]][max(0, ordinal - ORDINALS_TRIED) : ordinal + ORDINALS_TRIED]
        offsets += [
            times[max(0, nearest - reach) : nearest + reach] - end,
            theirs["end"][in_order] - end,
        ]
    return np.unique(np.concatenate(offsets))
