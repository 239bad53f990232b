"""Starts, watches and stops a pod's server process. Loads no vLLM."""

import asyncio
import signal
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import aiohttp
from msgspec import Struct
from msgspec.structs import replace
from redis import RedisError

from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.event_log import EventKind, add_event
from cluster.index.schema import LEASE_S, PODS_KEPT_S, Failure, Names
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.activity import Activity
from cluster.pod.supervisor.cause import cause_of_end
from cluster.pod.supervisor.child import give_way, has_stopped_process, kill_group, start_child
from cluster.pod.supervisor.fallback import plainer_spec
from cluster.pod.supervisor.further_nodes import FollowerLink, Followers, reserve_port
from cluster.pod.supervisor.pod_log import PodLog
from cluster.protocol.heartbeat import HEARTBEAT_VARIABLE, IMPORTING, START_PHASES, open_heartbeat
from cluster.protocol.pod_api import GAUGES_PATH
from cluster.protocol.pod_client import pod_client
from cluster.protocol.ranks import rank_ids, rank_infos

POLL_S = 1
# The polls in a row with each symptom, after which a pod is killed.
STOPPED_POLLS = 10
SILENT_POLLS = 10
BUSY_POLLS = 100
CLOSED_POLLS = 60
MAX_STEP_S = 600
LOG_TAIL_BYTES = 200_000
LOG_POLL_S = 2


