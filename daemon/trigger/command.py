"""`stepwatch capture`: one window, now. The budget does not hold it back, but a daemon charges it afterwards."""

import time
from contextlib import suppress
from logging import WARNING
from math import inf
from pathlib import Path

import click

from ..access import Client
from ..config import Config, ConfigError
from ..text import printable
from .aim import Aim
from .job import REPLACED, SERVED, Job
from .memory import COMMAND, Memory
from .request_file import RequestFile
from .settings import TriggerSettings
from .sight import ApiSight, DiskSight, Sight

LOOK_SECONDS = 0.5


def chosen_job(config: Config, folder: str | None, run: str | None) -> TriggerSettings:
    if folder:
        named = TriggerSettings(path=folder, run=run)
        return next((each for each in config.trigger if each.file == named.file and run in (None, each.run)), named)
    sections = [each for each in config.trigger if run in (None, each.run)]
    if len(sections) == 1:
        return sections[0]
    runs = ", ".join(each.run for each in config.trigger if each.run)
    raise ConfigError("name the FOLDER of profiler_config.json" + f", or one of these with --run: {runs}" * bool(runs))


def sight_for(config: Config, settings: TriggerSettings, captures: Path | None) -> Sight | None:
    output = RequestFile(settings.file).form.output
    if captures:
        return DiskSight([captures.resolve()])
    try:
        client = Client(config.running_state_folder)
        client.json("steps", limit=0)
    except OSError:
        roots = [output] if output else [each.path for each in config.watches]
        return DiskSight([Path(each).resolve() for each in roots]) if roots else None
    return ApiSight(client)


class Capturing:
    def __init__(self, settings: TriggerSettings, sight: Sight | None, start: int | None, replace: bool) -> None:
        self._job = Job(settings, Memory(), sight or DiskSight([]), _say)
        self._can_see, self._start, self._replace = sight is not None, start, replace

    def ask(self) -> None:
        for loan in self._first_request().loans:
            _say(WARNING, f"{loan.key} stays {loan.ours} in the file; with --wait it would be put back")

    def ask_and_wait(self, seconds: float | None) -> None:
        if not self._can_see:
            raise ConfigError("--wait needs a running daemon, or --captures with the folder that the job writes to")
        job, deadline = self._job, time.monotonic() + (seconds or inf)
        memory = self._first_request()
        try:
            while memory.open or not job.outcomes[COMMAND, SERVED]:
                if time.monotonic() > deadline:
                    raise click.ClickException(f"no window {'ended' if memory.open else 'came'} in {seconds:g} s")
                time.sleep(LOOK_SECONDS)
                file = job.follow(time.time())
                if job.outcomes[COMMAND, REPLACED]:
                    raise click.ClickException("no window came")
                if not (job.is_busy or job.outcomes[COMMAND, SERVED]):
                    self._request(file)
        finally:
            with suppress(OSError):
                job.tidy(job.follow(time.time()))
        assert memory.last
        click.echo(printable(f"the window has ended: {memory.last.folder}"))

    def _first_request(self) -> Memory:
        job, now = self._job, time.time()
        file, memory = job.follow(now), job.memory
        step = job.aiming(now).current_step
        if not (self._start or step or file.form.takes_now):
            raise ConfigError(
                f"this {file.form.framework} file must name a step, and no window of the job shows where it is: "
                "give --start-step, with a step that the job will reach in some seconds"
            )
        pending = memory.request
        is_ahead = pending and step and (pending.start or inf) > step
        if (memory.open or is_ahead) and not self._replace:
            cause = "a window is open" if memory.open else f"a request for {pending} is pending"
            raise click.ClickException(f"{cause}: wait for it, or give --replace")
        if pending:
            _say(WARNING, f"this replaces a request for {pending}")
        if self._start and step and self._start <= step:
            _say(WARNING, f"the job seems to be past that step, near step {step}")
        self._request(file)
        return memory

    def _request(self, file: RequestFile) -> None:
        job, now = self._job, time.time()
        if self._start and job.asked:
            raise click.ClickException("no window came")
        aim = Aim(self._start, inf) if self._start else job.aim(file.form, now)
        request = job.ask(file, COMMAND, aim, job.settings.steps, job.settings.level, now)
        step = job.aiming(now).current_step
        where = f"; if the job has kept its pace, it is near step {step}" if step else ""
        click.echo(printable(f"asked {file.form.framework} for {request}, in {file.path}{where}"))


def _say(level: int, line: str) -> None:
    click.echo(printable(f"warning: {line}" if level >= WARNING else line), err=True)
