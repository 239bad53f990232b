"""A Ray cluster that warmpod did not start, on loopback, to which rendered `serve` files are deployed."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml

from cluster.launch import processes, ray_cluster
from cluster.launch.proxy.launcher import BINARY_VARIABLE
from cluster.launch.redis_server import ensure_redis, start_redis
from tests.support.client import Client, wait_for
from tests.support.real import ROOT, START_S, WARMPOD, Command


@contextmanager
def existing_ray(folder, nodes, environment=()):
    """Yields a client with a `deploy` method. `nodes` holds the arguments of Ray's `add_node`."""
    port, variables = processes.free_port(), {"PYTHONPATH": str(ROOT), **dict(environment)}
    command = Command(folder, "-m", __name__, json.dumps(nodes), program=sys.executable, environment=variables)
    try:
        wait_for(lambda: (folder / "ray.json").exists() or command.process.poll() is not None, START_S)
        assert command.process.poll() is None, command.output
        client = Client(f"http://127.0.0.1:{port}")

        def deploy(**settings):
            usual = {"host": "127.0.0.1", "port": port, "log_dir": str(folder), "tier": "off"}
            (folder / "c.yaml").write_text(yaml.safe_dump(usual | settings))
            render = [WARMPOD, "deploy", "render", "--config", folder / "c.yaml", "--target", "serve"]
            # All the nodes are on one machine, where only one proxy can have the port.
            (folder / "serve.yaml").write_bytes(subprocess.check_output(render) + b"proxy_location: HeadOnly\n")
            serve = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", folder / "serve.yaml"]
            subprocess.run(serve, env=json.loads((folder / "ray.json").read_text()), check=True, capture_output=True)

        client.deploy = deploy
        yield client
    finally:
        command.finish(signal.SIGTERM if command.process.poll() is None else None)


def main(folder):
    ray_cluster.prepare_private_ray(folder)
    for variable in (*ray_cluster.HAPROXY, BINARY_VARIABLE):
        del os.environ[variable]
    os.environ |= {"WARMPOD_SECRET": "secret", "WARMPOD_REDIS_URL": start_redis(ensure_redis(print), folder)[0]}
    with ray_cluster.private_home(folder):
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = str(folder)  # or it would leave its address in /tmp/ray
        cluster = Cluster()
        for place, node in enumerate(json.loads(sys.argv[1])):
            head = {} if place else {"include_dashboard": False, "temp_dir": str(folder / "ray")}
            cluster.add_node(node_ip_address="127.0.0.1", object_store_memory=80 << 20, **head | node)
        Path("ray.partial").write_text(json.dumps(os.environ | {"RAY_ADDRESS": cluster.address}))
        Path("ray.partial").rename("ray.json")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        while True:
            signal.pause()


if __name__ == "__main__":
    processes.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="warmpod-", dir="/tmp") as short_path:
        try:
            main(Path(short_path))
        finally:
            processes.kill_descendants()
