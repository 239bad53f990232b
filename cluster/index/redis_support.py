"""Which Redis servers warmpod can use, for the index and for the store."""

import asyncio
import re
from contextlib import suppress

from redis import RedisError, ResponseError

from cluster.config.store_urls import server_name
from cluster.index.redis_client import blocking_client

OLDEST_REDIS = (6, 0)  # Ubuntu 22.04's
NEEDED_REDIS = "Redis 6.0 or later, or Valkey"
TIMEOUT_S = 3
CHECK_EVERY_S = 10


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def why_unusable(url: str) -> str | None:
    """A sentence that shows no password. Raises `RedisError` or `OSError` if the server is away or refuses us."""
    version, mode = _version_and_mode(url)
    server = f"Redis at {server_name(url)}"
    if version and parse_version(version) < OLDEST_REDIS:
        return f"{server} is version {version}, which is too old. Use {NEEDED_REDIS}."
    if mode == "cluster":
        return (
            f"{server} is in cluster mode, which refuses warmpod's commands on several keys. "
            "Use a server with `cluster-enabled no`. To spread the store, list several such servers in `tier`."
        )
    if mode == "sentinel":
        return f"{server} is a sentinel, which holds no data. Give the address of the server that it watches."
    return None


def _version_and_mode(url: str) -> tuple[str, str]:
    """Each is empty if the server does not say. An ACL may forbid INFO, but never HELLO."""
    with blocking_client(url, TIMEOUT_S) as redis:
        try:
            reply = redis.execute_command("HELLO", 2)
        except ResponseError as error:
            if "cluster mode" in str(error):  # the URL names a database, and a cluster has only one
                return "", "cluster"
            if "unknown command" not in str(error):
                raise
            with suppress(ResponseError):  # HELLO came with 6.0, but some managed servers lack it too
                return str(redis.info("server").get("redis_version", "")), ""
            return "", ""
    hello = dict(zip(reply[::2], reply[1::2], strict=True))
    return hello.get(b"version", b"").decode(), hello.get(b"mode", b"").decode()


class RedisWatch:
    """Names unusable servers in status, for the clusters that no launcher checks, and for servers that start late."""

    def __init__(self, urls: list[str]) -> None:
        self._doubts: dict[str, str | None] = dict.fromkeys(urls)  # by URL, the reason once the server has answered

    @property
    def problems(self) -> list[str]:
        return [reason for reason in self._doubts.values() if reason]

    async def run(self) -> None:
        """Returns once each server has been found usable."""
        while True:
            for url in list(self._doubts):
                await self._check(url)
            if not self._doubts:
                return
            await asyncio.sleep(CHECK_EVERY_S)

    async def _check(self, url: str) -> None:
        try:
            reason = await asyncio.to_thread(why_unusable, url)
        except (RedisError, OSError, ValueError):
            return  # those who use the server report its absence
        if reason:
            self._doubts[url] = reason
        else:
            del self._doubts[url]
