"""Large captures for the benchmarks. `python tests/benchmarks/inputs.py FOLDER` makes them once."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.stream.simulator import Job, Write, simulate
from support.traces import load, write_repeated

BUSY = {"stages": 1, "replicas": 1, "layers": 8, "microbatches": 4, "kernel_ns": 30_000, "run_ahead": 1}
SIMULATED = {
    "mindspore-1gb": Job(**BUSY, steps=2400),
    "torch-level1": Job(**BUSY, steps=150, framework="torch", level=1, details=True),
    "device-only": Job(**BUSY, steps=600, framework="none", marks="device"),
}
# Real traces, and the name and megabytes of each when it is repeated.
EXPORTED = {
    "pt-2rank-level1/text/rank0*/*/trace_view.json": ("trace-view-2gb/trace_view.json", 2000),
    "pt-5step/*/*/trace_view.json": ("trace-view-5step/trace_view.json", 300),
    "qwen-910b-level0/expected/analyser*/msprof.json.gz": ("msprof-json/msprof_1.json", 300),
    "kineto-gpu/*.json.gz": ("kineto/rank0.json", 300),
}


def export(msprof, folder):
    """Each form that msprof itself makes of the 75 MB capture, alone."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prof = shutil.copytree(next(folder.glob("qwen-x50/*/PROF_*")), Path(scratch, "PROF_1"))
        for kind in ("timeline", "summary"):
            subprocess.run([msprof, "export", kind, "-dir", prof], check=True, capture_output=True)
        for form, pattern in {"db": "msprof_*.db", "json": "*/msprof_[0-9]*.json", "csv": "*/op_summary_*.csv"}.items():
            (folder / f"exported-{form}").mkdir()
            shutil.move(next(prof.glob(pattern)), folder / f"exported-{form}")


def make(folder):
    for name, job in SIMULATED.items():
        for item in simulate(job) if not (folder / name).exists() else ():
            if isinstance(item, Write):
                path = folder / name / item.path
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(item.data)
    if captures := os.environ.get("STEPWATCH_CAPTURES"):
        tools, qwen = Path(captures).parent / "tools", next(Path(captures).glob("qwen-910b-level0/PROF_*"))
        for times in (1, 50, 700):
            if not (target := folder / f"qwen-x{times}").exists():
                subprocess.run(
                    [sys.executable, tools / "repeat_msprof.py", qwen, target / "PROF_1", str(times)], check=True
                )
        for pattern, (name, megabytes) in EXPORTED.items():
            if not (folder / name).exists():
                write_repeated(load(next(Path(captures).glob(pattern))), folder / name, megabytes)
        if (msprof := os.environ.get("STEPWATCH_MSPROF")) and not (folder / "exported-db").exists():
            export(msprof, folder)
        if (python := os.environ.get("STEPWATCH_MINDSPORE")) and not (target := folder / "mindspore-cpu").exists():
            options = (
                "--op-range --handler raw --net mlp --wait 0 --warmup 0 --active 6000 --repeat 1 --steps 6000 --sleep 0"
            )
            subprocess.run([python, tools / "train_mindspore_cpu.py", target, *options.split()], check=True, cwd=folder)


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
