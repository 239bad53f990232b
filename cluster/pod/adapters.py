"""A pod's LoRA adapters. vLLM keys an adapter's cache by its name and path, so its content goes into the salt."""

import asyncio
import hashlib
import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from vllm.lora.request import LoRARequest

from cluster.config.flags import Adapter
from cluster.config.vllm_app import served_models
from cluster.config.vllm_args import MAX_ADAPTERS
from cluster.engine.connector.weights import UnknownWeights, adapter_files
from cluster.errors import WarmpodError
from cluster.prefix.keys import adapters_salt
from cluster.protocol.pod_info import LoadedAdapter

FIRST_ID = 1 << 20  # above those that vLLM gives
RETIRED_FOR_S = 60  # a request that has chosen the old content may still be fetching its media


class LiveAdapters:
    def __init__(self, engine: Any, app: Any, given: Sequence[Any]) -> None:
        """`given` are those of the flags, which vLLM has loaded."""
        self._engine = engine
        self._models = served_models(app)
        self._served: dict[str, Any] = self._models.lora_requests
        self.wanted = [Adapter(each.name, each.path, each.base_model_name, each.is_3d_lora_weight) for each in given]
        self.loaded = {
            each.name: LoadedAdapter(each.path, _digest(each) or secrets.token_hex(8)) for each in self.wanted
        }
        self._digests = {self._served[name].lora_int_id: each.digest for name, each in self.loaded.items()}
        self._first_names = set(self._served)
        self._ids = count(FIRST_ID)
        self._retiring: set[asyncio.Task[None]] = set()

    def salt(self, request: Any) -> str | None:
        """For a request on its way to the engine."""
        adapter_id = request.lora_request and request.lora_request.lora_int_id
        if adapter_id and adapter_id not in self._digests and request.lora_request.lora_name not in self._first_names:
            # An external pod's old clients can load one by vLLM's own route. Its cache is for this pod alone.
            self._digests[adapter_id] = secrets.token_hex(8)
        if adapter_id in self._digests and not self._digests[adapter_id]:
            raise ValueError("The adapter was replaced while this request was being read. Send it again.")
        return adapters_salt(self._digests.get(adapter_id), request.cache_salt)

    async def reload(self) -> list[str]:
        """Returns the problems. An adapter that cannot be loaded goes on serving as it was."""
        problems = []
        for adapter in self.wanted:
            try:
                await self._load(adapter)
            except Exception as error:  # vLLM raises whatever its loaders do
                problems.append(f"cannot load the adapter {adapter.name}: {error}")
        for name in self.loaded.keys() - {adapter.name for adapter in self.wanted}:
            del self.loaded[name]
            self._retire(self._served.pop(name))
        return problems

    async def _load(self, adapter: Adapter) -> None:
        digest = await asyncio.to_thread(_digest, adapter)
        if digest and self.loaded.get(adapter.name) == LoadedAdapter(adapter.path, digest):
            return
        if self._models.is_base_model(adapter.name):
            raise WarmpodError("the model itself has that name")
        if sum(map(bool, self._digests.values())) >= MAX_ADAPTERS:
            raise WarmpodError(f"a pod holds at most {MAX_ADAPTERS}, with those that were replaced just now")
        request = LoRARequest(adapter.name, next(self._ids), adapter.path, is_3d_lora_weight=adapter.is_3d_lora_weight)
        request.base_model_name = adapter.base_model_name
        await self._engine.add_lora(request)
        digest_after = await asyncio.to_thread(_digest, adapter)  # one from a hub is on the disk only now
        if not digest_after or digest not in (None, digest_after):
            await self._engine.remove_lora(request.lora_int_id)
            raise WarmpodError("its files changed while they were being read")
        if adapter.name in self.loaded:
            self._retire(self._served[adapter.name])
        self._digests[request.lora_int_id] = digest_after
        self._served[adapter.name] = request
        self.loaded[adapter.name] = LoadedAdapter(adapter.path, digest_after)

    def _retire(self, request: Any) -> None:
        task = asyncio.create_task(self._unload_when_unused(request.lora_int_id))
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    async def _unload_when_unused(self, adapter_id: int) -> None:
        """A worker that lacks a request's adapter reads the path again, which now has other content."""
        await asyncio.sleep(RETIRED_FOR_S)
        self._digests[adapter_id] = ""
        unfinished = self._engine.output_processor.request_states
        earlier = set(unfinished)
        while not earlier.isdisjoint(unfinished):
            await asyncio.sleep(1)
        await self._engine.remove_lora(adapter_id)


def _digest(adapter: Adapter) -> str | None:
    with suppress(UnknownWeights, OSError):
        facts = adapter_files(adapter.path), adapter.is_3d_lora_weight
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    return None
