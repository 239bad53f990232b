"""Ray Serve's proxy actors, as a router or a launch sees them."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from cluster.config.settings import Config
from cluster.launch.proxy import restarter

POLL_S = 3


def find_proxies() -> dict[str, Any]:
    """By node id. It leaves out the head's fallback proxy, which has no HAProxy."""
    import ray
    from ray.serve.context import _get_global_client

    proxies = ray.get(_get_global_client()._controller.get_proxies.remote())
    return {node: proxy for node, proxy in proxies.items() if not node.startswith("fallback-")}


def find_own_proxy() -> Any | None:
    import ray

    return find_proxies().get(ray.get_runtime_context().get_node_id())


def address() -> dict[str, Any]:
    """The `host` and `port` of every proxy."""
    from ray.serve.context import _get_global_client

    options = _get_global_client().http_config
    return {"host": options.host, "port": options.port}


def attach_restarters(config: Config) -> None:
    """Gives each proxy a restarter, also those that come later. It never returns."""
    from ray.exceptions import RayError
    from ray.serve.exceptions import RayServeException

    known: dict[str, Any] = {}
    known_ids: set[str] = set()
    while True:
        with suppress(RayError, RayServeException):  # the controller is away
            if (ids := _actor_ids()) != known_ids:
                proxies = find_proxies()
                for node, proxy in proxies.items():
                    if proxy != known.get(node):
                        proxy.__ray_call__.remote(restarter.attach, config.name, config.redis, node in known)
                known = proxies
                known_ids = ids
        time.sleep(POLL_S)


def _actor_ids() -> set[str]:
    """For polling, since Ray writes a line to its log for each handle that it receives."""
    import ray
    from ray.serve.context import _get_global_client

    controller = _get_global_client()._controller
    return set(ray.get(controller.__ray_call__.remote(lambda it: it.proxy_state_manager.get_alive_proxy_actor_ids())))


def save_own_proxy_log(log_dir: str) -> Path:
    """Ray's logs go when its cluster does, and a new proxy deletes what HAProxy printed under the one before."""
    import ray
    from ray._private.worker import _global_node
    from ray.serve._private.constants import RAY_SERVE_HAPROXY_SOCKET_PATH

    actors_logs = Path(_global_node.get_logs_dir_path(), "serve").glob("proxy_*.log")
    haproxys_folder = Path(RAY_SERVE_HAPROXY_SOCKET_PATH).parent / ray.get_runtime_context().get_node_id()
    saved = Path(log_dir).expanduser() / time.strftime("proxy-%Y%m%d-%H%M%S.log")
    saved.parent.mkdir(parents=True, exist_ok=True)
    with saved.open("wb") as output:
        for path in [*actors_logs, *sorted(haproxys_folder.glob("*.stderr.log"))]:
            output.write(f"==> {path} <==\n".encode())
            with path.open("rb") as log:
                shutil.copyfileobj(log, output)
    return saved
