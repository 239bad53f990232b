"""The body of `GET /v1/models` when the pods do not all serve the same names, and that for one model."""

import asyncio
from contextlib import suppress
from typing import Any

import aiohttp

from cluster.protocol.pod_info import PodInfo
from cluster.router.refusal import NO_POD, Refusal

LISTING_S = 5.0


async def list_models(http: aiohttp.ClientSession, infos: list[PodInfo]) -> dict[str, Any]:
    """Each is described by a pod with its largest context."""
    widest = {info.names: info for info in sorted(infos, key=lambda info: info.context_tokens)}
    models: dict[str, Any] = {}
    for info in widest.values():
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(LISTING_S), http.get(f"{info.url}/v1/models") as reply:
                listing = await reply.json()
            models |= {model["id"]: model for model in listing.get("data", ())}
    return {"object": "list", "data": list(models.values())}


async def find_model(http: aiohttp.ClientSession, infos: list[PodInfo], name: str) -> dict[str, Any]:
    serving = [info for info in infos if name in info.names]
    for model in (await list_models(http, serving))["data"]:
        if model["id"] == name:
            return dict(model)
    if serving or not infos:
        raise Refusal(503, NO_POD)
    raise Refusal(404, f"The model `{name}` does not exist.")
