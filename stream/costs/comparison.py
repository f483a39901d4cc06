"""Two sets of ranks, A and B, side by side: what changed in the average step, and what cannot be told.

A side's figure is the mean over its ranks of each rank's mean step, so that neither step counts nor unequal stages
weigh in. Noise is the deviation between the steps of one rank, averaged over ranks. Ranks wait for each other, so
more ranks are not taken for more samples.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import fsum, sqrt
from typing import NamedTuple

import msgspec

from ..spikes.baseline import STEP
from ..store.op_types import OTHER
from ..wording import spell
from .totals import BETWEEN, MAX_NAMES, Kind, Rank, Totals, titles

SAME_WORK_SHARE = 0.05  # by which the kernel counts of two captures without marks may differ
# Student's t for 95% on both sides, by degrees of freedom from 1. From there on it is close to 1.96 + 2.6 / degrees.
_T_95 = 12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31
_TABLES = {
    "phases": (Kind.PHASE, "no phases"),
    "op_types": (Kind.OP_TYPE, "no kernels"),
    "collectives": (Kind.COLLECTIVE, "no record of collectives"),
    "launching_ops": (Kind.LAUNCHING_OP, "no kernel that is linked to a framework op"),
    "host_ranges": (Kind.HOST_RANGE, "no host ranges"),
}


class Change(msgspec.Struct):
    name: str
    a_ns: int
    b_ns: int
    change_ns: int
    change_share: float | None  # of A
    a_noise_ns: int | None
    b_noise_ns: int | None
    beyond_noise: bool | None
    a_calls: float | None
    b_calls: float | None


class Summary(msgspec.Struct):
    ranks: int
    steps: int  # of all ranks together
    marked: bool
    left_out: dict[str, int]


class Gap(msgspec.Struct):
    what: str
    why: str


class Comparison(msgspec.Struct, kw_only=True):
    """A table is None if it could not be made. It holds only what changed."""

    a: Summary
    b: Summary
    per: str  # "step", "capture" or "call"
    step: Change | None = None
    phases: list[Change] | None = None
    op_types: list[Change] | None = None
    collectives: list[Change] | None = None
    launching_ops: list[Change] | None = None
    host_ranges: list[Change] | None = None
    ranks: list[Change] | None = None
    not_compared: list[Gap] = []
    notes: list[str] = []
    unfit_for_gate: str | None = None  # why `step` does not show whether B is slower


class _Figure(NamedTuple):
    ns: float
    calls: float
    noise: float | None
    steps: float  # on a rank


class _Side:
    def __init__(self, name: str, ranks: Sequence[Rank]) -> None:
        self.name, self.ranks = name, ranks
        self.is_marked = any(not rank.flaws.unmarked for rank in ranks)

    def knowing(self, kind: Kind) -> list[Totals]:
        return [totals for rank in self.ranks if (totals := rank.totals).knows(kind)]

    def names(self, kind: Kind) -> set[str]:
        return {name for totals in self.knowing(kind) for name in totals.sums[kind]}

    def calls(self, kind: Kind) -> float:
        known = self.knowing(kind)
        return fsum(each.calls(kind, name) for each in known for name in each.sums[kind]) / max(1, len(known))

    def summary(self) -> Summary:
        left_out = sum((rank.left_out() for rank in self.ranks), Counter[str]())
        return Summary(len(self.ranks), sum(rank.totals.count for rank in self.ranks), self.is_marked, dict(left_out))


def _having(sides: Sequence[_Side], what: str, with_reasons: bool = False) -> str:
    reasons = sorted({reason for side in sides for rank in side.ranks for reason in rank.reasons if with_reasons})
    who = f"{sides[0].name} has" if len(sides) == 1 else "A and B have"
    return f"{who} {what} ({'; '.join(reasons)})" if reasons else f"{who} {what}"


def compare(a_ranks: Sequence[Rank], b_ranks: Sequence[Rank]) -> Comparison:
    notes: list[str] = []
    a, b = sides = _alike(_with_marks("A", a_ranks, notes), _with_marks("B", b_ranks, notes), notes)
    per = "call" if a.is_marked != b.is_marked and a.ranks and b.ranks else "step" if a.is_marked else "capture"
    found = Comparison(a=a.summary(), b=b.summary(), per=per, notes=notes)
    # Level0 states no types, and those that its names give are not always the stated ones.
    are_stated = {rank.flaws.level > 0 for side in sides for rank in side.ranks}
    if len(are_stated) > 1:
        notes.append("Only some ranks state op types, as from Level1 on, so all types are taken from kernel names.")
    for table, (kind, lack) in ({"step": (Kind.STEP, "no timed steps")} | _TABLES).items():
        kind = Kind.NAMED_TYPE if kind is Kind.OP_TYPE and False in are_stated else kind
        if why := _obstacle(sides, kind, lack, per):
            found.not_compared.append(Gap(table, why))
        elif kind is Kind.STEP:
            found.step = _change(STEP, *(_figure(side.knowing(kind), kind, STEP) for side in sides))
        else:
            setattr(found, table, _changes(a, b, kind, per))
            notes += _table_notes(a, b, kind, table.replace("_", " "), per)
    found.ranks = _by_rank(a, b) if found.phases is not None else None
    notes += _step_notes(a, b)
    found.unfit_for_gate = found.not_compared[0].why if found.step is None else _unfit(a, b)
    return found


def _with_marks(name: str, ranks: Sequence[Rank], notes: list[str]) -> _Side:
    marked = [rank for rank in ranks if not rank.flaws.unmarked]
    if 0 < len(marked) < len(ranks):
        notes.append(
            f"Left out of {name}, since they have no step marks: {titles([r for r in ranks if r.flaws.unmarked])}."
        )
    return _Side(name, marked or ranks)


def _alike(a: _Side, b: _Side, notes: list[str]) -> tuple[_Side, _Side]:
    """The ranks that both have, if a number means the same place in both jobs."""
    own, others = ({rank.number: rank for rank in side.ranks} for side in (a, b))
    if not (own and others) or (own.keys() == others.keys() and len(a.ranks) == len(b.ranks)):
        return a, b
    shared = own.keys() & others.keys()
    has_moved = any(len({own[number].stage, others[number].stage} - {None}) > 1 for number in shared)
    if None in own or None in others or not shared or has_moved or own.keys() == others.keys():
        if len(a.ranks) + len(b.ranks) > 2 or not (None in own or None in others):
            notes.append(
                f"The ranks do not pair up, so the mean of A's ({titles(a.ranks)}) "
                f"stands against the mean of B's ({titles(b.ranks)})."
            )
        return a, b
    for side in (a, b):
        if alone := [rank for rank in side.ranks if rank.number not in shared]:
            notes.append(f"Left out, since only {side.name} has them: {titles(alone)}.")
    a, b = (_Side(side.name, [rank for rank in side.ranks if rank.number in shared]) for side in (a, b))
    return a, b


def _obstacle(sides: tuple[_Side, _Side], kind: Kind, lack: str, per: str) -> str | None:
    if untimed := [side for side in sides if not side.knowing(Kind.STEP)]:
        return _having(untimed, "no timed steps", with_reasons=True)
    if lacking := [side for side in sides if not side.knowing(kind)]:
        return _having(lacking, lack, with_reasons=kind is Kind.PHASE)
    if per == "call" and kind in (Kind.STEP, Kind.PHASE, Kind.HOST_RANGE):
        return f"{next(side.name for side in sides if not side.is_marked)} has no step marks, and the other has"
    return None


def _figure(ranks: Sequence[Totals], kind: Kind, name: str) -> _Figure:
    noises = [noise for totals in ranks if (noise := totals.deviation(kind, name)) is not None]
    return _Figure(
        fsum(totals.mean(kind, name) for totals in ranks) / len(ranks),
        fsum(totals.calls(kind, name) for totals in ranks) / len(ranks),
        fsum(noises) / len(noises) if noises else None,
        sum(totals.steps[kind] for totals in ranks) / len(ranks),
    )


def _changes(a: _Side, b: _Side, kind: Kind, per: str) -> list[Change]:
    known, changes = (a.knowing(kind), b.knowing(kind)), []
    for name in a.names(kind) & b.names(kind) if per == "call" else a.names(kind) | b.names(kind):
        figures = [_figure(ranks, kind, name) for ranks in known]
        if per == "call":
            figures = [_Figure(each.ns / each.calls, 0, None, 1) for each in figures]
        changes.append(_change(name, *figures))
    return _in_order(changes)


def _in_order(changes: list[Change]) -> list[Change]:
    changed = (each for each in changes if each.change_ns or each.a_calls != each.b_calls)
    return sorted(changed, key=lambda each: (-abs(each.change_ns), each.name))


def _change(name: str, a: _Figure, b: _Figure) -> Change:
    a_ns, b_ns, is_counted = round(a.ns), round(b.ns), bool(a.calls or b.calls)
    margin = _margin(a, b)
    return Change(
        name,
        a_ns,
        b_ns,
        b_ns - a_ns,
        (b_ns - a_ns) / a_ns if a_ns else None,
        None if a.noise is None else round(a.noise),
        None if b.noise is None else round(b.noise),
        None if margin is None else abs(b_ns - a_ns) > margin,
        round(a.calls, 3) if is_counted else None,
        round(b.calls, 3) if is_counted else None,
    )


def _margin(a: _Figure, b: _Figure) -> float | None:
    """The difference of means that noise stays under 19 times in 20, by Welch's test. A lone step borrows its noise."""
    noisy = [(each.noise, each.steps) for each in (a, b) if each.noise is not None]
    if not noisy:
        return None
    if len(noisy) == 1:
        variance, degrees = noisy[0][0] ** 2 * (1 / a.steps + 1 / b.steps), noisy[0][1] - 1
    else:
        variance = sum(noise**2 / steps for noise, steps in noisy)
        degrees = variance and variance**2 / sum((noise**2 / steps) ** 2 / (steps - 1) for noise, steps in noisy)
    whole = max(1, round(degrees))
    return sqrt(variance) * (_T_95[whole - 1] if whole <= len(_T_95) else 1.96 + 2.6 / whole)


