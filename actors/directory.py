"""The pods' addresses in Ray's own store, for routers that cannot find them in Redis."""

import ray
from ray._private.state import actors
from ray.experimental import internal_kv


def enter(cluster: str, urls: list[str]) -> None:
    """A pod that was killed cannot leave, so the pods that start after it take its addresses out."""
    namespace = _namespace(cluster)
    for url in urls:
        internal_kv._internal_kv_put(url, ray.get_runtime_context().get_actor_id(), namespace=namespace)
    for url in find_pods(cluster):
        actor_id = internal_kv._internal_kv_get(url, namespace=namespace)
        if not actor_id or actors(actor_id.decode()).get("State", "DEAD") == "DEAD":
            leave(cluster, [url])


def leave(cluster: str, urls: list[str]) -> None:
    for url in urls:
        internal_kv._internal_kv_del(url, namespace=_namespace(cluster))


def find_pods(cluster: str) -> list[str]:
    return [url.decode() for url in internal_kv._internal_kv_list("", namespace=_namespace(cluster))]


def _namespace(cluster: str) -> str:
    return f"warmpod-{cluster}"
