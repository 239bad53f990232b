"""Names a server in status that has the variables, and runs as plain vLLM all the same."""

import asyncio
import secrets
import socket
import threading
from contextlib import suppress

from redis import RedisError

from cluster.errors import say
from cluster.index import leases
from cluster.index.schema import RENEW_S, Failure, Names
from cluster.pod.spec import PodSpec


def report_left_out(spec: PodSpec, reason: str) -> None:
    message = (
        f"A server of the group {spec.info.group} on {socket.gethostname()} is no pod, since {reason.rstrip('.')}."
    )
    say(f"warmpod: {message}")
    threading.Thread(target=asyncio.run, args=[_keep_reporting(spec, message)], daemon=True).start()


async def _keep_reporting(spec: PodSpec, message: str) -> None:
    redis = leases.connect(spec.redis_url)
    member = f"external:{secrets.token_hex(4)}"
    while True:
        with suppress(RedisError, OSError):
            await leases.renew_failure(redis, Names(spec.cluster), member, Failure("", message))
        await asyncio.sleep(RENEW_S)
