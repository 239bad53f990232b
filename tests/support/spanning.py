"""A Ray node on each of two hosts in namespaces, and `warmpod serve --ray` on the first."""

import os
import re
import shutil
import signal
from contextlib import contextmanager, suppress
from functools import cache

import psutil
import yaml

from cluster.launch.processes import kill_marked
from cluster.launch.ray_cluster import NO_REPORTS
from cluster.launch.redis_server import keep_redis
from tests.support.client import Client, wait_for
from tests.support.hosts import HEAD, WORKER, ssh_hosts
from tests.support.passing import cmdline_of
from tests.support.real import ROOT, START_S

REDIS = "redis://:hunter2@10.77.0.1:7000"
PYTHON = "/mnt/bin/python"
ENVIRONMENT = NO_REPORTS | {"HOME": "/home", "PATH": os.environ["PATH"], "PYTHONPATH": "/home/code"}
ENVIRONMENT |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "token", "HF_HUB_OFFLINE": "1"}
WARMPOD = [PYTHON, "/mnt/bin/warmpod"]


@contextmanager
def ray_on_hosts(folder, models):
    with ssh_hosts(folder) as hosts:
        for address, role in ((HEAD, ["--head", "--include-dashboard=false"]), (WORKER, [f"--address={HEAD}:6379"])):
            home = hosts.home(address)
            wait_for(lambda address=address: hosts.is_up(address))
            for package in ("actors", "cluster"):
                shutil.copytree(ROOT / package, home / "code" / package)
            shutil.copytree(models, home / "models")
            (home / "ray_bootstrap_config.yaml").write_text("{}")  # see `private_home`
            options = [f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000"]
            command = [PYTHON, "-m", "ray.scripts.scripts", "start", *role, *options]
            assert hosts.start_on(address, command, ENVIRONMENT, "ray.txt").wait() == 0, (home / "ray.txt").read_text()
        try:
            keep_redis(REDIS, folder, os.environ | {"WARMPOD_TEST_STORE": str(folder), "SPT_NOENV": "1"}, print)
            yield hosts
        finally:
            kill_marked("WARMPOD_TEST_STORE", str(folder))


@contextmanager
def serving(hosts, name, model, pods, flags):
    settings = {"name": name, "model": f"/home/models/{model}", "device": "cpu", "pods": pods, "log_dir": "/home/logs"}
    settings |= {"ray": f"{HEAD}:6379", "redis": REDIS, "host": "0.0.0.0", "allow_no_key": True}
    settings |= {"tier": "host", "host_memory": "256MiB"}
    settings["vllm_flags"] = f"--served-model-name tiny --kv-cache-memory-bytes 128M {flags}"
    (hosts.home(HEAD) / "c.yaml").write_text(yaml.safe_dump(settings))
    output = hosts.home(HEAD) / f"{name}.txt"
    command = hosts.start_on(HEAD, [*WARMPOD, "serve", "--config", "/home/c.yaml"], ENVIRONMENT, output.name)
    try:
        wait_for(lambda: "Ready:" in output.read_text() or command.poll() is not None, START_S, 0.5)
        assert "Ready:" in output.read_text(), output.read_text()
        yield Client(f"http://{HEAD}:8000")
    finally:
        if command.poll() is None:
            psutil.Process(command.pid).children()[0].send_signal(signal.SIGTERM)
        command.wait(START_S)


def drain_node(hosts, address):
    """As a worker's Ray does when Kubernetes evicts it."""
    code = (
        f"from ray._raylet import GcsClient; head = GcsClient('{HEAD}:6379')\n"
        "from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as reason\n"
        f"[node] = [id for id, node in head.get_all_node_info().items() if node.node_manager_address == '{address}']\n"
        "assert head.drain_node(node.hex(), reason, 'evicted', 0)[0]"
    )
    exit_code = hosts.start_on(HEAD, [PYTHON, "-c", code], ENVIRONMENT, "drain.txt").wait()
    assert exit_code == 0, (hosts.home(HEAD) / "drain.txt").read_text()


@cache
def _leader_of(hosts, address, pod):
    """The `vllm serve` that a pod's actor started on a host. Both halves have the port that the pod's log gives."""
    [log] = (path for host in (HEAD, WORKER) for path in hosts.home(host).glob(f"logs/{pod}.log"))
    *_, port = re.findall(r"'master_port': (\d+)", log.read_text())
    servers = (each for each in hosts.processes(address) if f"--master-port {port} " in " ".join(cmdline_of(each)))
    [leader] = (each.pid for each in servers if os.getpgid(each.pid) == each.pid)
    return leader


def processes_of(hosts, address, pod):
    """A pod's processes on a host, with its `vllm serve` first. Call it first while the pod is whole."""
    leader = _leader_of(hosts, address, pod)
    found = []
    for process in sorted(hosts.processes(address), key=lambda each: each.pid != leader):
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
