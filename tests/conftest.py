import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.perfetto import Perfetto

pytest_plugins = ["support.quick_tier", "support.stored_answers"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def captures():
    """The folder of real captures, which are not part of the project."""
    return Path(os.environ.get("STEPWATCH_CAPTURES") or pytest.skip("STEPWATCH_CAPTURES is not set")).resolve()


@pytest.fixture(scope="session")
def qwen(captures):
    return next(captures.glob("qwen-910b-level0/PROF_*"))


@pytest.fixture(scope="module")
def perfetto():
    with Perfetto() as browser:
        yield browser
