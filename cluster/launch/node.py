"""What `ray up` runs on a node. Each step leaves alone what is running, so a second run changes only the app."""

import json
import os
import resource
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from cluster.config import credentials, devices
from cluster.config.config_file import load_config
from cluster.config.settings import Config
from cluster.errors import WarmpodError, say
from cluster.launch import counts, processes, ray_cluster, redis_server
from cluster.launch.aws import head_node
from cluster.launch.aws.fleet_size import min_instances
from cluster.launch.proxy.launcher import launcher_variables
from cluster.launch.serve_file import FLEET_FOLDER, serve_config
from cluster.launch.waiting import base_url, deploy_and_wait
from cluster.pod.supervisor.child import PYTHON_VARIABLE

RAY_PORT = 6379
REDIS_PORT = 6380
MARK = "WARMPOD_NODE"  # in the environment of every process that is started here
OBJECT_STORE_BYTES = 200 << 20  # nothing large passes through Ray, which would take 30% of the memory
OPEN_FILES = 65536  # Ray's own launch files ask for as many; a login has 1024


def home() -> Path:
    return Path(os.environ["WARMPOD_HOME"])


def start_head(release: str, routers_revision: str, settings: str) -> None:
    config = load_config(None, json.loads(settings.replace(FLEET_FOLDER.format(home().name), str(home()))))
    hosts = config.fleet.hosts = [socket.gethostbyname(host) for host in config.fleet.hosts]
    scaling_file = Path.home() / "ray_bootstrap_config.yaml"
    if config.fleet.aws:
        scaling_file = head_node.prepare_head(config, scaling_file, home(), say)
    _check_redis_servers(config)
    import ray

    address = hosts[0] if hosts else ray.util.get_node_ip_address()
    if not _has_joined(address, address):
        processes.kill_marked(MARK, str(home()))
        _check_ray_port()
        _start_ray(address, "--head", f"--port={RAY_PORT}", f"--autoscaling-config={scaling_file}")
    if not config.redis:
        config.redis = f"redis://:${{{credentials.CLUSTER_SECRET}}}@{address}:{REDIS_PORT}"
        redis_server.keep_redis(credentials.expand(config.redis), home(), _marked(), say)
    (home() / "release").write_text(release)
    ray_cluster.join_ray(f"{address}:{RAY_PORT}")
    all_joined = _wait_for_workers(config, release)
    shortages: list[str] = []
    if hosts:
        found = ray_cluster.cluster_devices(config)
        config, shortages = counts.fit_to_nodes(_one_cpu_pod_a_node(counts.choose_devices(config, found)), found)
    for shortage in shortages:
        say(shortage)
    _deploy(config, routers_revision, bool(shortages) or not all_joined)
    if config.fleet.aws and config.fleet.aws.allow_cidr:
        address = head_node.public_address(config.fleet.aws.region, address)
    say(f"Ready: {base_url(config.model_copy(update={'host': address}))}/v1")


def start_worker(release: str, head: str) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((head, RAY_PORT))  # sends nothing
        address = probe.getsockname()[0]
    if not _has_joined(head, address):
        processes.kill_marked(MARK, str(home()))
        _start_ray(address, f"--address={head}:{RAY_PORT}")
    (home() / "release").write_text(release)


def stop() -> None:
    """On the head, it stops the workers too."""
    if (Path.home() / "ray_bootstrap_config.yaml").exists() and processes.find_marked(MARK, str(home()), "gcs_server"):
        with suppress(Exception):  # whatever is wrong with Ray, this node still stops
            _stop_workers()
    processes.kill_marked(MARK, str(home()))


def _check_redis_servers(config: Config) -> None:
    config = config.with_secrets()
    for url in filter(None, [config.redis, *config.store_urls]):
        redis_server.check_redis(url, say)


def _check_ray_port() -> None:
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", RAY_PORT)) == 0:
            raise WarmpodError(
                f"Port {RAY_PORT} of the head is taken, and Ray needs it. If the system's Redis has it, move that to "
                "another port, or run `sudo systemctl disable --now redis-server`: warmpod starts its own."
            )


def _marked() -> dict[str, str]:
    return os.environ | processes.KEEP_ENVIRONMENT | {MARK: str(home()), PYTHON_VARIABLE: f"{home()}/bin/python"}


