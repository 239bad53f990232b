"""A pod's real `Front`, on a real port, over an engine that computes nothing."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from itertools import count
from types import SimpleNamespace

import uvicorn
from msgspec.structs import replace
from redis import RedisError
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from cluster.index import leases
from cluster.index.control_state import ControlCopy
from cluster.index.publisher import Publisher
from cluster.index.schema import Names
from cluster.pod.flow import Flow
from cluster.pod.front import Front, current_request
from cluster.pod.rank import Rank, RankCore
from cluster.pod.tracker import RequestTracker
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.pod_api import TOKEN_HEADER, token_for
from cluster.protocol.ranks import rank_infos
from cluster.protocol.reports import EndedPrefill, LegProgress, Report
from cluster.protocol.stream_handoff import REST_PATH

NAMES, SECRET = Names("default"), "secret"


class StubResources:
    engine_dead = True  # so that a failed engine counts as killed, and no request as its cause

    def validate_alive(self, frames):
        pass


class StubEngine:
    """As much of vLLM's `AsyncLLM` as the front uses."""

    def __init__(self, ranks):
        self.errored = False
        self.requests = []  # the sequences that its core was given
        self.calls = []  # the core's other methods that were called, each with its rank
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=ranks))
        self.engine_core = SimpleNamespace(
            core_engines=list(range(ranks)),
            add_request_async=self._add_request,
            get_output_async=None,
            resources=StubResources(),
            call_utility_async=self._call,
            _call_utility_async=self._call,
        )
        self.output_processor = SimpleNamespace(request_states={})  # of the unfinished sequences
        self._numbers = count()

    async def submit(self, state=None):
        """As vLLM's API app does for a prompt. Returns the sequence. With a state, it runs until that is removed."""
        name, params = str(next(self._numbers)), SimpleNamespace(skip_reading_prefix_cache=False)
        sequence = SimpleNamespace(cache_salt=None, params=params, trace_headers=None, data_parallel_rank=None)
        sequence.request_id = sequence.external_req_id = name
        sequence.lora_request = sequence.sampling_params = None
        if state:
            self.output_processor.request_states[name] = state
        await self.engine_core.add_request_async(sequence)
        return sequence

    async def reset_prefix_cache(self):
        return await self._call("reset_prefix_cache")

    async def _add_request(self, sequence):
        self.requests.append(sequence)

    async def _call(self, method, *args, engine=0):
        self.calls.append((args[0] if method == "warmpod_call" else method, engine))
        return 1


class StubPod:
    """`answer` stands for vLLM's API app, and can be replaced. Its request has the pod in `state.pod`."""

    def __init__(self, redis_url, pod_info):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.id, self.info = pod_info.id, replace(pod_info, url=self.url)
        self.token = {TOKEN_HEADER: token_for(SECRET, self.url)}
        self.arrived = []  # every request at its port
        self.received = []  # the headers and body of those that the front let through
        self.open_requests = 0
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.engine = StubEngine(pod_info.ranks)
        self.publishers = [Publisher(leases.connect(redis_url), NAMES, each) for each in rank_infos(self.info)]
        self.publisher = self.publishers[0]
        self._trackers = [RequestTracker(publisher) for publisher in self.publishers]
        self.front = Front(self.engine, SECRET, Flow(self.engine, 1, Heartbeat()))
        cores = [RankCore(self.engine, rank, hook=None) for rank in range(pod_info.ranks)]
        self.front.attach(self._app, [Rank(*pair, lambda: None) for pair in zip(cores, self._trackers, strict=True)])
        settings = {"log_level": "critical", "lifespan": "off", "ws": "none", "timeout_graceful_shutdown": 0}
        self.server = uvicorn.Server(uvicorn.Config(self, **settings))

    @property
    def collections(self):
        """The proxy's requests for the rest of a stream."""
        return [request for request in self.arrived if request.url.path.startswith(REST_PATH)]

    async def start(self):
        self._serving = asyncio.create_task(self.server.serve([self._listener]))
        while not self.server.started:
            await asyncio.sleep(0)

    async def stop(self):
        """Its port closes, as at a process's death."""
        for listening in self.server.servers:
            listening.close()
        cut_connections(self.server)
        self.server.should_exit = self.server.force_exit = True

    async def wait_stopped(self):
        await self._serving

    async def follow_control(self):
        """It only says that it has applied them."""
        control = ControlCopy(self.publisher._redis, NAMES, SECRET)
        while leases.not_cancelled():
            with suppress(RedisError):
                await control.read()
            if self.publisher.info.control_number != control.current.number:
                self.publisher.info = replace(self.publisher.info, control_number=control.current.number)
                self.publisher.wake()
            await control.wait_for_news()

    async def answer(self, request):
        return JSONResponse({"pod": self.id})

    async def prefill(self, prompt_tokens, hit_tokens=0, state=None):
        """For an `answer`: the engine takes a prompt, and its hook reports that it is computed and saved."""
        sequence = await self.engine.submit(state)
        ended = EndedPrefill(sequence.request_id, prompt_tokens, hit_tokens, external_tokens=0)
        saved = LegProgress(sequence.request_id, saved=True)
        tracker = self._trackers[sequence.data_parallel_rank or 0]
        tracker.apply(Report([], [ended], tracker.publisher.engine, legs=[saved]))
        return sequence

    @asynccontextmanager
    async def generating(self, prompt_tokens, hit_tokens=0):
        """For an `answer`: a sequence that runs until the block ends. Yields the list of its output tokens."""
        output = []
        state = SimpleNamespace(prompt_len=prompt_tokens, num_cached_tokens=hit_tokens, num_cache_creation_tokens=0)
        state.is_prefilling, state.stats = False, None
        state.detokenizer = SimpleNamespace(num_output_tokens=output.__len__)
        sequence = await self.prefill(prompt_tokens, hit_tokens, state)
        try:
            yield output
        finally:
            del self.engine.output_processor.request_states[sequence.request_id]

    async def __call__(self, scope, receive, send):
        self.arrived.append(Request(scope))
        await self.thawed.wait()
        await self.front(scope, receive, send)

    async def _app(self, scope, receive, send):
        """Like vLLM's, it stops when its client leaves."""
        request = Request({**scope, "state": {"pod": self, "tracked": current_request.get()}}, receive)
        self.received.append((request.headers, await request.body()))
        answer = self.answer  # a test may set the next one as soon as it sees this request open

        async def respond():
            await (await answer(request))(scope, asyncio.Event().wait, send)

        self.open_requests += 1
        responding, leaving = asyncio.create_task(respond()), asyncio.create_task(receive())
        try:
            await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            leaving.cancel()
            self.open_requests -= 1


def cut_connections(server):
    """As the death of its process would."""
    for connection in list(server.server_state.connections):
        connection.transport.abort()


async def cut(request):
    """An answer that only breaks its connection."""
    for connection in list(request.state.pod.server.server_state.connections):
        if connection.client == request.scope["client"]:
            connection.transport.abort()
    await asyncio.Future()


def stream_of(*chunks, end="well", headers=None, media_type="text/event-stream"):
    """An answer for a stub pod. It can also `break` or `hang` at its end."""

    async def answer(request):
        async def body():
            for chunk in chunks or [b""]:  # the front sends the headers with the first chunk
                yield chunk
            if end == "hang":
                await asyncio.Future()
            for _ in range(25):  # the router shares this loop, and needs some turns of it to read the chunks
                await asyncio.sleep(0.002)
            if end == "break":
                await cut(request)

        return StreamingResponse(body(), headers=headers, media_type=media_type)

    return answer
