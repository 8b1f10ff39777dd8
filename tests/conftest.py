import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
_NOT_INHERITED = ("SHAPESERVE_", "AWS_", "AZURE_", "GOOGLE_")
for variable in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
    del os.environ[variable]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
# Or it draws constants from those of our modules that earlier tests happen to have imported.
providers.is_local_module_file = lambda path: False
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--no-fast-lane", action="store_true", help="Serve everything through ASGI.")
    parser.addoption("--device", help="A real GPU for the tests that use a software driver.")


def pytest_configure(config):
    if config.getoption("--no-fast-lane"):
        os.environ["SHAPESERVE_FAST_LANE"] = "false"


def pytest_make_parametrize_id(val, argname):
    # Bytes may hold a time or a nonce, and parallel workers must agree on every test's name.
    return argname if isinstance(val, bytes) else None


@pytest.fixture
def state_home(tmp_path, monkeypatch):
    """Where a URL's state and downloads go by default."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))
    return tmp_path / "state-home/shapeserve"


@pytest.fixture
def serve():
    """Starts real server processes, and stops them when the test ends."""
    from tests.support.server import Server

    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(Server(*arguments, **options))
