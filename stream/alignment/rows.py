"""The collectives of all devices that were recorded together."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..columns.joins import groups
from ..columns.rows import Array, columns
from ..store.op_types import collective_type

# `member` is a place in the list of members. `step` is -1 outside the steps. Texts are ids that all members share.
# Rows can only meet within a `group`, which is the `group_name` if there is one.
ROW = columns(i8="start end step", u8="bytes", u4="member name kind group group_name", u1="role")


class Role(IntEnum):
    ALL = 0  # nobody can finish before everybody has begun
    ROOTED = 1  # the root, or all but the root, may leave early
    SEND = 2
    RECEIVE = 3
    EXCHANGE = 4


_ROLES = {
    **dict.fromkeys(("broadcast", "reduce", "gather", "scatter"), Role.ROOTED),
    **dict.fromkeys(("receive", "recv"), Role.RECEIVE),
    "send": Role.SEND,
}


class Member(NamedTuple):
    """A device. Those of one capture have one clock."""

    clock: int
    span: tuple[int, int]  # the time for which a stated error must hold
    stage: int | None = None
    is_marked: bool = False  # its step numbers are the framework's, and so likely those of its peers
    is_dated: bool = True
    follows_all: bool = False  # every lower rank is a member too


def role_of(kind: str) -> Role:
    word = collective_type(kind).lower()
    return Role.EXCHANGE if word.endswith("sendrecv") else _ROLES.get(word, Role.ALL)


def is_direct(rows: Array) -> Array:
    """Between two members of the group, which no capture names."""
    direct: Array = rows["role"] >= Role.SEND
    return direct


def by_group(rows: Array, wanted: Array) -> Iterator[tuple[int, dict[int, Array]]]:
    """For each group that several members have: the places of each member's wanted rows, by end."""
    places = np.flatnonzero(wanted)
    places = places[np.argsort(rows["end"][places], kind="stable")]
    for group, within in groups(rows["group"][places]):
        own = places[within]
        if len(members := {member: own[each] for member, each in groups(rows["member"][own])}) > 1:
            yield group, members


def neighbours(present: Sequence[int], members: Sequence[Member]) -> list[tuple[int, int]]:
    """Who sends to whom in a group, from the first stage on: the next stage if stages are known, else the next rank."""
    stages: dict[int | None, list[int]] = {}
    for member in present:
        stages.setdefault(members[member].stage, []).append(member)
    if None in stages or len(stages) == 1:
        stages = {place: [member] for place, member in enumerate(present) if members[member].follows_all}
    known = sorted(stage for stage in stages if stage is not None)
    return [pair for stage in known for pair in zip(stages[stage], stages.get(stage + 1, ()), strict=False)]
