"""One job's requests: follows its file and its windows, and says what came of each.

A request is pending until a window answers it (served), its time runs out (ignored), or the file no longer holds it
(replaced). Whoever asked, nothing else is asked for while one is pending or a window is open.
"""

from collections import Counter
from collections.abc import Callable
from logging import INFO, WARNING
from math import inf
from pathlib import Path
from statistics import median

from ...stream.columns.rows import SECOND
from ..config import TriggerSettings
from ..discovery.names import named
from ..system.processes import ProcessFinder, is_pid_in_use
from ..system.safe_text import text_of
from .config_dialects import Form
from .observed_windows import Seen, WindowSource
from .request_file import Missing, RequestFile
from .saved_state import OTHER, SPIKE, Memory, Request, Window
from .step_estimate import Aim, Aiming

SERVED, IGNORED, REPLACED = OUTCOMES = "served", "ignored", "replaced"
RANKS_APART_SECONDS = 60  # ranks begin one window within this
CLOCKS_APART_SECONDS = 2
FOUND_WITHIN_SECONDS = 600  # a large tree on NFS is searched seldom
# A window on a CPU target has no end marker. It is over after a silence: a short one if all its steps have come.
SHORT_SILENCE_SECONDS, LONG_SILENCE_SECONDS = 2, 10
ABANDONED_SECONDS = 3600  # an open window that has written nothing
RENEW_SECONDS = 120
LEAST_PACE = 1e-4


