"""A cluster whose `log_dir` is full from its start, with a key in its environment and no pooled cache."""

import psutil
import pytest

from tests.support.client import wait_for
from tests.support.disks import fill, small_disk
from tests.support.real import Command, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

KEYS = {"ONES": "s3cret-one", "WARMPOD_VIEW_KEY": "s3cret-view"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    with small_disk() as logs:
        fill(logs)
        settings = {"pods": 1, "log_dir": str(logs), "admin_key": "s3cret-admin", "tenants": {"one": "${ONES}"}}
        environment = KEYS | {"SPT_NOENV": "1"}  # or a process that sets its title hides its environment
        with real_cluster(
            tmp_path_factory.mktemp("full"), tiny_model("gdn"), environment=environment, **settings
        ) as client:
            client.logs = logs
            yield client


def test_it_serves_and_status_names_the_folder_until_that_has_room(cluster):
    cluster.complete([1, 2, 3])
    [problem] = wait_for(lambda: cluster.status()["problems"])
    assert f"{cluster.logs}: No space left on device" in problem
    (cluster.logs / "filler").unlink()
    wait_for(lambda: not cluster.status()["problems"])


def test_no_process_of_the_pod_has_a_key_and_a_reload_still_finds_them(cluster, tmp_path):
    server = psutil.Process(cluster.pods()[0]["pid"])
    environments = [each.environ() for each in (server.parent(), server, *server.children(recursive=True))]
    assert all(environments) and "s3cret" not in str(environments)
    assert cluster.http.post("/warmpod/reload").raise_for_status().json()["retiring_keys"] == 0
    assert Command(tmp_path, "status", "--url", cluster.url, "--key", "s3cret-view").finish() == 0


def test_with_no_pool_an_answer_names_its_weights(cluster):
    [pod] = cluster.pods()
    assert cluster.complete([1, 2, 3]).body["system_fingerprint"].endswith(f"-{pod['weights']}")