def _by_rank(a: _Side, b: _Side) -> list[Change] | None:
    """Compute time: a slow rank lengthens every rank's step, but only its own kernels."""
    own, others = (
        {rank.number: rank for rank in side.ranks if rank.number is not None and rank.totals.knows(Kind.PHASE)}
        for side in (a, b)
    )
    if len(own) < 2 or own.keys() != others.keys():
        return None
    pairs = ((rank, others[number]) for number, rank in own.items())
    return _in_order(
        [_change(pair[0].title, *(_figure([each.totals], Kind.PHASE, "compute") for each in pair)) for pair in pairs]
    )


def _table_notes(a: _Side, b: _Side, kind: Kind, title: str, per: str) -> Iterator[str]:
    own, others = a.names(kind), b.names(kind)
    if own and others and not (own & others) - {OTHER} and own != others:
        yield f"A and B have no {title} in common."
    elif per == "call" and (alone := len(own ^ others)):
        yield f"{alone} of the {title} are on one side only, and are left out."
    for side in (a, b):
        if len(known := side.knowing(kind)) < len(side.ranks):
            yield f"The {title} of {side.name} are those of {len(known)} of its {len(side.ranks)} ranks."
        if any(len(totals.sums[kind]) > MAX_NAMES for totals in known):
            yield f"{side.name} has over {MAX_NAMES:,} {title} on a rank. The later ones count as {OTHER}."


