"""The remedy and the deadline for a proxy that passes no request to a running router.

Serve's proxy stays healthy after its long poll has ended in an error (long_poll.py), or after three reloads have failed
(`_coalesce_and_apply` in haproxy.py), and then never gets its routes.
"""

import time
from collections.abc import Callable
from typing import Any
from urllib.error import HTTPError

from cluster.errors import WarmpodError
from cluster.launch.proxy import proxies

REPLACE_AFTER_S = 30
GIVE_UP_AFTER_S = 150  # a busy node's new proxy has a minute to start, and Serve may take as long to miss the old one


def is_routers_answer(error: Exception) -> bool:
    """A router that refuses our key has answered. A proxy with no route gives 503, or without our launcher 404."""
    return isinstance(error, HTTPError) and error.code in (401, 403)


class Silence:
    """It lasts while a router runs, and this node's endpoint gives no answer of a router's."""

    def __init__(self, log_dir: str, say: Callable[[str], None]) -> None:
        self._log_dir = log_dir
        self._say = say
        self.end()

    def end(self) -> None:
        self._began_at: float | None = None
        self._proxy: Any | None = None

    def go_on(self, error: Exception) -> None:
        """It replaces the proxy once, and later raises."""
        if self._began_at is None:
            self._began_at = time.monotonic()
            self._proxy = proxies.find_own_proxy()  # a router and a launch may both wait, and must kill the same one
        silent_s = time.monotonic() - self._began_at
        if silent_s > GIVE_UP_AFTER_S:
            raise WarmpodError(
                f"A router has run for {GIVE_UP_AFTER_S} s, and still does not answer through Ray Serve's proxy on "
                f"this node: {error}. {self._save_log()}"
            )
        if silent_s > REPLACE_AFTER_S and self._proxy:
            import ray

            self._say(
                f"Replacing Ray Serve's proxy, which has not answered for {REPLACE_AFTER_S} s. {self._save_log()}"
            )
            ray.kill(self._proxy)
            self._proxy = None

    def _save_log(self) -> str:
        try:
            return f"The proxy's log is in {proxies.save_own_proxy_log(self._log_dir)}."
        except OSError as error:
            return f"The proxy's log could not be saved: {error}."
