"""One window's captures, from their stored collectives to their clocks and the rows of the table."""

import pickle
from collections import Counter
from collections.abc import Sequence
from typing import IO

import numpy as np

from ....exporters.merged.summary import RankSummary, count_waits
from ....exporters.merged.table import CollectivesTable
from ....exporters.writing.output import Options
from ....stream.alignment.clocks import Setting, solve
from ....stream.alignment.links import Line, Linker
from ....stream.alignment.meetings import Aligned, meet
from ....stream.alignment.rows import ROW, Member, is_direct
from ....stream.columns.joins import map_distinct
from ....stream.columns.rows import SECOND, UNSET, Array, join, pick
from ....stream.step_ranges import StepRanges
from ...config import ConfigError
from ...system.safe_text import text_of
from .first_pass import TEXT_COLUMNS, Collectives, near
from .windows import Recording

MAX_ROWS = 2_000_000  # matching holds about 250 bytes for each
SHORT_ID = 3  # the digits of a group's id that are in a collective's name


def step_options(recording: Recording, level: int = 2) -> Options:
    """The options that choose its steps."""
    return Options(steps=StepRanges.of(recording.steps if recording.span else ()), level=level)


class Window:
    """With `moved_to`, it begins at that time in the trace."""

    def __init__(self, recordings: Sequence[Recording], stored: IO[bytes], max_skew: int, moved_to: int | None) -> None:
        self.notes: list[str] = []
        self._recordings, self._max_skew = recordings, max_skew
        self._placed = [0 if each.survey.is_dated else -each.shown[0] for each in recordings]
        self._members: list[Member] = []
        self._texts: dict[str, int] = {}
        self._groups = _full_ids(
            {group for each in recordings if not each.survey.is_gpu for group in each.survey.groups}
        )
        self._group_sizes = Counter(group for each in recordings for group in self._groups_of(each))
        self._unsure: set[int] = set()
        self._rows, self._is_chosen = self._load(stored)
        self._links = list(Linker(self._rows, self._members, self._unsure, max_skew).links())
        self._settings = solve(self._links, self._members)
        for clock, (each, placed) in enumerate(zip(recordings, self._placed, strict=True)):
            setting = self._settings.get(clock)
            each.line = Line(placed, 0, each.shown[0]).then(setting.line if setting else Line())
            each.error = setting.error if setting else None
        if moved_to is not None:
            early = moved_to - min(each.survey.extent[0] + each.line.at(each.survey.extent[0]) for each in recordings)
            for each in recordings:
                each.line = each.line._replace(offset=each.line.offset + early)
        self._add_notes()

    def tabulate(self, table: CollectivesTable, number: int) -> list[RankSummary]:
        """Call this once: it moves the rows to the common clock."""
        rows, clocks = self._rows, [member.clock for member in self._members]
        edges = rows["member"].searchsorted(np.arange(len(clocks) + 1))
        for member, clock in enumerate(clocks):
            own, line = rows[edges[member] : edges[member + 1]], self._recordings[clock].line
            for edge in ("start", "end"):
                own[edge] -= self._placed[clock]
                own[edge] += line.offset + line.drift(own[edge])
        settings = [self._settings.get(clock) or Setting(clock, Line()) for clock in clocks]
        aligned = Aligned(np.array([each.reference for each in settings]), np.array([each.error for each in settings]))
        met = meet(rows, self._members, aligned, self._links, self._unsure)
        summaries = [
            self._summary(clock, device, number)
            for clock, each in enumerate(self._recordings)
            for device in each.survey.devices or (None,)
        ]
        chosen = np.flatnonzero(self._is_chosen)
        count_waits(summaries, rows, met, chosen)
        table.add(summaries, list(self._texts), rows, met, chosen)
        return summaries

    def _load(self, stored: IO[bytes]) -> tuple[Array, Array]:
        """The rows by member, and which are of the chosen steps."""
        parts, chosen, count = [], [], 0
        ranks = {each.survey.rank for each in self._recordings if each.survey.groups}
        first_absent = min(set(range(len(ranks) + 1)) - ranks)
        for clock, (each, placed) in enumerate(zip(self._recordings, self._placed, strict=True)):
            stored.seek(each.stored_at)
            rows, texts = Collectives(*pickle.load(stored))
            (start, end), survey, options = each.shown, each.survey, step_options(each)
            if each.span and not each.steps:
                rows = pick(rows, (rows["end"] >= start - self._max_skew) & (rows["start"] < end + self._max_skew))
                chosen.append((rows["start"] >= start) & (rows["start"] < end))
            else:
                rows = pick(rows, near(rows["step"], options))
                chosen.append(options.steps.mask(rows["step"]))
            if (count := count + len(rows)) > MAX_ROWS:
                raise ConfigError(f"the chosen steps hold over {MAX_ROWS:,} collectives: merge fewer steps or ranks")
            self._share_texts(rows, texts, survey.is_gpu)
            rows["member"] += len(self._members)
            rows["start"] += placed
            rows["end"] += placed
            parts.append(rows)
            span, follows_all = (start + placed, end + placed), survey.rank is not None and survey.rank < first_absent
            member = Member(clock, span, survey.stage, survey.is_marked, survey.is_dated, follows_all)
            self._members += [member] * max(1, len(survey.devices))
        return join(parts, ROW), np.concatenate(chosen)

    def _share_texts(self, rows: Array, texts: list[str], is_gpu: bool) -> None:
        def share(own: int) -> int:
            return self._texts.setdefault(texts[own], len(self._texts))

        for own in np.unique(rows["group"]).tolist():
            group = texts[own] = self._groups.get(texts[own], texts[own])
            if len(group) <= SHORT_ID and not (is_gpu and group):
                self._unsure.add(share(own))
        for column in TEXT_COLUMNS:
            rows[column] = map_distinct(share, np.uint32, rows[column])
        rows["group_name"] = rows["group"]
        # In a job with several groups, each tends to have its own kinds of collective.
        nameless = (rows["group"] == self._texts.get("", UNSET)) & ~is_direct(rows)
        rows["group"][nameless] = rows["kind"][nameless]
        self._unsure.update(np.unique(rows["kind"][nameless]).tolist())

    def _summary(self, clock: int, device: int | None, window: int) -> RankSummary:
        each, setting = self._recordings[clock], self._settings.get(clock)
        survey, (start, end) = each.survey, each.shown
        summary = RankSummary(
            name=f"{each.name} device {device}" if len(survey.devices) > 1 else each.name,
            rank=survey.rank,
            device=device,
            worker=survey.worker,
            run=survey.run,
            path=text_of(survey.source.key),
            window=window,
            steps=list(each.steps),
            duration_ns=end - start,
        )
        if setting:
            middle, reference = (start + end) // 2, self._recordings[setting.reference]
            summary.reference, summary.error_ns = reference.name, setting.error
            summary.offset_ns = each.line.at(middle) - reference.line.offset
            summary.drift_ppm = round(each.line.rate * 1e6, 2)
        else:
            summary.unaligned = self._why_unaligned(each)
        return summary

    def _groups_of(self, recording: Recording) -> set[str]:
        return {self._groups.get(group, group) for group in recording.survey.groups}

    def _why_unaligned(self, recording: Recording) -> str:
        if not (own := self._groups_of(recording)):
            return "it has no collectives" if recording.survey.devices else "it has no device data"
        limit, is_dated = f"{self._max_skew / SECOND:g} s (--max-skew)", recording.survey.is_dated
        if len(self._recordings) == 1:
            return "no other capture has its steps" + (f" within {limit}" if is_dated else "")
        if all(self._group_sizes[group] == 1 for group in own):
            return "it shares no group with the other ranks"
        bound = f" of up to {limit}" if is_dated else ""
        return f"its collectives fit another rank's at no offset{bound}, or at several"

    def _add_notes(self) -> None:
        def say(text: str, clocks: list[int]) -> None:
            if clocks:
                self.notes.append(f"{text}: {', '.join(self._recordings[clock].name for clock in sorted(clocks))}")

        settings = self._settings
        references = list({setting.reference for setting in settings.values()})
        if len(references) > 1:
            say(
                "no collective joins the sets of ranks aligned to these, so the error between the sets is unknown",
                references,
            )
        say(
            "another offset fits as well, and the error allows for it",
            [clock for clock, setting in settings.items() if setting.is_doubtful],
        )
        say(
            "the collectives contradict each other, and the error allows for it",
            [clock for clock, setting in settings.items() if setting.is_disputed],
        )
        if len(self._recordings) > 2 and any(link.group in self._unsure for link in self._links):
            self.notes.append(
                "some groups have no full name, so their ranks were identified by how well their collectives fit"
            )


def _full_ids(groups: set[str]) -> dict[str, str]:
    """For an id that is cut short, the only full one that ends so."""
    endings: dict[str, list[str]] = {}
    for group in groups:
        if len(group) > SHORT_ID:
            endings.setdefault(group[-SHORT_ID:], []).append(group)
    return {short: full[0] for short, full in endings.items() if len(full) == 1}
