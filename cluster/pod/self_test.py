"""Sends real requests through the hook and the pool before a pod says that it is ready.

A check fails only on a contradiction. Where a context or a cache is too small to show one, it passes.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from random import choices

from vllm.utils.hashing import sha256_cbor

from cluster.errors import WarmpodError, say
from cluster.pod.crashes import unless_it_dies
from cluster.pod.scores import Runs
from cluster.pod.self_test_client import CheckFailed, Computed, NotServed, SelfTestClient
from cluster.pod.supervisor.cause import CHECK_FAILED
from cluster.prefix.holders import Holders
from cluster.prefix.keys import Prompt, engine_salt, prompt_keys
from cluster.prefix.layout import Layout, floor_to
from cluster.protocol.handed_ids import text_digest
from cluster.protocol.heartbeat import Switch
from cluster.protocol.hints import SchedulerHints
from cluster.routing.placement import dropped_tokens, entries_of, resumes_anywhere

CHECK_S = 600  # a first request may compile kernels
SHORT_TOKENS = 4
LONG_TOKENS = 100
MAX_SEARCHED_TOKENS = 8192  # for a prompt that hits, when the cache's layout is unknown
PAUSES_S = (0.1, 0.5, 2.5)  # each gives two prompts longer to reach the engine together
RESTORE_ATTEMPTS = 6
WORDS_PER_PAGE = 4  # a model predicts the few words that it has seen, so its output shows which pages it read

Check = Callable[[SelfTestClient], Awaitable[None]]


async def run_self_test(client: SelfTestClient) -> str | None:
    """Raises if a check fails, having blamed its switch. Returns a note if it could test nothing."""
    started_at = time.monotonic()
    try:
        with client.heartbeat.blaming("hook"):
            await _watch(client, client.begin())
            note = await _run_checks(client)
            await _watch(client, client.end())
    except CheckFailed as failure:
        raise WarmpodError(f"{CHECK_FAILED}{failure}") from None
    say(f"The self-test took {time.monotonic() - started_at:.1f} s.")
    return note


async def _run_checks(client: SelfTestClient) -> str | None:
    if client.task is None:
        return "Pods run no self-test, since the model's task takes no plain prompt."
    try:
        await _watch(client, check_isolation(client))
    except NotServed as refusal:
        if client.reads_cache:
            raise
        return f"Pods run no self-test, since vLLM refuses its plain request: {refusal}"
    if not client.has_hook:
        return None
    if not client.heartbeat.read_output_at:
        raise CheckFailed("the engine's outputs went past the place that paces them")
    for switch, check in CHECKS:
        with client.heartbeat.blaming(switch):
            await _watch(client, check(client))
    return None


async def _watch(client: SelfTestClient, work: Awaitable[None]) -> None:
    try:
        await asyncio.wait_for(unless_it_dies(client.engine, work), CHECK_S)
    except TimeoutError:
        raise CheckFailed(f"a request got no answer in {CHECK_S} s") from None


async def check_isolation(client: SelfTestClient) -> None:
    """A prompt that one tenant has made warm is cold for another, and for a client of no tenant."""
    prompt = await _warm_prompt(client)
    if not client.reads_cache:
        return
    for tenant in (f"{client.tenant}-other", None):
        [computed] = await client.send(prompt, client.hints(scheduler_hints=SchedulerHints(tenant=tenant)))
        if computed.cached_tokens:
            raise CheckFailed(f"a request hit {computed.cached_tokens} tokens that another tenant had cached")


async def _warm_prompt(client: SelfTestClient) -> list[int]:
    """One that has hit, if any can."""
    layout = client.info.layout
    if not client.reads_cache:
        tokens = SHORT_TOKENS
    elif layout:
        tokens = _tokens_to_hit(layout, layout.match_tokens)
    else:
        tokens = client.engine.vllm_config.cache_config.block_size + 1
    while True:
        prompt = client.new_prompt(tokens)
        await client.send(prompt, client.hints())
        if not client.reads_cache:
            return prompt
        [again] = await client.send(prompt, client.hints())
        if again.cached_tokens or layout or tokens >= min(client.max_prompt_tokens, MAX_SEARCHED_TOKENS):
            return prompt
        tokens *= 2


async def check_prediction(client: SelfTestClient) -> None:
    """The hook's events and the hit rule give the engine's own hit, past a block's edge."""
    layout = client.info.layout
    if not (layout and client.reads_cache):
        return
    finer_tokens = layout.match_tokens if layout.match_tokens < layout.block_tokens else 0
    prompt = client.new_prompt(_tokens_to_hit(layout, layout.block_tokens) + finer_tokens)
    [cold] = await client.send(prompt, client.hints())
    predicted, _ = _predict(client, layout, cold.prompt)
    [warm] = await client.send(prompt, client.hints())
    [report] = client.prefills
    if (report.prompt_tokens, report.local_tokens + report.external_tokens) != (len(warm.prompt), warm.cached_tokens):
        raise CheckFailed(f"the hook reported another hit than the engine's {warm.cached_tokens} tokens")
    # A restore by the operator's own connector takes the place of a hit inside a block.
    if report.local_tokens != predicted and not report.external_tokens:
        raise CheckFailed(f"a hit of {predicted} tokens was predicted, and the engine had {report.local_tokens}")


