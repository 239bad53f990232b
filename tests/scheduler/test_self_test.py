"""The self-test's checks of the cache, on vLLM's real scheduler with layouts that no CPU pod has.

A check that fails wrongly would cost a sound pod its hook or its pool.
"""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cluster.pod import self_test
from cluster.pod.self_test_client import CheckFailed, Computed, SelfTestClient
from cluster.prefix.keys import Prompt, tenants_salt
from cluster.protocol.reports import PoolSettings
from cluster.routing.placement import resumes_anywhere
from tests.scheduler.test_scheduler import FULL, HYBRID, LAYOUTS
from tests.support.fake import info
from tests.support.scheduler import Engine

OF_THE_SERVER = (self_test.check_flow, self_test.check_handed_ids, self_test.check_resume)
CHECKS = [self_test.check_isolation, *(check for _, check in self_test.CHECKS if check not in OF_THE_SERVER)]
# The pool cannot restore a draft window, and the stand-in workers write no checkpoint inside a pass.
WITHOUT_POOL = ("draft window", "hybrid, inside the pass")


class SchedulerTrial(SelfTestClient):
    """It gives requests straight to a scheduler, as a pod's front would have them arrive."""

    def __init__(self, engine, max_tokens=10_000):
        self.rig, self.max_prompt_tokens, self.tenant, self.reads_cache = engine, max_tokens, "tenant", True
        self.info = info("pod", layout=engine.hello.layout, pool=engine.hello.pool)
        self.publisher, self.stored = SimpleNamespace(holdings=engine.holdings), set()
        self.engine = SimpleNamespace(
            model_config=SimpleNamespace(get_vocab_size=lambda: 300),
            vllm_config=engine.scheduler.vllm_config,
        )
        self.core = AsyncMock()

    async def logprobs_fields(self):
        return {}

    async def send(self, prompt, hints, ids=()):
        prompts, first_message = prompt if isinstance(prompt[0], list) else [prompt], len(self.rig.messages)
        salt = tenants_salt(hints.scheduler_hints.tenant, None)
        ids = [self.rig.add(Prompt(each, salt), scheduler_hints=hints.scheduler_hints) for each in prompts]
        self.rig.finish()
        reports = self.rig.messages[first_message:]
        self.prefills = [prefill for report in reports for prefill in report.prefills]
        events = [event for report in reports for event in report.events]
        stores = [event for event in events if (event.action, event.medium) == ("store", "device")]
        self.stored |= {(event.engine_group, key) for event in stores for key in event.keys}
        self.publisher.engine = reports[-1].load
        return [Computed(each, cached_tokens=self.rig.hits[name]) for each, name in zip(prompts, ids, strict=True)]

    async def reset_device_cache(self):
        assert self.rig.scheduler.reset_prefix_cache()


@pytest.mark.parametrize("max_tokens", [10_000, 70], ids=["roomy", "tiny context"])
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_sound_engine_passes_and_is_left_as_it_began(layout, max_tokens):
    pool = None if layout in WITHOUT_POOL else PoolSettings(host_bytes=60_000)
    engine = Engine(**LAYOUTS[layout], blocks=60, overlap=True, pool=pool)
    reporter, [_, first_report] = engine.scheduler.warmpod, engine.messages
    reporter.begin_self_test()
    client = SchedulerTrial(engine, max_tokens)
    for check in CHECKS:
        await check(client)
    await client.reset_device_cache()
    reporter.end_self_test()
    assert engine.messages[-2:] == [engine.hello, first_report]
    if pool:
        engine.close()


@pytest.mark.parametrize(
    ("check", "groups", "complaint"),
    [(self_test.check_placement, HYBRID, "made no checkpoint"), (self_test.check_order, [FULL], "short prompt waited")],
)
async def test_an_engine_that_ignores_its_hints_fails(check, groups, complaint):
    engine = Engine(groups)
    engine.scheduler.warmpod.steering = None
    with pytest.raises(CheckFailed, match=complaint):
        await check(SchedulerTrial(engine))


async def test_an_engine_whose_events_are_lost_fails():
    engine = Engine(HYBRID)
    engine.scheduler.kv_cache_manager.block_pool.enable_kv_cache_events = False
    with pytest.raises(CheckFailed, match="a hit of 0 tokens was predicted, and the engine had 64"):
        await self_test.check_prediction(SchedulerTrial(engine))


async def test_a_connector_that_is_never_asked_fails():
    engine = Engine(HYBRID, pool=PoolSettings(host_bytes=60_000))
    engine.scheduler.connector.get_num_new_matched_tokens = lambda request, tokens: (0, False)
    with pytest.raises(CheckFailed, match="a restore of 128 tokens was predicted, and the engine had 0"):
        await self_test.check_pool(SchedulerTrial(engine))
    engine.close()


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in WITHOUT_POOL])
async def test_the_output_after_a_restore_of_two_pages_or_more_is_compared(layout):
    engine = Engine(**LAYOUTS[layout], blocks=60, overlap=True, pool=PoolSettings(host_bytes=60_000))
    client, hello = SchedulerTrial(engine), engine.hello
    prompts = self_test._prompts_to_restore(client, hello.layout, hello.pool.partial_hits)
    compared = await self_test._restore(client, hello.layout, prompts, {})
    assert len(compared) == 2 if resumes_anywhere(hello.layout) else compared
    assert max(engine.hits.values()) > hello.layout.block_tokens
    engine.close()
