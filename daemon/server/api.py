"""/api/v1. docs/api.md describes it."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from http import HTTPStatus

import msgspec

from ...exporters.series.advice_input import rank_of, steps_to_advise_on
from ...exporters.series.api_views import View, kernel_views, series_view, spike_view, step_views
from ...exporters.series.labels import Labels
from ...exporters.series.series import Series
from ...exporters.trace.excerpt import excerpt
from ...stream.costs.advice import advise_runs
from ...stream.costs.pipeline import Shape
from ..live.loop import Service

CAPTURES_LISTED = 100  # of each run: the latest


class ApiError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, service: Service, query: Mapping[str, str]) -> None:
        self._service, self._query, self._lock = service, query, service.registry.lock

    def answer(self, path: str) -> bytes:
        if match := re.fullmatch(r"spikes/([0-9]{1,18})/trace", path):
            return self._trace(int(match[1]))
        handlers = {
            "runs": self._runs,
            "steps": self._steps,
            "spikes": self._spikes,
            "kernels": self._kernels,
            "advice": self._advice,
        }
        if path not in handlers:
            raise ApiError(HTTPStatus.NOT_FOUND, f"there are {', '.join(handlers)} and spikes/<id>/trace")
        return msgspec.json.encode({path: handlers[path]()})

    def _number(self, name: str, default: int | None = None) -> int:
        text = self._query.get(name, str(default))
        if not re.fullmatch("[0-9]{1,18}", text):
            raise ApiError(HTTPStatus.BAD_REQUEST, f"{name} must be a whole number")
        return int(text)

    def _series(self) -> list[Series]:
        """Those that the query's run, worker and device leave."""
        wanted = [(place, self._query[name]) for place, name in enumerate(Labels._fields) if name in self._query]
        with self._lock:
            every = list(self._service.registry.series.values())
        chosen = [series for series in every if all(series.labels[place] == value for place, value in wanted)]
        return sorted(chosen, key=lambda series: (*series.labels[:2], int(series.labels.device or -1)))

    def _runs(self) -> list[View]:
        runs: defaultdict[str, View] = defaultdict(lambda: {"series": [], "captures": []})
        for series in self._series():
            with self._lock:
                runs[series.labels.run]["series"].append(series_view(series, time.time()))
        for capture in sorted(self._service.captures(), key=lambda capture: capture.idle_seconds):
            # A run that has been forgotten is not listed, but one whose captures gave no series is.
            is_listed = capture.named.run in runs or (
                self._query.get("run", capture.named.run) == capture.named.run and capture.is_recent
            )
            if is_listed and len(listed := runs[capture.named.run]["captures"]) < CAPTURES_LISTED:
                listed.append(capture.view())
        return [{"run": name} | run for name, run in sorted(runs.items())]

    def _steps(self) -> list[View]:
        limit, steps = self._number("limit", 10**6), []
        for series in self._series() if limit else ():
            with self._lock:
                steps += step_views(series, limit)
        return steps

    def _spikes(self) -> list[View]:
        limit, chosen = self._number("limit", 10**6), self._series()
        with self._lock:
            found = [(series, spike) for series in chosen for spike in series.monitor.spikes]
        return [spike_view(*pair) for pair in sorted(found, key=lambda pair: -pair[1].time)[:limit]]

    def _kernels(self) -> list[View]:
        number, chosen = self._number("step"), self._series()
        if len(chosen) != 1:
            status = HTTPStatus.BAD_REQUEST if chosen else HTTPStatus.NOT_FOUND
            raise ApiError(status, f"run, worker and device must name one series, and name {len(chosen)}")
        with self._lock:
            monitor = chosen[0].monitor
            kept = [*(each for spike in monitor.spikes for each in spike.around), *monitor.window.steps()]
        for step, links, _ in reversed(kept):
            if step.step == number and links:
                return kernel_views(links)
        raise ApiError(HTTPStatus.NOT_FOUND, f"the links of step {number} are not in memory")

    def _advice(self) -> list[View]:
        number, step, stages, microbatches = (
            self._number(name) if name in self._query else None for name in ("rank", "step", *Shape._fields)
        )
        if 0 in (stages, microbatches):
            raise ApiError(HTTPStatus.BAD_REQUEST, "stages and microbatches must be at least 1")
        ranks = []
        chosen = [series for series in self._series() if number is None or series.info.rank == str(number)]
        for series in chosen:
            # Finished steps never change, so only the copy needs the lock.
            with self._lock:
                steps = steps_to_advise_on(series, step, len(chosen))
            ranks += [(series.labels.run, rank_of(series, steps))] if steps else []
        return list(msgspec.to_builtins(advise_runs(ranks, Shape(stages, microbatches))))

    def _trace(self, identity: int) -> bytes:
        chosen = self._series()
        with self._lock:
            around = [
                each for s in chosen for spike in s.monitor.spikes if spike.id == identity for each in spike.around
            ]
        if not around:
            raise ApiError(HTTPStatus.NOT_FOUND, f"the trace of spike {identity} is not in memory")
        return excerpt(around)
