"""Writes exporters/assets/grafana/dashboards. Run it as `python tests/dashboards/build.py`."""

import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from dashboards import daemon, fleet, run

FOLDER = Path(__file__).resolve().parents[2] / "exporters/assets/grafana/dashboards"
BUILDERS = {"fleet": fleet.build, "run": run.build, "daemon": daemon.build}


def encode(model):
    return JSONEncoder(sort_keys=True, indent=2).encode(model) + "\n"


if __name__ == "__main__":
    for name, build in BUILDERS.items():
        (FOLDER / f"{name}.json").write_text(encode(build()))
