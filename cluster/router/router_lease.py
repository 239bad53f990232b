"""What a router says of itself. It keeps that in Redis, so that any router can give the status of all."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

from redis import RedisError, ResponseError

from cluster.index import leases
from cluster.index.mirror import Mirror
from cluster.index.redis_client import ReplicaError
from cluster.index.redis_support import RedisWatch
from cluster.index.schema import RENEW_S, Names, RouterState
from cluster.index.waking import wait_at_most
from cluster.router.admission import AdmissionQueues
from cluster.router.control_sync import ControlSync
from cluster.router.cpu_share import CpuShare
from cluster.router.inflight import InflightRequests
from cluster.router.pod_watch import PodWatch
from cluster.router.records.journal import Journal
from cluster.router.records.recorder import Recorder
from cluster.router.streams.handoff import StreamPaths
from cluster.router.tokenize.renderer import Renderer
from cluster.router.tokenize.tokenizer_loader import TokenizerLoader

TICK_S = 0.05
RETRY_S = 0.25
NO_LEASE = (
    "Pod {} answers, but Redis has no lease of it, so its hits are not predicted. "
    "Redis may be evicting keys for lack of memory, or the pod may not reach it."
)


@dataclass
class RouterLease:
    mirror: Mirror
    store_mirror: Mirror
    inflight: InflightRequests
    queues: AdmissionQueues
    renderer: Renderer
    tokenizers: TokenizerLoader
    watch: PodWatch
    recorder: Recorder | None
    redis_watch: RedisWatch
    journal: Journal
    control_sync: ControlSync
    streams: StreamPaths
    woken: asyncio.Event  # by a pod's news, a command or a request's end; all else waits for the next renewal
    refused: Counter[int] = field(default_factory=Counter)  # requests, by status
    cpu: CpuShare = field(default_factory=CpuShare)

    @property
    def router_id(self) -> str:
        return self.inflight.router_id

    def state(self) -> RouterState:
        problems = self.redis_watch.problems + self.tokenizers.problems() + self.journal.problems
        if self.recorder and self.recorder.file.problem:
            problems.append(self.recorder.file.problem)
        problems += [f"Pod {pod} does not answer, and gets no requests." for pod in self.watch.lost]
        problems += [f"Pod {pod} is too busy to answer, so new requests go to others." for pod in self.watch.busy]
        if not self.mirror.problem:
            problems += [NO_LEASE.format(pod) for pod in self.mirror.unleased]
        waiting = self.renderer.rendering + self.queues.waiting
        followed = self.mirror.pods | self.store_mirror.pods
        return RouterState(
            ready=self.tokenizers.tried_all and bool(self.mirror.pods),
            busy=waiting > 0 or self.inflight.any or self.journal.busy,
            waiting=waiting,
            refused=dict(self.refused),
            applied={pod_id: pod.latest.number for pod_id, pod in followed.items() if pod.synced},
            unreadable_updates=self.mirror.unreadable_updates,
            problems=problems,
            lag_s=round(self.mirror.lag_s, 4),
            progress=self.journal.shared.progress.number,
            control_number=self.control_sync.applied,
            phase=self.tokenizers.phase,
            cpu_share=self.cpu.share,
            carried_streams=self.streams.carried_streams,
            stream_path=self.streams.in_use,
        )

    async def keep(self, redis: leases.Client, names: Names) -> None:
        written = None
        written_at = 0.0
        sampled_at = 0.0
        while leases.not_cancelled():
            if self.tokenizers.phase or time.monotonic() - sampled_at > RENEW_S:
                self.cpu.sample(is_loading=bool(self.tokenizers.phase))
                sampled_at = time.monotonic()
            self.woken.clear()
            state = self.state()
            if _is_news(state, written) or time.monotonic() - written_at > RENEW_S:
                try:
                    await leases.renew(redis.pipeline(), names, "routers", self.router_id, state).execute()
                    written = state
                    written_at = time.monotonic()
                except (ResponseError, ReplicaError) as error:
                    self.mirror.note_refused_write(error)
                    await asyncio.sleep(RETRY_S)
                except (RedisError, OSError):
                    pass  # the mirror reports it
            await asyncio.sleep(TICK_S)
            if state == written and state.ready and not (state.busy or state.phase):
                await wait_at_most(self.woken, written_at + RENEW_S - time.monotonic())


def _is_news(state: RouterState, written: RouterState | None) -> bool:
    """While a router is busy the cluster is not settled, whatever it has mirrored. But a command may be waiting."""
    if written and written.busy and state.busy:
        return state.control_number != written.control_number
    return state != written