async def check_load(client: SelfTestClient) -> None:
    """The figures of the engine's load agree with its events."""
    load = client.publisher.engine
    if load.prefilled_tokens:
        raise CheckFailed("an idle engine reported prefills in progress")
    if client.info.layout and not client.is_device_empty() and not load.cached_share:
        raise CheckFailed("an engine with cached blocks reported none")


async def check_placement(client: SelfTestClient) -> None:
    """The engine makes a checkpoint that it is asked for, where it would keep none by itself."""
    layout = client.info.layout
    if not (layout and client.reads_cache) or resumes_anywhere(layout):
        return
    position = floor_to(layout.replay_tokens, layout.match_tokens) + layout.match_tokens
    tokens = position + _tokens_to_hit(layout, layout.match_tokens)
    if tokens > client.max_prompt_tokens:
        return
    scheduler_hints = SchedulerHints(tenant=client.tenant, placing=True, checkpoints=[position])
    [computed] = await client.send(client.new_prompt(tokens), client.hints(scheduler_hints=scheduler_hints))
    keys = _keys(client, layout, computed.prompt)
    for group in layout.groups:
        for at in entries_of(group, position):
            if (group.engine_groups[0], keys[at // layout.scheme.unit_tokens - 1]) not in client.stored:
                raise CheckFailed(f"the engine made no checkpoint at token {position}, where it was asked to")


async def check_order(client: SelfTestClient) -> None:
    """Of two prompts that wait together, the short one ends first although it came last."""
    by_priority = client.engine.vllm_config.scheduler_config.policy != "fcfs"
    if by_priority or not client.info.layout or client.max_prompt_tokens < LONG_TOKENS:
        return
    for pause_s in PAUSES_S:
        prompts = [client.new_prompt(LONG_TOKENS), client.new_prompt(SHORT_TOKENS)]
        hints = client.hints(scheduler_hints=SchedulerHints(tenant=client.tenant, short_first=True))
        pause = client.core.call("pause", pause_s)
        await asyncio.gather(pause, client.send(prompts, hints))
        if client.prefills[0].prompt_tokens < client.prefills[1].prompt_tokens:
            return
    raise CheckFailed("a short prompt waited for a long one")


async def check_pool(client: SelfTestClient) -> None:
    """A prompt that the device has lost comes back from host memory, as far as predicted and with a cold run's output.

    A wrong restore is wrong for every prompt. Kernels that are not deterministic move the output far only now and then.
    """
    layout = client.info.layout
    pool = client.info.pool
    if not (layout and pool and pool.host_bytes and client.reads_cache):
        return
    fields = await client.logprobs_fields()
    for _ in range(RESTORE_ATTEMPTS):
        prompts = _prompts_to_restore(client, layout, pool.partial_hits)
        suspects = [runs for runs in await _restore(client, layout, prompts, fields) if runs.is_suspect]
        if not suspects:
            return
    raise CheckFailed(
        f"each of {RESTORE_ATTEMPTS} restores changed the model's output: the last by {suspects[0].error:.2g} from a "
        f"cold run's, where a hit on the device changed it by {suspects[0].noise:.2g}"
    )


def _prompts_to_restore(client: SelfTestClient, layout: Layout, partial_hits: bool) -> list[list[int]]:
    """One with two pages of attention, and then its start.

    Attention gives the same output for whole pages in any order. So a swap shows only if the second page is partly
    filled, or in a prompt that reads just the first. Mamba layers have no checkpoint from which that one could resume.
    """
    one_page_tokens = _tokens_to_hit(layout, layout.block_tokens)
    tokens = min(
        one_page_tokens + (layout.match_tokens if partial_hits else layout.block_tokens), client.max_prompt_tokens
    )
    prompt: list[int] = []
    while len(prompt) < tokens:
        prompt += choices(client.new_prompt(WORDS_PER_PAGE), k=min(layout.block_tokens, tokens - len(prompt)))
    if any(group.kind == "mamba" for group in layout.groups):
        return [prompt]
    return [prompt, prompt[:one_page_tokens]]


async def _restore(
    client: SelfTestClient, layout: Layout, prompts: list[list[int]], fields: dict[str, object]
) -> list[Runs]:
    """Runs each prompt cold, after a hit on the device, and after the first of them has been restored."""

    async def run(prompt: list[int], **hints: object) -> Computed:
        [computed] = await client.send(prompt, client.hints(**hints), (), **fields)
        return computed

    whole, *starts = prompts
    stranger = SchedulerHints(tenant=f"{client.tenant}-other")
    cold_starts = [await run(prompt, scheduler_hints=stranger) for prompt in starts]
    cold = await run(whole)
    on_device, _ = _predict(client, layout, cold.prompt)
    if on_device >= layout.block_tokens and not client.publisher.engine.host_bytes:
        raise CheckFailed("nothing was saved to host memory (is `host_memory` smaller than one cache block?)")
    hits = [await run(prompt) for prompt in prompts]

    await client.reset_device_cache()
    _, predicted = _predict(client, layout, cold.prompt)
    restored = await run(whole, restore=True)
    if restored.cached_tokens != predicted:
        raise CheckFailed(f"a restore of {predicted} tokens was predicted, and the engine had {restored.cached_tokens}")
    restored_starts = [await run(prompt) for prompt in starts]
    return [
        Runs(first.scores, hit.scores, last.scores)
        for first, hit, last in zip([cold, *cold_starts], hits, [restored, *restored_starts], strict=True)
        if last.cached_tokens == hit.cached_tokens  # or else the two round differently
    ]


async def check_flow(client: SelfTestClient) -> None:
    """Prompts beyond a request's share of the slots follow the others."""
    await client.send([client.new_prompt(SHORT_TOKENS) for _ in range(3)], client.hints())


async def check_handed_ids(client: SelfTestClient) -> None:
    """The engine gets the router's ids for a text. These are not the text's own, so that it shows."""
    # vLLM tokenizes a pooling request by another path, for which routers hand nothing over.
    if not client.info.tokenizer or client.task != "generate":
        return
    text = "a"
    ids = client.new_prompt(SHORT_TOKENS)
    hints = client.hints(prompt_tokens=len(ids), text_digest=text_digest(text, add_special_tokens=False))
    [computed] = await client.send(text, hints, ids, add_special_tokens=False)
    if computed.prompt != ids:
        raise CheckFailed("the engine did not get the token ids that were handed over")


async def check_resume(client: SelfTestClient) -> None:
    """A stream begins with the token that another pod gave, and gets only the one more that it is owed."""
    if client.task != "generate":
        return
    prompt = client.new_prompt(SHORT_TOKENS)
    answered = client.new_prompt(1)
    hints = client.hints(answered_tokens=len(answered))
    [computed] = await client.send(prompt, hints, answered, max_tokens=2, ignore_eos=True, stream=True)
    if computed.answer[:-1] != answered:
        raise CheckFailed(f"a stream that had begun with the token {answered[0]} gave {computed.answer}")


CHECKS: list[tuple[Switch, Check]] = [
    ("hook", check_prediction),
    ("hook", check_load),
    ("hook", check_flow),
    ("hook", check_placement),
    ("hook", check_order),
    ("pool", check_pool),
    ("hook", check_handed_ids),
    ("hook", check_resume),
]


def _tokens_to_hit(layout: Layout, unit_tokens: int) -> int:
    """The length of a prompt that hits a whole unit when it is sent again."""
    position = floor_to(layout.replay_tokens, unit_tokens) + unit_tokens
    return position + dropped_tokens(layout) + 2


def _keys(client: SelfTestClient, layout: Layout, tokens: list[int]) -> list[int]:
    salt = engine_salt(client.tenant, None, client.info.render_settings.own_connector)
    return prompt_keys(Prompt(tokens, salt), layout.scheme, sha256_cbor)


def _predict(client: SelfTestClient, layout: Layout, tokens: list[int]) -> tuple[int, int]:
    """As a router would: the hit on the device, and the hit with host memory behind it."""
    pod = client.info.id
    keys = _keys(client, layout, tokens)
    holders = Holders(layout)
    holders.add_pod(pod)
    for tier in client.publisher.holdings:
        holders.apply(pod, tier.snapshot())
    local = holders.hits(keys, len(tokens))
    partial_hits = bool(client.info.pool and client.info.pool.partial_hits)
    return local[pod], holders.restored_hits(keys, len(tokens), local, partial_hits)[pod]