class Job:
    """`say` takes a log level and a line. `save` is called before each write, so that a kill forgets no loan."""

    def __init__(
        self,
        settings: TriggerSettings,
        memory: Memory,
        sight: WindowSource,
        say: Callable[[int, str], None],
        save: Callable[[], None] = lambda: None,
    ) -> None:
        self.settings, self.memory, self.sight = settings, memory, sight
        self._say, self._save = say, save
        self.asked: Counter[str] = Counter()  # by reason
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by reason and outcome
        self.profiled_steps = 0
        self._began, self._looked_at = inf, -inf
        self._scope: tuple[str | None, ...] = ()

    def follow(self, now: float) -> RequestFile:
        """Takes in what has happened. Raises Untouched."""
        memory, self._began = self.memory, min(self._began, now)
        try:
            file = RequestFile(self.settings.file)
        except Missing:
            memory.file_ns = 0
            raise
        self._follow_windows(file.form, now)
        if file.status.st_mtime_ns != memory.file_ns:
            self._follow_edit(file, now)
            self._follow_windows(file.form, now)
        if memory.last and memory.last.pid and not (memory.open or memory.has_ended or self.is_alive):
            self._say(INFO, "the job has ended; the next one is taken to count its steps from 1")
            self._end_job(now)
        if (request := memory.request) and now > request.give_up_at:
            memory.misses += request.is_ours
            self._settle(IGNORED, f"no window came for {request} in {now - request.asked_at:.0f} s", WARNING)
        return file

    @property
    def is_busy(self) -> bool:
        return bool(self.memory.request or self.memory.open)

    @property
    def is_alive(self) -> bool:
        last = self.memory.last
        return bool(last and last.pid and not self.memory.has_ended and is_pid_in_use(last.pid))

    def aiming(self, now: float) -> Aiming:
        return Aiming(self.memory, self.settings, self.is_alive, now)

    def aim(self, form: Form, now: float, earliest: int = 0) -> Aim:
        aiming = self.aiming(now)
        return aiming.at_once() if form.takes_now else aiming.ahead(earliest)

    def ask(self, file: RequestFile, reason: str, aim: Aim, steps: int, level: int | None, now: float) -> Request:
        memory, form, earlier = self.memory, file.form, self.memory.loans
        form.give_back(earlier)
        loans = form.ask(aim.start, steps, level)
        memory.loans = earlier + loans
        self._save()
        try:
            memory.file_ns = file.replace()
        except OSError:
            memory.loans = earlier
            raise
        if self.aiming(now).begins_a_round:
            memory.round_began = now
        memory.loans = loans
        memory.request = Request(
            reason=reason, start=aim.start, steps=steps, level=form.level, asked_at=now, give_up_at=aim.give_up_at
        )
        self.asked[reason] += 1
        return memory.request

    def renew(self, file: RequestFile, now: float) -> None:
        """torch_npu ignores a file that is older than the job."""
        request, is_old = self.memory.request, now - file.status.st_mtime > RENEW_SECONDS
        if request and request.is_ours and request.start and file.form.is_torch and is_old:
            self.memory.file_ns = file.replace()

    def tidy(self, file: RequestFile) -> None:
        """Takes back a request of ours, and the keys that it changed. Someone else's request stays as it is."""
        memory, form = self.memory, file.form
        if memory.request and not memory.request.is_ours:
            return
        if memory.request or memory.loans:
            was_numbered = form.start is not None
            form.give_back(memory.loans)
            form.withdraw()
            # To the oldest torch_npu, any change that it notices is a request.
            memory.file_ns = file.replace(unnoticed=form.is_torch and not (memory.request and was_numbered))
            memory.request, memory.loans = None, []

    def _settle(self, outcome: str, line: str, level: int = INFO) -> None:
        request, self.memory.request = self.memory.request, None
        if request and request.is_ours:
            self.outcomes[request.reason, outcome] += 1
            self._say(level, line)

    def _end_job(self, next_from: float) -> None:
        memory = self.memory
        if memory.request and memory.request.is_ours:
            self._settle(IGNORED, f"the job ended before {memory.request}")
        memory.has_ended, memory.search_from, memory.misses, memory.open = True, next_from, 0, None

    def _follow_edit(self, file: RequestFile, now: float) -> None:
        memory, form, edited_at = self.memory, file.form, min(now, file.status.st_mtime)
        is_first_look, memory.file_ns = not memory.file_ns, file.status.st_mtime_ns
        if memory.search_from is None:
            memory.search_from = edited_at
        request, window = memory.request, memory.open or memory.last
        if request and form.start and (request.start, request.steps) == (form.start, form.steps):
            return
        self._settle(REPLACED, f"the request for {request} was replaced by someone else's edit")
        is_new = not window or edited_at > window.opened_at
        if form.asks and is_new and not (window and form.start and window.start == form.start):
            memory.request = Request(
                reason=OTHER,
                start=form.start,
                steps=form.steps,
                level=form.level,
                asked_at=edited_at,
                give_up_at=self.aiming(now).patience_with(form.start, edited_at),
            )
        elif form.is_unused and is_new and (is_first_look or not window) and not self.is_alive:
            self._end_job(edited_at)  # a later job has written the file anew

    def _is_own(self, seen: Seen, form: Form) -> bool:
        if named(seen.source, seen.run).framework != form.framework or not (form.is_torch or seen.stated_steps):
            return False
        if self.settings.run:
            return seen.run == self.settings.run
        return not form.output or seen.source.folder.is_relative_to(Path(form.output).resolve())

    def _follow_windows(self, form: Form, now: float) -> None:
        memory = self.memory
        latest, scope = memory.open or memory.last, (self.settings.run, form.output, form.framework)
        since = latest.opened_at if latest else -inf
        if not memory.open and scope == self._scope:
            since = self._looked_at  # there may be thousands of old captures
        self._scope, self._looked_at = scope, now
        recent = self.sight.captures(now - since + FOUND_WITHIN_SECONDS)
        own = sorted((seen for seen in recent if self._is_own(seen, form)), key=lambda seen: seen.stamp)
        for seen in own:
            self._take_in(seen, form, now)
        if window := memory.open:
            parts = [seen for seen in own if window.stamps.get(_process(seen)) == seen.stamp]
            is_dead = window.pid and not is_pid_in_use(window.pid)
            if is_dead or all(_is_over(seen, window) for seen in parts):
                self._close(window, parts, form, now)

    def _take_in(self, seen: Seen, form: Form, now: float) -> None:
        memory, process, stated = self.memory, _process(seen), seen.stated_steps
        latest, start = memory.open or memory.last, stated.start if stated else None
        if latest and seen.stamp <= latest.stamps.get(process, ""):
            return
        opened_at = seen.opened_at
        if latest and process not in latest.stamps:
            if abs(opened_at - latest.opened_at) < RANKS_APART_SECONDS and start in (None, latest.start):
                latest.stamps[process] = seen.stamp
                return
            if opened_at < latest.opened_at:
                return
        if memory.open:
            self._close(memory.open, [], form, now)
        name, folder = named(seen.source, seen.run), seen.source.folder
        found = ProcessFinder().find(name.pid, name.worker or "", folder, now) if name.pid else ()
        memory.open = window = Window(
            folder=text_of(folder),
            run=seen.run,
            opened_at=opened_at,
            start=start,
            steps=len(stated) if stated else form.steps + form.warmup,
            level=form.level,
            is_deep=bool(memory.last and form.level > memory.last.level),
            stamps={process: seen.stamp},
            pid=found[0].pid if len(found) == 1 else None,
        )
        request = memory.request
        if request and opened_at > request.asked_at - CLOCKS_APART_SECONDS and start in (None, request.start):
            window.start, window.is_deep = request.start, window.is_deep or request.reason == SPIKE
            self._settle(SERVED, f"the job has begun {request}, in {window.folder}")

    def _close(self, window: Window, parts: list[Seen], form: Form, now: float) -> None:
        """Learns the job's step and pace, and charges the budget."""
        memory, last = self.memory, self.memory.last
        counted = min(window.steps, max((seen.steps for seen in parts), default=0))
        steps = self.sight.steps(window.run, counted) if counted else []
        if durations := [step.duration_ns for step in steps[1:] or steps if step.duration_ns]:
            memory.profiled_pace = max(LEAST_PACE, median(durations) / SECOND)
        elif parts and not self.settings.step_seconds:
            written_at = now - min(seen.idle_seconds for seen in parts)
            memory.profiled_pace = max(LEAST_PACE, (written_at - window.opened_at) / window.steps)
        # The oldest torch_npu counts each window's steps from 0.
        if window.start is None and steps and (steps[0].step or 0) > form.warmup:
            window.start = (steps[0].step or 0) - form.warmup
        between, memory.measured_pace = self.aiming(window.opened_at).steps_since_last, None
        if last and last.start and window.start:
            if last.stamps.keys() & window.stamps.keys() and window.start > last.start:
                between = window.start - last.start
                memory.measured_pace = max(LEAST_PACE, (window.opened_at - last.opened_at) / between)
            else:
                between = min(between, window.start)  # how far the earlier job got is unknown
        if window.start and memory.profiled_pace and not memory.measured_pace:
            # Another upper bound, with start-up in it. The job may be older than its file, so it must be near.
            since_birth = (window.opened_at - (memory.search_from or now)) / window.start
            if memory.profiled_pace / 10 < since_birth < memory.profiled_pace:
                memory.profiled_pace = since_birth
        memory.owed_steps = max(0, memory.owed_steps - between * self.settings.budget_percent / 100) + window.steps
        memory.open, memory.last, memory.misses = None, window, 0
        if memory.has_ended and (window.pid or window.opened_at > (memory.search_from or 0)):
            memory.has_ended = False
        if window.opened_at >= self._began:
            self.profiled_steps += window.steps


def _process(seen: Seen) -> str:
    name = named(seen.source, seen.run)
    return f"{name.worker}_{name.pid}"


def _is_over(seen: Seen, window: Window) -> bool:
    if not seen.has_data:
        return seen.is_closed or seen.idle_seconds > ABANDONED_SECONDS
    silence = SHORT_SILENCE_SECONDS if seen.steps >= window.steps else LONG_SILENCE_SECONDS
    return seen.is_closed or seen.idle_seconds >= silence
