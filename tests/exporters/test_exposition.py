"""Our lines of metrics are those that prometheus-client would write."""

from types import SimpleNamespace

import pytest
from prometheus_client import exposition, parser
from prometheus_client.openmetrics import exposition as open_exposition
from prometheus_client.openmetrics import parser as open_parser

from stepwatch.exporters.prometheus.metrics import DaemonMetrics, metrics_text
from stepwatch.exporters.series.labels import Labels, RankInfo
from stepwatch.exporters.series.series import Arrival, Series
from stepwatch.stream.results import Finished
from stepwatch.stream.simulator import Job
from support.engine import fed, files_of, simulated

ODD = 'a "b" \\n {0} {} \n é,'


@pytest.mark.parametrize("is_open", [False, True])
def test_the_library_reads_the_text_and_writes_it_back_the_same(is_open):
    every = [Series(Labels(ODD, "w", device), 8, 300) for device in ("", "0")]
    every[1].learn(RankInfo(version=ODD))
    every[1].learn_memory({ODD: 2**40}, 1)
    for found in fed(files_of(simulated(Job())[0]), keep_links=True).finish():
        if isinstance(found, Finished):
            every[1].count(found, Arrival(1, 1, False))
    text = metrics_text(every, DaemonMetrics("1.0"), 2, is_open) + "# EOF\n" * is_open
    families = list((open_parser if is_open else parser).text_string_to_metric_families(text))
    again = (open_exposition if is_open else exposition).generate_latest(SimpleNamespace(collect=lambda: families))
    assert again.decode() == text
    (memory,) = next(family.samples for family in families if family.name == "stepwatch_memory_bytes")
    assert (memory.labels, memory.value) == ({"run": ODD, "worker": "w", "device": "0", "kind": ODD}, 2**40)
