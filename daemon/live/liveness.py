"""Keeps a series' state true between the writes of its job: does the process run, and could we see it write?"""

import os

from ...exporters.series.run_state import RunState
from ..system.clock import Clock
from ..system.processes import are_running
from .series_owners import Tenure

CATCH_UP_SECONDS = 10  # The time that the daemon gets to read a job's files before it calls the job silent.
FOLDER_CHECK_SECONDS = 2
CPU_SAMPLE_SECONDS = 60
BUSY_SHARE = 0.01  # Of one core. A job that trains uses far more.


def check_job(tenure: Tenure, clock: Clock, is_behind: bool) -> bool:
    """Returns whether the stored state has changed. `is_behind` says that some captures wait to be read."""
    activity, now = tenure.series.activity, clock.time()
    was_running = activity.progress.is_running
    if tenure.job.candidates and was_running is not False:
        activity.progress.is_running = are_running(tenure.job.candidates)
    if activity.progress.is_running:
        _sample_cpu(tenure, clock.monotonic())
    if (is_behind and now < activity.unread_until) or _is_out_of_sight(tenure, clock):
        activity.unread_until = max(activity.unread_until, now + CATCH_UP_SECONDS)
    return activity.progress.is_running != was_running


def _sample_cpu(tenure: Tenure, now: float) -> None:
    earlier, activity = tenure.cpu_sample, tenure.series.activity
    if earlier and now - earlier[0] < min(CPU_SAMPLE_SECONDS, activity.least_patience):
        return
    used = sum(each.cpu_seconds() or 0 for each in tenure.job.candidates)
    tenure.cpu_sample = now, used
    if earlier:
        activity.is_busy = used - earlier[1] > BUSY_SHARE * (now - earlier[0])


def _is_out_of_sight(tenure: Tenure, clock: Clock) -> bool:
    """Whether a silent job may be writing where the daemon cannot look."""
    if tenure.folder is None or clock.monotonic() - tenure.checked_at < FOLDER_CHECK_SECONDS:
        return False
    tenure.checked_at = clock.monotonic()
    state = tenure.series.activity.state_by_files(clock.time())
    if state not in (RunState.HUNG, RunState.KILLED, RunState.OVERDUE):
        return False
    try:
        os.scandir(tenure.folder.parent if state == RunState.OVERDUE else tenure.folder).close()
    except FileNotFoundError:
        return False  # Old captures are often deleted, and the job would make its folder again.
    except OSError:
        return True
    return False
