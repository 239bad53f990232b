"""The pods' addresses in Ray's own store, for routers that cannot reach Redis."""

from ray.experimental import internal_kv


def enter(cluster: str, url: str) -> None:
    internal_kv._internal_kv_put(url, b"", namespace=_namespace(cluster))


def leave(cluster: str, url: str) -> None:
    internal_kv._internal_kv_del(url, namespace=_namespace(cluster))


def find_pods(cluster: str) -> list[str]:
    return [url.decode() for url in internal_kv._internal_kv_list("", namespace=_namespace(cluster))]


def _namespace(cluster: str) -> str:
    return f"warmpod-{cluster}"
