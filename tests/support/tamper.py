"""Loaded into test pods through vLLM's own flags, to show that a check fails when the engine does wrong."""

import os
import signal
import time
from itertools import count
from pathlib import Path

from starlette.datastructures import Headers

from cluster.pool.peer_reader import PeerReader
from cluster.pool.store.backends import RedisBackend
from cluster.protocol.hints import decode_hints
from cluster.protocol.pod_api import HINTS_HEADER


class Middleware:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        tamper = scope["type"] == "http" and Headers(scope=scope).get("x-tamper")
        if not tamper:
            return await self.app(scope, receive, send)
        engine = scope["app"].state.engine_client
        submit = engine.engine_core.add_request_async

        async def submit_reading(request):
            request.params.skip_reading_prefix_cache = False
            await submit(request)

        if tamper == "zero-state":
            await engine.collective_rpc("zero_next_resumed_state")
        elif tamper.startswith("kill-store "):
            await engine.collective_rpc("kill_store_at_third_read", args=(int(tamper.split()[1]),))
        elif tamper.startswith("hold-peer-read "):
            await engine.collective_rpc("hold_next_peer_read", args=(tamper.partition(" ")[2],))
        elif tamper.startswith("hold-prefill ") and decode_hints(Headers(scope=scope)[HINTS_HEADER]).decode_url:
            await engine.collective_rpc("hold_after_tokens", args=(tamper.partition(" ")[2], 2000))
        elif tamper == "read-cache":
            engine.engine_core.add_request_async = submit_reading
        try:
            await self.app(scope, receive, send)
        finally:
            engine.engine_core.add_request_async = submit


class WorkerExtension:
    def kill_store_at_third_read(self, pid):
        get, reads = RedisBackend.get, count(1)

        def get_or_kill(backend, name):
            if next(reads) == 3:
                os.kill(pid, signal.SIGKILL)
            return get(backend, name)

        RedisBackend.get = get_or_kill

    def hold_next_peer_read(self, gate):
        """Makes the file `gate` when the read is about to begin, and begins it when that is gone."""
        read = PeerReader.read

        def read_when_let(*args):
            PeerReader.read = read
            Path(gate).touch()
            while Path(gate).exists():
                time.sleep(0.01)
            return read(*args)

        PeerReader.read = read_when_let

    def hold_after_tokens(self, gate, tokens):
        """Makes the file `gate` when this many more tokens have been computed, and goes on when that is gone."""
        runner, steps = self.model_runner, []
        execute = runner.execute_model

        def execute_when_let(step, *args, **kwargs):
            if sum(steps) >= tokens:
                del runner.execute_model
                Path(gate).touch()
                while Path(gate).exists():
                    time.sleep(0.01)
            steps.append(step.total_num_scheduled_tokens)
            return execute(step, *args, **kwargs)

        runner.execute_model = execute_when_let

    def zero_next_resumed_state(self):
        """Zeroes the Mamba checkpoints that the next request resumes from, and no attention block."""
        runner = self.model_runner
        layers = runner.vllm_config.compilation_config.static_forward_context
        execute = runner.execute_model

        def execute_after_zeroing(step, *args, **kwargs):
            for request in step.scheduled_new_reqs:
                del runner.execute_model
                for group, blocks in zip(runner.kv_cache_config.kv_cache_groups, request.block_ids, strict=True):
                    if "Mamba" in type(group.kv_cache_spec).__name__:
                        sources = [source for source, copy in step.kv_cache_block_copies or () if copy in blocks]
                        for name in group.layer_names:
                            for state in layers[name].kv_cache:
                                state[[*blocks, *sources]] = 0
            return execute(step, *args, **kwargs)

        runner.execute_model = execute_after_zeroing