def _step_notes(a: _Side, b: _Side) -> Iterator[str]:
    firsts = [side.name for side in (a, b) if any(rank.flaws.first for rank in side.ranks)]
    if len(firsts) == 1 and a.is_marked and b.is_marked:
        yield f"{firsts[0]} has nothing but windows' first steps, which are often slower than later ones."
    for side in (a, b):
        if BETWEEN in side.names(Kind.ASIDE):
            between = spell(_figure(side.knowing(Kind.ASIDE), Kind.ASIDE, BETWEEN).ns)
            yield f"{side.name} has the device's own step marks. The {between} between its steps count as free time."
        if flawed := [rank for rank in side.ranks if rank.flaws.incomplete]:
            yield _having([side], f"only incomplete steps on {titles(flawed)}", with_reasons=True) + "."


def _unfit(a: _Side, b: _Side) -> str | None:
    for side in (a, b):
        if any(rank.flaws.cut_short for rank in side.ranks):
            return f"the files of {side.name} end before its steps do"
    # A step that has lost its tasks ends with the host's mark, and so may seem shorter than it was.
    blind = [side for side in (a, b) if any(rank.flaws.incomplete and rank.flaws.no_phases for rank in side.ranks)]
    if len(blind) == 1:
        return f"{blind[0].name} has a rank whose steps are all incomplete and without phases"
    if a.is_marked:
        return None
    own, others = a.calls(Kind.OP_TYPE), b.calls(Kind.OP_TYPE)
    if not (own and others):
        return "without step marks or kernels, nothing shows that the captures hold the same work"
    if abs(own - others) > SAME_WORK_SHARE * own:
        return f"the captures have no step marks and hold unlike work: {own:,.0f} and {others:,.0f} kernels"
    return None
