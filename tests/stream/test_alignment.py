"""Clocks from collectives, against jobs whose true clocks are known. Every stated error must cover the true one."""

import numpy as np
import pytest

from stepwatch.stream.alignment.clocks import solve
from stepwatch.stream.alignment.links import Line, Link, Linker
from stepwatch.stream.alignment.meetings import Aligned, meet
from stepwatch.stream.alignment.rows import ROW, Member, role_of
from support.merged import MS, US, Training

SEEDS = range(4, 8)
ONE_GROUP = [("allreduce", [(0, 1, 2)])] * 5 + [("allgather", [(0, 1, 2)])]
GRID = [("allreduce", [(0, 1), (2, 3)])] * 4 + [("allgather", [(0, 2), (1, 3)])]
CHAIN = [("allreduce", [(0, 1), (2, 3), (4, 5)]), ("allreduce", [(1, 2), (3, 4)])] * 2


class Solved:
    """`kept` chooses from a rank's events. With `one_name`, all groups of a kind seem the same."""

    def __init__(self, job, kept=lambda rank, events: events, marked=False, one_name=False, max_skew=10**9):
        ids, rows, self.members, self.truth = {}, [], [], []
        for rank, events in enumerate(job.events):
            events = kept(rank, events)
            own = np.zeros(len(events), ROW)
            for row, (step, kind, group, start, end) in zip(own, events, strict=True):
                row["start"], row["end"], row["step"] = (
                    job.clock(rank, start),
                    job.clock(rank, end),
                    step if marked else -1,
                )
                row["kind"] = row["name"] = ids.setdefault(kind, len(ids))
                row["group"], row["role"] = ids.setdefault(kind if one_name else group, len(ids)), role_of(kind)
            own["member"] = rank
            rows.append(own)
            self.members.append(Member(rank, (int(own["start"][0]), int(own["end"][-1])), is_marked=marked))
            self.truth.append((events[0][3], events[-1][4]))
        self.job, self.rows, self.unsure = job, np.concatenate(rows), set(ids.values()) if one_name else set()
        self.links = list(Linker(self.rows, self.members, self.unsure, max_skew).links())
        self.settings = solve(self.links, self.members)

    def off(self, rank):
        setting, clock = self.settings[rank], self.job.clock
        times = [(clock(rank, time), clock(setting.reference, time)) for time in self.truth[rank]]
        return max(abs(own + setting.line.at(own) - wanted) for own, wanted in times)

    def assert_within(self, limit_ns):
        assert [setting.reference for setting in self.settings.values()] == [0] * len(self.members)
        for rank, setting in self.settings.items():
            assert self.off(rank) <= min(setting.error, limit_ns)

    def met(self):
        rows = self.rows.copy()
        for rank, setting in self.settings.items():
            for edge in ("start", "end"):
                own = rows["member"] == rank
                rows[edge][own] += setting.line.offset + setting.line.drift(rows[edge][own])
        errors = np.array([self.settings[rank].error for rank in range(len(self.members))])
        return meet(rows, self.members, Aligned(np.zeros_like(errors), errors), self.links, self.unsure)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("plan", [ONE_GROUP, GRID, CHAIN])
@pytest.mark.parametrize("marked", [True, False])
def test_windows_that_begin_at_different_collectives(plan, marked, seed):
    """The clocks differ by many steps."""
    job = Training(plan, 12, seed, skew_ns=200 * MS)
    Solved(job, lambda rank, events: events[rank * 7 % 11 :][:35], marked).assert_within(50 * US)


@pytest.mark.parametrize("seed", SEEDS)
def test_drift_over_an_hour_is_followed(seed):
    job = Training(ONE_GROUP, 400, seed, work_ns=1500 * MS, jitter=0.001)
    solved = Solved(job)
    solved.assert_within(10 * US)
    assert (solved.met()["size"] == 3).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_lost_collectives_and_late_ends_do_not_move_the_fit(seed):
    random = np.random.default_rng(seed)

    def spoil(rank, events):
        return [(*e[:4], e[4] + 700 * US * (random.random() < 0.1)) for e in events if random.random() > 0.05]

    Solved(Training(ONE_GROUP, 30, seed), spoil).assert_within(10 * US)


@pytest.mark.parametrize("seed", SEEDS)
def test_groups_with_one_name_are_told_apart(seed):
    solved = Solved(Training(GRID, 10, seed, jitter=0.05), marked=True, one_name=True)
    solved.assert_within(50 * US)
    assert (solved.met()["size"] == 2).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_offsets_a_step_apart_that_fit_alike_need_marks_or_a_limit(seed):
    job = Training(ONE_GROUP, 6, seed, jitter=0, skew_ns=2 * MS)
    unsure = Solved(job)
    assert all(unsure.off(rank) < 20 * US for rank in unsure.settings)
    Solved(job, max_skew=5 * MS).assert_within(20 * US)
    Solved(job, marked=True).assert_within(20 * US)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_shared_collective_is_bounded_by_its_length(seed):
    solved = Solved(Training(ONE_GROUP[:1], 1, seed, end_noise_ns=40 * US), marked=True)
    solved.assert_within(200 * US)
    assert solved.settings[1].error > 100 * US


def test_a_broadcast_aligns_nothing():
    assert Solved(Training([("broadcast", [(0, 1)])], 10)).settings == {}


def test_a_skew_past_the_limit_is_not_aligned():
    job = Training(ONE_GROUP, 4)
    job.offsets[2] = 3 * 10**9
    assert set(Solved(job).settings) == {0, 1}
    Solved(job, max_skew=10**10).assert_within(20 * US)


@pytest.mark.parametrize("seed", SEEDS)
def test_another_stretch_of_the_same_loop_does_not_fit(seed):
    job = Training([("allreduce", [(0, 1)])] * 20, 8, seed, jitter=0.1)
    assert Solved(job, lambda rank, events: events[80 * rank :][:60]).settings == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_delay_goes_to_the_rank_that_caused_it(seed):
    """Rank 2 waits for rank 3, and so comes as late to its own second group."""
    solved = Solved(Training(GRID, 10, seed, slow=3), marked=True)
    met, member = solved.met(), solved.rows["member"]
    came_last = np.bincount(member[met["last"] == np.arange(len(met))])
    delays = np.bincount(member, met["own_delay"])
    assert came_last[2] >= 10
    assert delays[3] > 10 * delays[:3].max()


def test_links_that_contradict_each_other_widen_the_errors():
    def link(ours, theirs, offset):
        return Link(ours, theirs, 0, Line(offset), 5 * US, 5 * US, True, False, False)

    members = [Member(clock, (0, 10**9)) for clock in range(4)]
    settings = solve([link(0, 1, 0), link(0, 2, 0), link(1, 2, MS), link(2, 3, 0)], members)
    assert [settings[clock].error > MS for clock in range(4)] == [False, True, True, True]
