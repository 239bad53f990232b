"""Starts a private Ray, or joins a running one, and deploys the application on it."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from cluster.config.devices import CPU_RESOURCE, DEVICE_LABEL, DEVICES
from cluster.config.settings import Config, DeviceName
from cluster.errors import WarmpodError
from cluster.launch.origin import Origin
from cluster.launch.processes import free_port
from cluster.launch.proxy.launcher import launcher_variables
from cluster.launch.serve_file import APPLICATION, application_name

OBJECT_STORE_BYTES = 100 << 20  # nothing large passes through Ray
# Left alone, Ray and vLLM send usage reports, and find their address by a route to a public resolver.
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "", "VLLM_NO_USAGE_STATS": "1"}
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
HAPROXY = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # Once it has spliced a body that came after its headers, HAProxy 2.8 no longer sees that client leave. Serve has no
    # setting for splicing, but writes this one into its `defaults` just after the line that turns it on.
    "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure\nno option splice-request",
    # Each change of routers reloads HAProxy, and answers in progress are cut this long after. Serve's default is 120.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "900",
    # Serve kills a proxy that is not ready after three of these, which fails the start. A busy node needs over 3 x 5 s.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",  # likewise, for a proxy that has started
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "2",  # a dead proxy actor is replaced after three, of 10 s by default
}
# Serve does each of these ten times a second, which is a fifth of what an idle cluster uses.
SERVES_POLLS = {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25", "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000"}
# A private Ray has no other node and no dashboard to keep up to date.
ONE_NODES_POLLS = {
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
}
# Workers go on serving for this long without the head.
WITHOUT_HEAD = {"RAY_gcs_rpc_server_reconnect_timeout_s": "660"}
ANY_PATCH_LEVEL = {"RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor"}
FLEET_ENVIRONMENT = NO_REPORTS | HAPROXY | SERVES_POLLS | WITHOUT_HEAD | ANY_PATCH_LEVEL


def _as_driver() -> dict[str, str]:
    """Ray ends a process abruptly when its raylet is gone. Without this variable, it judges that by whether the parent
    is process 1, as ours is under systemd. A raylet sets the variable anew for its workers.
    """
    return {"RAY_RAYLET_PID": str(os.getpid())}


def prepare_private_ray(folder: Path) -> None:
    """Ray reads these when it is imported. With its own ports and files, it can run beside any other cluster."""
    ingress_port = 20000 + secrets.randbelow(100) * 100
    os.environ |= NO_REPORTS | LOOPBACK_ONLY | HAPROXY | SERVES_POLLS | ONE_NODES_POLLS | launcher_variables(folder)
    os.environ |= _as_driver() | {
        "VLLM_RPC_BASE_PATH": str(folder),
        # Ray would start a worker for each core, which lacks our runtime environment and so is never used.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(folder / "admin.sock"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(folder / "exporter.sock"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(folder / "metrics.sock"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(folder / "server-state"),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
        "RAY_SERVE_HAPROXY_STATS_PORT": str(free_port()),
        # With no router up, HAProxy sends requests here. On the default port they would reach another cluster.
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port()),
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(ingress_port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(ingress_port + 100),
    }


def local_devices(kind: DeviceName) -> dict[DeviceName, int]:
    from ray._private import accelerators

    if kind == "cpu":
        return {}
    managers = {
        "cuda": accelerators.NvidiaGPUAcceleratorManager,
        "rocm": accelerators.AMDGPUAcceleratorManager,
        "910b": accelerators.NPUAcceleratorManager,
        "310p": accelerators.NPUAcceleratorManager,
    }
    if kind not in managers:
        raise WarmpodError(f"warmpod cannot count devices of the kind {kind}")
    manager = managers[kind]
    visible = manager.get_current_process_visible_accelerator_ids()
    found = int(manager.get_current_node_num_accelerators())
    return {kind: found if visible is None else min(found, len(visible))}


def cluster_devices(config: Config) -> dict[DeviceName, list[int]]:
    """The number on each node. One with no label of ours has the kind that the config names, or else the usual one."""
    import ray

    named = [group.device for group in config.groups if group.device]
    found: dict[DeviceName, list[int]] = {}
    for node in (node for node in ray.nodes() if node["Alive"]):
        label = node["Labels"].get(DEVICE_LABEL)
        for resource in ("GPU", "NPU", CPU_RESOURCE):
            kinds = [kind for kind in (*named, *DEVICES) if (DEVICES[kind].resource or CPU_RESOURCE) == resource]
            if count := int(node["Resources"].get(resource, 0)):
                found.setdefault(label if label in kinds else kinds[0], []).append(count)
    return found


@contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """A Ray head asks cloud metadata addresses which cloud it is on, unless its home holds this file (usage_lib.py)."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    os.environ["HOME"] = str(folder)
    try:
        yield
    finally:
        os.environ["HOME"] = home


def start_ray(folder: Path) -> None:
    import ray

    # Workers get the real home back, with its model cache and tokens.
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    with private_home(folder):
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            runtime_env=runtime_env,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(folder / "ray"),
        )
    # It would poll every log file for drivers that want none, and `ray.init` has no way to leave it out.
    ray._private.worker._global_node.kill_log_monitor()


def join_ray(address: str) -> None:
    os.environ |= NO_REPORTS | _as_driver()
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise WarmpodError(f"Cannot join Ray at {address}: {error}") from error


def head_address() -> str:
    import ray

    return str(ray.get_runtime_context().gcs_address)


def own_address() -> str:
    import ray

    return str(ray.util.get_node_ip_address())


def leave_ray() -> None:
    """While it is connected, Ray sends an uncaught error to the head before printing it, and dies if there is none."""
    import ray

    ray.shutdown()


def deploy(config: Config, origin: Origin | None = None) -> None:
    """Returns once Serve has the application, before its replicas have started."""
    from ray import serve

    module, builder = APPLICATION.split(":")
    application = getattr(import_module(module), builder)(config.model_dump(exclude_none=True) | {"origin": origin})
    start_serve(config)
    target = serve.RunTarget(application, name=application_name(config), route_prefix="/", external_scaler_enabled=True)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def start_serve(config: Config) -> None:
    """Serve's controller replaces a proxy that was too slow to start, but `serve.start` raises all the same."""
    from ray import serve
    from ray.exceptions import RayActorError, RayTaskError

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    options = {"host": config.host, "port": config.port}
    try:
        serve.start(http_options=options)
    except (TimeoutError, RayActorError):
        serve.start(http_options=options)  # it finds that controller
    except RayTaskError as error:
        raise WarmpodError(f"Ray Serve's proxy did not start: {error.cause}") from error


def applications(config: Config) -> dict[str, Any]:
    """Serve's status of each of this cluster's applications."""
    from ray import serve

    ours = {application_name(config, group) for group in (None, *config.groups)}
    return {name: status for name, status in serve.status().applications.items() if name in ours}


def undeploy(config: Config) -> None:
    from ray import serve

    serve.delete(application_name(config))
