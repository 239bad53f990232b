"""The usage ledger's actor, which runs on the head.

It is no Serve deployment, since Serve would stop it while the routers are still draining. The first router that needs
it starts it, and it ends by itself once no router has called for a while.
"""

import threading
import time
from typing import Any

import ray

from cluster.router.records.ledger import Ledger

MAX_IDLE_S = 30


class LedgerActor:
    def __init__(self, path: str) -> None:
        self._ledger = Ledger(path)
        self._called_at = time.monotonic()
        own_handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._end_when_idle, args=[own_handle], daemon=True).start()

    def call(self, method: str, *arguments: object) -> Any:
        self._called_at = time.monotonic()
        return getattr(self._ledger, method)(*arguments)

    def _end_when_idle(self, own_handle: Any) -> None:
        while time.monotonic() - self._called_at < MAX_IDLE_S or self._ledger.holds_unwritten:
            time.sleep(MAX_IDLE_S / 10)
            self._ledger.save([])
        ray.kill(own_handle)