class PodProcess:
    def __init__(
        self, spec: PodSpec, environment: dict[str, str], log_dir: Path, followers: Sequence[FollowerLink] = ()
    ) -> None:
        self._port_holder = reserve_port(spec.info.node)
        info = replace(spec.info, url="http://{}:{}".format(*self._port_holder.getsockname()))
        self.spec = replace(spec, info=info)
        self._folder = tempfile.TemporaryDirectory(prefix="pod-", dir=environment.get("VLLM_RPC_BASE_PATH"))
        heartbeat_path = f"{self._folder.name}/heartbeat"
        self._heartbeat = open_heartbeat(heartbeat_path)
        self._environment = environment | {"VLLM_RPC_BASE_PATH": self._folder.name, HEARTBEAT_VARIABLE: heartbeat_path}
        self._redis = leases.connect(spec.redis_url)
        self._names = Names(spec.cluster)
        self.log_path = log_dir / f"{info.id}.log"
        # Routers look for a log under the id that they know.
        self._log = PodLog(self.log_path, [f"{rank_id}.log" for rank_id in rank_ids(info) if rank_id != info.id])
        self.ended: str | None = None  # why the pod no longer serves
        self._followers = Followers(followers, self._log, Path(self._folder.name))

    async def start(self) -> None:
        """Returns once the pod serves, or raises with the engine's own error."""
        with suppress(RedisError, OSError):
            for pod_id in {self.spec.info.id, *rank_ids(self.spec.info)}:
                await self._redis.set(self._names.node_of(pod_id), self.spec.info.node, ex=PODS_KEPT_S)
        self._reporting = asyncio.create_task(self._report_log_problems())
        while cause := await self._try_start():
            plainer = plainer_spec(self.spec, cause, self._heartbeat.broken.decode())
            if plainer is None:
                break
            self.spec = plainer
        self._port_holder.close()
        if cause:
            await self._leave(f"did not start: {cause}")
            raise WarmpodError(self.ended)
        self._followers.serving = True
        self._activity = Activity(self._process.pid, self._heartbeat)
        with suppress(RedisError, OSError):
            await self._redis.delete(self._names.key("failures", self.spec.info.group))
        await self._note("ready", f"Pod {self.spec.info.id} is ready on {self.spec.info.node}.")
        self._watching = asyncio.create_task(self._watch())

    async def gauges(self) -> dict[str, float]:
        async with self._session() as http, http.get(self.spec.info.url + GAUGES_PATH) as reply:
            return dict(await reply.json())

    def _session(self) -> aiohttp.ClientSession:
        return pod_client(self.spec.secret, timeout_s=5)

    async def stop(self, drain_s: float) -> None:
        """Lets running requests finish for up to `drain_s`."""
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exit(), drain_s)
        self._kill()
        await self._watching

    def _launch(self) -> None:
        self._heartbeat.phase = IMPORTING
        self._heartbeat.broken = b""
        self._log.forget()
        self._process = start_child(self._followers.launch(self.spec), self._environment, self._log.pipe_path)
        if self.spec.info.device == "cpu":
            give_way(self._process.pid)

    async def _try_start(self) -> str | None:
        """Returns the cause if the process ends before it serves."""
        self._launch()
        async with self._session() as http:
            while self._running:
                info = replace(self.spec.info, pid=self._process.pid, phase=START_PHASES[self._heartbeat.phase])
                await self._write("starting", {rank.id: rank for rank in rank_infos(info)}, lease_s=3)
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with http.get(f"{info.url}/health") as reply:
                        if reply.ok:
                            return None
                await asyncio.sleep(0.25)
        return await self._end()

    @property
    def _running(self) -> bool:
        return self._process.poll() is None and not self._followers.ending

    async def _exit(self) -> None:
        while self._running:
            await asyncio.sleep(0.1)

    async def _watch(self) -> None:
        frozen = asyncio.create_task(self._kill_when_frozen())
        standing_in = asyncio.create_task(self._activity.run(self._extend_lease))
        draining = asyncio.create_task(self._drain_when_a_node_leaves())
        await self._exit()
        symptom = frozen.result() if frozen.done() else None
        for task in (standing_in, frozen, draining):
            task.cancel()
        cause = await self._end()
        if symptom:
            await self._leave(f"froze: {symptom}")
        else:
            await self._leave(f"died: {cause}" if self._process.returncode else None)

    async def _drain_when_a_node_leaves(self) -> None:
        await self._followers.leaving.wait()
        self._process.send_signal(signal.SIGTERM)

    async def _kill_when_frozen(self) -> str:
        """Polls are counted, not seconds, so that an actor that was itself held up blames no engine."""
        polls: Counter[str] = Counter()  # since it was last well
        while True:
            await asyncio.sleep(POLL_S)
            symptom, patience = await self._symptom()
            if not symptom:
                polls.clear()
                continue
            polls[symptom] += 1
            if polls[symptom] >= patience:
                self._kill()
                return symptom

    async def _symptom(self) -> tuple[str, int]:
        if has_stopped_process(self._process.pid):
            return "one of its processes was stopped", STOPPED_POLLS
        if node := self._followers.stopped_on:
            return f"one of its processes on {node} was stopped", STOPPED_POLLS
        try:
            stalled = (await self.gauges())["stalled_s"] > MAX_STEP_S
        except TimeoutError:
            if self._activity.state != "frozen":
                return "its server has been too busy to answer for ten minutes", BUSY_POLLS
            return "its server no longer answers", SILENT_POLLS
        except aiohttp.ClientError:
            return "its server has closed its port, but does not end", CLOSED_POLLS
        if stalled:
            return f"its engine took no step for {MAX_STEP_S} s", 1
        return "", 1

    def _kill(self) -> None:
        kill_group(self._process.pid)

    async def _end(self) -> str:
        """Ends what is left on every node, and returns the cause."""
        exit_code = self._process.poll()  # none if a further node ended first
        self._kill()
        await self._followers.stop()
        await asyncio.to_thread(self._process.wait)
        return cause_of_end(self._log_tail(), exit_code, self._followers.ending)

    def _log_tail(self) -> str:
        return self._log.recent().data[-LOG_TAIL_BYTES:].decode(errors="replace")

    async def _report_log_problems(self) -> None:
        """Status lists them among the failures, once for each node. They lapse unless a pod renews them."""
        while leases.not_cancelled():
            self._log.retry()
            problems = self._followers.log_problems | {self.spec.info.node: self._log.problem}
            for node, problem in problems.items():
                if problem:
                    await self._report_log_problem(node, problem)
            await asyncio.sleep(LOG_POLL_S)

    async def _report_log_problem(self, node: str, problem: str) -> None:
        message = f"Pods on {node} keep no logs, since `log_dir` cannot be written: {problem}. Free it, or set another."
        with suppress(RedisError, OSError):
            await leases.renew_failure(self._redis, self._names, f"log_dir:{node}", Failure("", message))

    async def _leave(self, failure: str | None) -> None:
        self._reporting.cancel()
        self._log.close()
        info = self.spec.info
        self._folder.cleanup()
        ended = f"Pod {info.id} {failure or 'was drained'} (`warmpod logs {info.id}`; {self.log_path} on {info.node})"
        await self._note("died" if failure else "drained", ended)  # before it is missed, so that status knows why
        await self._write("pods", {rank.id: replace(rank, state="gone") for rank in rank_infos(info)})
        self.ended = ended
        if failure:
            await self._write("failures", {info.group: Failure(info.id, self.ended)}, lease_s=leases.FAILURE_KEPT_S)

    async def _note(self, kind: EventKind, message: str) -> None:
        with suppress(RedisError, OSError):
            await add_event(self._redis, self._names, kind, message, self.spec.info.id, self.spec.info.group)

    async def _extend_lease(self) -> None:
        pipe = self._redis.pipeline()
        for rank_id in rank_ids(self.spec.info):
            leases.extend_pod(pipe, self._names, rank_id)
        with suppress(RedisError, OSError):
            await pipe.execute()

    async def _write(self, kind: leases.Kind, records: Mapping[str, Struct], lease_s: int = LEASE_S) -> None:
        pipe = self._redis.pipeline()
        for member, record in records.items():
            leases.renew(pipe, self._names, kind, member, record, lease_s)
        with suppress(RedisError, OSError):  # the routers report a Redis that is away
            await pipe.execute()
