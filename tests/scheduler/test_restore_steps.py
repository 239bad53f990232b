"""How many steps a restore takes on a busy accelerator, under vLLM's real scheduler and its runner's own polling."""

from contextlib import nullcontext
from copy import copy
from inspect import signature
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.request import RequestStatus

from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from cluster.routing.cost import RESTORE_STEPS
from tests.support.model import Workers
from tests.support.prompts import tokens
from tests.support.scheduler import IS_035, Engine

pytestmark = pytest.mark.skipif(not IS_035, reason="these parts of the connector's interface came with vLLM 0.35")

HYBRID = [("mamba", 64), ("full", 64)]
PROMPT = Prompt(tokens(300, 0))


class Accelerator(Workers):
    """A pass is queued at its launch, and ends when its output is taken. A load takes a moment after its fence."""

    def __init__(self, config, *args, **options):
        from vllm.v1.worker.gpu import kv_connector

        super().__init__(config, *args, **options)
        [(worker, self._pages)] = self._ranks
        self._queued_passes, self._loads = 0, []
        held_back = SimpleNamespace(submit=lambda *call: self._loads.append((self._queued_passes, *call)))
        worker._mover._loading = dict.fromkeys(worker._mover._loading, held_back)
        unused = [None] * (len(signature(kv_connector.ActiveKVConnector).parameters) - 1)
        with (
            mock.patch.object(kv_connector, "get_kv_transfer_group", return_value=worker),
            mock.patch.object(worker, "register_kv_caches"),
        ):
            self._runner = kv_connector.ActiveKVConnector(config, *unused)
        self._in_context = mock.patch.multiple(
            kv_connector, set_forward_context=lambda *args: nullcontext(), get_forward_context=lambda: None
        )

    def execute(self, scheduler, step):
        self._update_tables(step)
        self._runner.pre_forward(step)
        self._run_pass(0, self._pages, scheduler, step)
        self._queued_passes = number = self._queued_passes + 1
        take_results, output = self._runner.transfer_results_taker(), copy(EMPTY_MODEL_RUNNER_OUTPUT)
        with self._in_context:
            output.kv_connector_output = self._runner.post_forward(step.finished_req_ids)

        def end():
            while self._loads and self._loads[0][0] < number:
                _, load, attempt = self._loads.pop(0)
                load(attempt)
            if take_results:
                take_results(output)
            return output.kv_connector_output

        return end


def busy_pod_with_the_prompt_in_host_memory(**options):
    engine = Engine(HYBRID, unit=16, overlap=True, pool=PoolSettings(host_bytes=1 << 20), **options)
    engine.run(PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    engine.add(Prompt(tokens(20, "a long answer")), answer_tokens=100_000)
    for _ in range(3):
        engine.step()
    return engine


def steps_until(engine, request_id, status):
    request = engine.scheduler.requests[request_id]
    for steps in range(1, 5000):
        engine.step()
        if request.status == status:
            return steps
    pytest.fail(f"the request is still {request.status}")


def test_a_quick_restore_runs_as_many_steps_after_its_admission_as_the_router_counts():
    engine = busy_pod_with_the_prompt_in_host_memory(workers=Accelerator)
    request = engine.add(PROMPT, answer_tokens=9)
    steps_until(engine, request, RequestStatus.WAITING_FOR_REMOTE_KVS)
    assert steps_until(engine, request, RequestStatus.RUNNING) == RESTORE_STEPS == 2
    engine.step()
    assert engine.external[request] == 288


def test_a_restore_that_the_router_expects_starts_while_the_batch_is_full():
    engine = busy_pod_with_the_prompt_in_host_memory(max_num_seqs=1, max_num_inflight_kv_loads=4)
    engine.add(Prompt(tokens(300, "cold")), scheduler_hints=SchedulerHints())
    request = engine.add(PROMPT, scheduler_hints=SchedulerHints(hit_tokens=288))
    steps_until(engine, request, RequestStatus.WAITING_FOR_REMOTE_KVS)


def test_a_follower_that_seems_to_expect_a_restore_still_waits_for_its_leader():
    engine = Engine(HYBRID, unit=16, pool=PoolSettings(host_bytes=1 << 20), max_num_inflight_kv_loads=4)
    engine.add(Prompt(tokens(1064, 0) + [1] * 99), scheduler_hints=SchedulerHints(placing=True))
    follower = engine.add(Prompt(tokens(1064, 0) + [2] * 99), scheduler_hints=SchedulerHints(1056, placing=True))
    engine.finish()
    assert engine.hits[follower] == 1056


def test_a_pod_saves_and_restores_after_a_sleep():
    engine = Engine(HYBRID, unit=16, pool=PoolSettings(host_bytes=1 << 20))
    [(worker, _)] = engine._workers._ranks
    worker.unregister_kv_caches()
    worker.restore_kv_caches()
    engine.run(PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    assert engine.run(PROMPT) == 288
