"""The Prometheus families. docs/metrics.md describes each."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ..stream.columns import SECOND
from .series import DURATION_BUCKETS, Labels, RankInfo, Series

FORMATS = "op_range", "op_mark", "cpu_ops", "api_event", "task_track", "stars_soc", "control"

# A series' value, or its values by the family's own label. None is unknown, and is left out.
Values = float | Mapping[str, float] | None


@dataclass
class DaemonFigures:
    version: str
    bytes_read: int = 0
    lag_seconds: float = 0
    failures: int = 0
    records: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(FORMATS, 0)))
    decode_errors: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(FORMATS, 0)))
    captures: dict[str, int] = field(default_factory=dict)


def _seconds(ns: int | Mapping[str, int] | None) -> Values:
    if isinstance(ns, Mapping):
        return {key: value / SECOND for key, value in ns.items()}
    return None if ns is None else ns / SECOND


# Name, own label, help, value. A name that ends in _total is a counter.
_OF_SERIES: tuple[tuple[str, str, str, Callable[[Series], Values]], ...] = (
    ("steps_total", "", "Steps that have finished.", lambda s: s.steps),
    ("step_phase_seconds_total", "phase", "Device time by phase.", lambda s: _seconds(s.phase_ns)),
    ("last_step_duration_seconds", "", "The last step's length.", lambda s: _seconds(s.last.duration_ns)),
    ("last_step_phase_seconds", "phase", "The last step's phases.", lambda s: _seconds(s.last.phases())),
    ("last_step_number", "", "The last step's number.", lambda s: s.last.step),
    ("last_step_timestamp_seconds", "", "When the last step ended.", lambda s: s.last_end or None),
    (
        "clock_offset_seconds",
        "",
        "What was added to the device's times in the last step, so that no task precedes its launch.",
        lambda s: _seconds(s.last.clock_offset_ns),
    ),
)
_OF_DAEMON: tuple[tuple[str, str, str, Callable[[DaemonFigures], Values]], ...] = (
    ("build_info", "version", "The version of stepwatch.", lambda d: {d.version: 1}),
    ("read_bytes_total", "", "Bytes read from captures.", lambda d: d.bytes_read),
    ("records_total", "format", "Records decoded.", lambda d: d.records),
    ("decode_errors_total", "format", "Damaged records, and missing or unreadable files.", lambda d: d.decode_errors),
    ("failures_total", "", "Times that a capture could not be processed or written.", lambda d: d.failures),
    ("lag_seconds", "", "The longest that any open capture has gone without being read.", lambda d: d.lag_seconds),
    ("captures", "state", "Captures in the watched folders.", lambda d: d.captures),
)


def families(all_series: Sequence[Series], daemon: DaemonFigures) -> Iterator[Metric]:
    for name, label, help, value in _OF_SERIES:
        yield _family(name, help, Labels._fields, label, ((series.labels, value(series)) for series in all_series))
    durations = HistogramMetricFamily("stepwatch_step_duration_seconds", "The steps' lengths.", labels=Labels._fields)
    ranks = GaugeMetricFamily("stepwatch_rank_info", "What is learnt late.", labels=Labels._fields + RankInfo._fields)
    bounds = [*(str(float(bound)) for bound in DURATION_BUCKETS), "+Inf"]
    for series in all_series:
        buckets = list(zip(bounds, accumulate(series.bucket_counts), strict=True))
        durations.add_metric(series.labels, buckets, series.duration_ns / SECOND)
        ranks.add_metric(series.labels + series.info, 1)
    yield from (durations, ranks)
    for name, label, help, own in _OF_DAEMON:
        yield _family(name, help, (), label, [((), own(daemon))])


def _family(
    name: str, help: str, shared: Sequence[str], label: str, samples: Iterable[tuple[Sequence[str], Values]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"stepwatch_{name}", help, labels=[*shared, label] if label else shared)
    for labels, values in samples:
        if isinstance(values, Mapping):
            for key, value in values.items():
                family.add_metric([*labels, key], value)
        elif values is not None:
            family.add_metric(labels, values)
    return family
