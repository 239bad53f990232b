"""The usage ledger on a Ray cluster of two nodes."""

import json
import subprocess
import sys

import pytest

from tests.support.ray_nodes import existing_ray

pytestmark = [pytest.mark.engine, pytest.mark.long]


def play_routers(path):
    """It runs as a driver, and each router is a process on the worker that ends after one call."""
    import asyncio

    import ray

    from actors.ledger_actor import MAX_IDLE_S
    from actors.ray_runtime import HEAD_RESOURCE
    from actors.remote_ledger import NAMESPACE, RemoteLedger
    from cluster.router.records.ledger import RunningSum
    from tests.support.client import wait_for

    @ray.remote(num_cpus=0, resources={"worker": 1}, max_calls=1)
    def call(*arguments):
        return asyncio.run(RemoteLedger(path)(*arguments))

    def ledgers():
        return [each for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == NAMESPACE]

    ray.init()
    for source in "ab":
        assert ray.get(call.remote("save", [RunningSum(source, "2026-12-01", "one", "chat", (1, 2, 3, 4))])) is None
    assert len(ledgers()) == 1
    wait_for(lambda: ray.available_resources()[HEAD_RESOURCE] < 1)
    wait_for(lambda: not ledgers(), 10 * MAX_IDLE_S, 1)
    assert ray.get(call.remote("totals")) == {("one", "chat"): (2, 4, 6, 8)}


def test_one_ledger_runs_on_the_head_outlives_its_routers_and_ends_when_none_calls(tmp_path):
    with existing_ray(tmp_path, [{"num_cpus": 0}, {"num_cpus": 0, "resources": {"worker": 1}}]):
        variables = json.loads((tmp_path / "ray.json").read_text())
        subprocess.run([sys.executable, __file__, tmp_path / "usage.sqlite3"], env=variables, check=True)


if __name__ == "__main__":
    play_routers(sys.argv[1])
