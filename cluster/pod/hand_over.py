"""What a draining pod does with its host memory: it goes to the store, or without one to the pod's peers."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import aiohttp
from msgspec import DecodeError, msgpack
from redis import RedisError
from starlette.responses import JSONResponse, Response

from cluster.index import leases
from cluster.index.mirror import POLL_S
from cluster.index.publisher import Publisher
from cluster.index.schema import UNREADABLE, Names
from cluster.pod.rank import RankCore
from cluster.pod.spec import PodSpec
from cluster.pool.peers import Offer
from cluster.pool.store.names import space_in
from cluster.protocol.pod_api import TAKE_OVER_PATH
from cluster.protocol.pod_client import pod_client
from cluster.protocol.pod_info import PodInfo

HAND_OVER_S = 60.0
# One offer holds whole prompts, but is little work for the peer's scheduler and takes seconds to read.
OFFER_ENTRIES = 2048
OFFER_BYTES = 2 << 30
OFFER_S = 20.0

log = logging.getLogger(__name__)


async def hand_over(core: RankCore, publisher: Publisher, spec: PodSpec) -> None:
    """Called after the last request. The pod then stays for as long as its engine reports that it is storing."""
    pool = publisher.info.pool
    if pool and pool.space:
        await core.call("hand_over", HAND_OVER_S)
    elif pool and pool.peer_space:
        try:
            async with asyncio.timeout(HAND_OVER_S):
                await _hand_to_peers(core, publisher, spec)
        except (OSError, RedisError) as error:  # TimeoutError is an OSError
            log.warning("The hand-over to other pods ended early: %r", error)
        await asyncio.sleep(2 * POLL_S)  # routers name this pod as a source until they hear of the new copies


async def take_over(core: RankCore, publisher: Publisher, body: bytes) -> Response:
    """Answers another pod's offer at `TAKE_OVER_PATH`, with how many of its entries this pod now holds."""
    info = publisher.info
    if info.state != "ready" or not (info.pool and info.pool.peer_space):
        return JSONResponse(0)
    try:
        offer = msgpack.decode(body, type=Offer)
    except DecodeError as error:
        return Response(f"This is no offer: {error}", 400)
    if not all(each.entry.startswith(space_in(info.pool.peer_space)) for each in offer.entries):
        return Response("These entries are of another space.", 400)
    return JSONResponse(await core.call("take_over", body))


async def spread(offer: Offer, part_entries: int, peers: list[Callable[[Offer], Awaitable[int]]]) -> int:
    """Offers the entries in parts, and returns how many found a home.

    Peers first fill the room that costs them nothing. Then they take turns to evict what is older than a part.
    """
    placed = 0
    for displacing in (False, True):
        willing = deque(peers)
        while willing and placed < len(offer.entries):
            part = offer.entries[placed : placed + part_entries]
            taken = await willing[0](Offer(offer.source, part, displacing))
            placed += taken
            if taken < len(part):
                willing.popleft()
            elif displacing:
                willing.rotate(-1)
    return placed


async def _hand_to_peers(core: RankCore, publisher: Publisher, spec: PodSpec) -> None:
    while publisher.engine.storing:
        await asyncio.sleep(POLL_S)
    offer = msgpack.decode(await core.call("last_copies"), type=Offer)
    if not offer.entries:
        return
    mean_entry_bytes = publisher.engine.host_bytes // len(offer.entries)  # too high if some are spare, which is safe
    part_entries = min(OFFER_ENTRIES, OFFER_BYTES // max(mean_entry_bytes, 1) + 1)
    failed: set[str] = set()

    async def send(url: str, part: Offer) -> int:
        try:
            if url not in failed:
                async with http.post(url + TAKE_OVER_PATH, data=msgpack.encode(part), raise_for_status=True) as reply:
                    return int(await reply.json())
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("The pod at %s took no cache over: %r", url, error)
            failed.add(url)
        return 0

    peers = await _ready_peers(publisher.info, spec)
    async with pod_client(spec.secret, OFFER_S) as http:
        placed = await spread(offer, part_entries, [partial(send, peer.url) for peer in peers])
    if placed < len(offer.entries):
        log.warning("Other pods had room for %d of this pod's %d entries.", placed, len(offer.entries))


async def _ready_peers(own: PodInfo, spec: PodSpec) -> list[PodInfo]:
    assert own.pool
    async with leases.connect(spec.redis_url) as redis:
        records = await leases.read(redis, Names(spec.cluster), "pods")
    infos = []
    for record in records.values():
        with suppress(*UNREADABLE):
            infos.append(msgpack.decode(record, type=PodInfo))
    ready = (info for info in infos if info.state == "ready" and info.id != own.id)
    return [info for info in ready if info.pool and info.pool.peer_space == own.pool.peer_space]
