import os
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import settings

from cluster.launch.ray_cluster import LOOPBACK_ONLY, NO_REPORTS
from cluster.launch.redis_server import ensure_redis, start_redis

os.environ |= NO_REPORTS | LOOPBACK_ONLY
for variable in ("WARMPOD_API_KEY", "WARMPOD_ADMIN_KEY"):
    os.environ.pop(variable, None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out the tests that start an engine")
    parser.addoption("--all", action="store_true", help="add the long tests")


def pytest_collection_modifyitems(config, items):
    left_out = {"engine", "long"} if config.getoption("--fast") else set() if config.getoption("--all") else {"long"}
    dropped = [item for item in items if left_out & {marker.name for marker in item.iter_markers()}]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def _private_digests(tmp_path_factory):
    """Digests of the tests' short-lived weights stay out of the user's cache."""
    os.environ["WARMPOD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _private_state_of_module(tmp_path_factory):
    """Usage and logs stay out of the user's folder, also those of a cluster that a whole module shares."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _private_state_of_test(monkeypatch):
    """No test finds another's usage."""
    monkeypatch.setenv("XDG_STATE_HOME", f"{os.environ['XDG_STATE_HOME']}/{uuid.uuid4().hex}")


@pytest.fixture(scope="module")
def running():
    """Holds a module's cluster, so that its last test can stop that one and start another."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def redis_server(tmp_path):
    url, process = start_redis(ensure_redis(print), tmp_path)
    process.url = url
    yield process
    process.kill()
    process.wait()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def folder(kind):
        from cluster.cli.tiny_model import write_tiny_model

        if not (root / kind).exists():
            write_tiny_model(kind, root / kind)
        return str(root / kind)

    return folder
