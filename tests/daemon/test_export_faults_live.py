"""The daemon's counters on exports that lack work or have bad times."""

import json

from support.commands import Daemon
from support.exported_job import ON_DEVICE, STEP_NS, job, record, write


def test_the_counters_take_neither_missing_work_nor_a_bad_time_for_a_phase(tmp_path):
    missing = [each for each in job() if not (each.kind in ON_DEVICE and each.step in (2, 3))]
    stretched = job()
    record(stretched, "kernel", 2).duration = 300 * STEP_NS
    record(stretched, "kernel", 3).start = 0
    cases = {"missing": ("database", missing), "unexported": ("op_summary", missing), "bad": ("kineto", stretched)}
    for place, (run, (file_format, records)) in enumerate(cases.items()):
        for each in records:
            each.start += each.start and place * 100 * STEP_NS  # with equal times they would be copies of one capture
        write(file_format, records, tmp_path / f"made/{run}/{run}")
    (totals := tmp_path / "made/totals/rank_1_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (totals / "step_trace_time.csv").write_text("Step,Computing,Communication(Not Overlapped),Free\n1,400,300,100\n")
    (totals.parent / "profiler_info_1.json").write_text(json.dumps({"rank_id": 1}))
    with Daemon(tmp_path) as daemon:
        (tmp_path / "made").rename(daemon.root / "made")
        daemon.wait_until_closed(4)

        def phase_us(run, phase):
            return round(daemon.total("step_phase_seconds_total", run=run, phase=phase) * 1e6)

        for run in cases:
            assert (phase_us(run, "compute"), phase_us(run, "free")) == (4 * 5760, 4 * 1840), run
        assert (daemon.total("steps_total", run="totals"), phase_us("totals", "compute")) == (1, 400)
