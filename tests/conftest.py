import os

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["services.fixtures"]

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--clusters", action="store_true", help="also start real servers and test against them")
    parser.addoption("--huge", action="store_true", help="also run the tests that need several GB")


def pytest_collection_modifyitems(config, items):
    for item in items:
        for option in ("clusters", "huge"):
            if item.get_closest_marker(option) and not config.getoption(option):
                item.add_marker(pytest.mark.skip(reason=f"needs --{option}"))