def _start_ray(address: str, *options: str) -> None:
    device = devices.detect()
    resources = json.dumps({devices.CPU_RESOURCE: 1} if device == "cpu" else {})
    options += (f"--node-ip-address={address}", f"--labels={devices.DEVICE_LABEL}={device}", f"--resources={resources}")
    options += (f"--object-store-memory={OBJECT_STORE_BYTES}", "--disable-usage-stats")
    # With the second autoscaler, the workers of the `local` provider never join, and none is brought up to date.
    environment = _marked() | {"RAY_enable_autoscaler_v2": "0"}
    environment |= launcher_variables(home())
    environment.pop("OMP_NUM_THREADS", None)  # `ray up` sets it to 1
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(OPEN_FILES, hard_limit)), hard_limit))
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", *options]
    subprocess.run(command, env=environment, check=True, start_new_session=True)


def _has_joined(head: str, address: str) -> bool:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    if not processes.find_marked(MARK, str(home()), "raylet"):
        return False
    try:
        socket.create_connection((head, RAY_PORT), 5).close()
    except OSError:
        return False
    nodes = GcsClient(address=f"{head}:{RAY_PORT}").get_all_node_info(timeout=30).values()
    return any(node.node_manager_address == address and node.state == node.ALIVE for node in nodes)


def _on_other_nodes(work: Any) -> dict[str, Any]:
    """By address. A node that does not answer is left out."""
    import ray

    others = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]} - {ray.util.get_node_ip_address()}
    tasks = {node: ray.remote(work).options(num_cpus=0, resources={f"node:{node}": 0.001}).remote() for node in others}
    done, _ = ray.wait(list(tasks.values()), num_returns=len(tasks), timeout=60) if tasks else ([], [])
    return {node: ray.get(task) for node, task in tasks.items() if task in done}


def _wait_for_workers(config: Config, release: str) -> bool:
    """Pods must not start on a worker before it has this release's code and files."""

    def read_release() -> str:
        file = Path(os.environ["WARMPOD_HOME"], "release")
        return file.read_text() if file.exists() else ""

    deadline = time.monotonic() + config.fleet.join_s
    said = set[str]()
    while True:
        releases = _on_other_nodes(read_release)
        late = {node for node in (*config.fleet.hosts[1:], *releases) if releases.get(node) != release}
        if not late:
            return True
        if time.monotonic() > deadline:
            say(f"Going on without {', '.join(sorted(late))}. See /tmp/ray/session_latest/logs/monitor.* here.")
            return False
        if late != said:
            say(f"Waiting for {', '.join(sorted(said := late))}")
        time.sleep(2)


def _one_cpu_pod_a_node(config: Config) -> Config:
    share = {devices.CPU_RESOURCE: 1 / config.pods_per_gpu}
    return config.with_groups(
        group.model_copy(update={"resources": group.resources | share}) if group.device == "cpu" else group
        for group in config.groups
    )


def _deploy(config: Config, routers_revision: str, short_of_devices: bool) -> None:
    file = home() / "serve.yaml"
    nodes = len(config.fleet.hosts) or min_instances(config)
    file.write_text(json.dumps(serve_config(config, nodes, routers_revision), indent=2))
    serve = [
        sys.executable,
        "-c",
        "from ray.serve.scripts import cli; cli()",
        "run",
        "--non-blocking",
        "--address=auto",
    ]

    def submit() -> None:
        if (run := subprocess.run([*serve, file], capture_output=True, text=True)).returncode:
            raise WarmpodError(f"Ray Serve refused the application: {run.stderr.strip()[-1000:]}")

    deploy_and_wait(config.with_secrets(), submit, say, short_of_devices)


def _stop_workers() -> None:
    def stop_apart() -> None:
        unmarked = {name: value for name, value in os.environ.items() if name != "WARMPOD_NODE"}
        command = 'sleep 1; "$WARMPOD_HOME/bin/python" -m cluster.launch.node stop'
        subprocess.run(["setsid", "--fork", "sh", "-c", command], env=unmarked, check=True)

    for monitor in processes.find_marked(MARK, str(home()), "monitor.py"):
        monitor.kill()  # it would start the workers again
    ray_cluster.join_ray("auto")
    _on_other_nodes(stop_apart)


if __name__ == "__main__":
    os.environ |= ray_cluster.FLEET_ENVIRONMENT | {credentials.FOLDER_VARIABLE: str(home() / "secrets")}
    os.environ["PATH"] += f"{os.pathsep}{home()}/bundle/redis/bin"
    steps: dict[str, Any] = {"head": start_head, "worker": start_worker, "stop": stop}
    try:
        steps[sys.argv[1]](*sys.argv[2:])
    except WarmpodError as error:
        sys.exit(f"warmpod: {error}")
