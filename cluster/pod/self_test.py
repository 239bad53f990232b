"""Sends real requests through each feature before a pod says that it is ready.

A check fails only on a contradiction. Where a context or a cache is too small to show one, it passes.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from random import choices

from cluster.compat.features import describe_loss, refuse_if_required, with_dependents
from cluster.compat.tokenizing import text_digest
from cluster.compat.verdict import Verdict
from cluster.errors import WarmpodError, say
from cluster.pod.scores import Runs
from cluster.pod.trial import CheckFailed, Computed, NotServed, Trial
from cluster.prefix.holders import Holders
from cluster.prefix.keys import Prompt, prompt_keys, tenants_salt
from cluster.prefix.layout import Layout, floor_to
from cluster.protocol.hints import SchedulerHints
from cluster.routing.placement import dropped_tokens, entries_of, resumes_anywhere

CHECK_S = 600  # a first request may compile kernels
LOOK_EVERY_S = 0.1
SHORT_TOKENS, LONG_TOKENS = 4, 100
MOST_SEARCHED_TOKENS = 8192  # for a prompt that hits, when the cache's layout is unknown
PAUSES_S = (0.1, 0.5, 2.5)  # each gives two prompts longer to reach the engine together
RESTORE_ATTEMPTS = 6
WORDS_PER_PAGE = 4  # a model predicts the few words that it has seen, so its output shows which pages it read

Check = Callable[[Trial], Awaitable[None]]


async def run_self_test(trial: Trial, failed_at_start: dict[str, str], folder: str) -> str | None:
    """Raises if a feature fails, having left a `Verdict` in the folder. Returns a note if it could test nothing."""
    started_at, verdict, note = time.monotonic(), Verdict(failed=dict(failed_at_start)), None
    if not verdict.failed:
        await _watch(trial, trial.begin())
        note = await _run_checks(trial, verdict, folder)
    verdict.under_test = None
    verdict.write(folder)
    refuse_if_required(verdict.failed)
    if verdict.failed:
        raise WarmpodError("; ".join(f"it {describe_loss(name, reason)}" for name, reason in verdict.failed.items()))
    await _watch(trial, trial.end())
    say(f"The self-test took {time.monotonic() - started_at:.1f} s.")
    return note


async def _run_checks(trial: Trial, verdict: Verdict, folder: str) -> str | None:
    if trial.task is None:
        return "Pods run no self-test, since the model's task takes no plain prompt."
    for feature, check in CHECKS:
        if feature in trial.off or feature in with_dependents(verdict.failed):
            continue
        verdict.under_test = feature
        verdict.write(folder)
        try:
            await _watch(trial, check(trial))
        except CheckFailed as failure:
            if feature == "isolation" and isinstance(failure, NotServed) and not trial.reads_cache:
                return f"Pods run no self-test, since vLLM refuses its plain request: {failure}"
            verdict.failed[failure.feature or feature] = f"in its self-test, {failure}"
            if feature == "isolation" or failure.feature:  # every later check would meet the same
                break
    return None


async def _watch(trial: Trial, work: Awaitable[None]) -> None:
    """A dead engine leaves some calls unanswered, so this looks for its death."""
    task, deadline = asyncio.ensure_future(work), time.monotonic() + CHECK_S
    try:
        while not (task.done() or trial.engine.errored) and time.monotonic() < deadline:
            await asyncio.wait([task], timeout=LOOK_EVERY_S)
        if task.done() and task.exception():
            await asyncio.sleep(LOOK_EVERY_S)  # a request can hear of the death first
        if trial.engine.errored:
            raise trial.engine.dead_error
        if not task.done():
            raise CheckFailed(f"a request got no answer in {CHECK_S} s")
        task.result()
    finally:
        task.cancel()


async def check_isolation(trial: Trial) -> None:
    """A prompt that one tenant has made warm is cold for another, and for a client of no tenant."""
    prompt = await _warm_prompt(trial)
    if not trial.reads_cache:
        return
    for tenant in (f"{trial.tenant}-other", None):
        [computed] = await trial.send(prompt, trial.hints(scheduler_hints=SchedulerHints(tenant=tenant)))
        if computed.cached_tokens:
            raise CheckFailed(f"a request hit {computed.cached_tokens} tokens that another tenant had cached")


async def _warm_prompt(trial: Trial) -> list[int]:
    """One that has hit, if any can."""
    layout = trial.info.layout
    if not trial.reads_cache:
        tokens = SHORT_TOKENS
    elif layout:
        tokens = _tokens_to_hit(layout, layout.match_tokens)
    else:
        tokens = trial.engine.vllm_config.cache_config.block_size + 1
    while True:
        prompt = trial.new_prompt(tokens)
        await trial.send(prompt, trial.hints())
        if not trial.reads_cache:
            return prompt
        [again] = await trial.send(prompt, trial.hints())
        if again.cached_tokens or layout or tokens >= min(trial.most_tokens, MOST_SEARCHED_TOKENS):
            return prompt
        tokens *= 2


async def check_prediction(trial: Trial) -> None:
    """The hook's events and the hit rule give the engine's own hit, past a block's edge."""
    layout = trial.info.layout
    if not (layout and trial.reads_cache):
        return
    finer_tokens = layout.match_tokens if layout.match_tokens < layout.block_tokens else 0
    prompt = trial.new_prompt(_tokens_to_hit(layout, layout.block_tokens) + finer_tokens)
    [cold] = await trial.send(prompt, trial.hints())
    predicted, _ = _predict(trial, layout, cold.prompt)
    [warm] = await trial.send(prompt, trial.hints())
    [report] = trial.prefills
    if (report.prompt_tokens, report.local_tokens + report.external_tokens) != (len(warm.prompt), warm.cached_tokens):
        raise CheckFailed(f"the hook reported another hit than the engine's {warm.cached_tokens} tokens", "hook")
    # A restore by the operator's own connector takes the place of a hit inside a block.
    if report.local_tokens != predicted and not report.external_tokens:
        raise CheckFailed(f"a hit of {predicted} tokens was predicted, and the engine had {report.local_tokens}")


async def check_load(trial: Trial) -> None:
    """The figures of the engine's load agree with its events."""
    load = trial.publisher.engine
    if load.prefilled_tokens:
        raise CheckFailed("an idle engine reported prefills in progress")
    if trial.info.layout and not trial.is_device_empty() and not load.cached_share:
        raise CheckFailed("an engine with cached blocks reported none")


async def check_placement(trial: Trial) -> None:
    """The engine makes a checkpoint that it is asked for, where it would keep none by itself."""
    layout = trial.info.layout
    if not (layout and trial.reads_cache) or resumes_anywhere(layout):
        return
    position = floor_to(layout.replay_tokens, layout.match_tokens) + layout.match_tokens
    tokens = position + _tokens_to_hit(layout, layout.match_tokens)
    if tokens > trial.most_tokens:
        return
    scheduler_hints = SchedulerHints(tenant=trial.tenant, placing=True, checkpoints=[position])
    [computed] = await trial.send(trial.new_prompt(tokens), trial.hints(scheduler_hints=scheduler_hints))
    keys = _keys(trial, layout, computed.prompt)
    for group in layout.groups:
        for at in entries_of(group, position):
            if (group.engine_groups[0], keys[at // layout.scheme.unit_tokens - 1]) not in trial.stored:
                raise CheckFailed(f"the engine made no checkpoint at token {position}, where it was asked to")


async def check_order(trial: Trial) -> None:
    """Of two prompts that wait together, the short one ends first although it came last."""
    by_priority = trial.engine.vllm_config.scheduler_config.policy != "fcfs"
    if by_priority or not trial.info.layout or trial.most_tokens < LONG_TOKENS:
        return
    for pause_s in PAUSES_S:
        prompts = [trial.new_prompt(LONG_TOKENS), trial.new_prompt(SHORT_TOKENS)]
        hints = trial.hints(scheduler_hints=SchedulerHints(tenant=trial.tenant, short_first=True))
        pause = trial.core.call("warmpod_pause", pause_s)
        await asyncio.gather(pause, trial.send(prompts, hints))
        if trial.prefills[0].prompt_tokens < trial.prefills[1].prompt_tokens:
            return
    raise CheckFailed("a short prompt waited for a long one")


async def check_pool(trial: Trial) -> None:
    """A prompt that the device has lost comes back from host memory, as far as predicted and with a cold run's output.

    A wrong restore is wrong for every prompt. Kernels that are not deterministic move the output far only now and then.
    """
    layout, pool = trial.info.layout, trial.info.pool
    if not (layout and pool and pool.host_bytes and trial.reads_cache):
        return
    fields = await trial.logprobs_fields()
    for _ in range(RESTORE_ATTEMPTS):
        prompts = _prompts_to_restore(trial, layout, pool.partial_hits)
        suspects = [runs for runs in await _restore(trial, layout, prompts, fields) if runs.is_suspect]
        if not suspects:
            return
    raise CheckFailed(
        f"each of {RESTORE_ATTEMPTS} restores changed the model's output: the last by {suspects[0].error:.2g} from a "
        f"cold run's, where a hit on the device changed it by {suspects[0].noise:.2g}"
    )


def _prompts_to_restore(trial: Trial, layout: Layout, partial_hits: bool) -> list[list[int]]:
    """One with two pages of attention, and then its start.

    Attention gives the same output for whole pages in any order. So a swap shows only if the second page is partly
    filled, or in a prompt that reads just the first. Mamba layers have no checkpoint from which that one could resume.
    """
    one_page_tokens = _tokens_to_hit(layout, layout.block_tokens)
    tokens = min(one_page_tokens + (layout.match_tokens if partial_hits else layout.block_tokens), trial.most_tokens)
    prompt: list[int] = []
    while len(prompt) < tokens:
        prompt += choices(trial.new_prompt(WORDS_PER_PAGE), k=min(layout.block_tokens, tokens - len(prompt)))
    if any(group.kind == "mamba" for group in layout.groups):
        return [prompt]
    return [prompt, prompt[:one_page_tokens]]


async def _restore(trial: Trial, layout: Layout, prompts: list[list[int]], fields: dict[str, object]) -> list[Runs]:
    """Runs each prompt cold, after a hit on the device, and after the first of them has been restored."""

    async def run(prompt: list[int], **hints: object) -> Computed:
        [computed] = await trial.send(prompt, trial.hints(**hints), (), **fields)
        return computed

    whole, *starts = prompts
    stranger = SchedulerHints(tenant=f"{trial.tenant}-other")
    cold_starts = [await run(prompt, scheduler_hints=stranger) for prompt in starts]
    cold = await run(whole)
    on_device, _ = _predict(trial, layout, cold.prompt)
    if on_device >= layout.block_tokens and not trial.publisher.engine.host_bytes:
        raise CheckFailed("nothing was saved to host memory (is `host_memory` smaller than one cache block?)")
    hits = [await run(prompt) for prompt in prompts]

    await trial.reset_device_cache()
    _, predicted = _predict(trial, layout, cold.prompt)
    restored = await run(whole, restore=True)
    if restored.cached_tokens != predicted:
        raise CheckFailed(f"a restore of {predicted} tokens was predicted, and the engine had {restored.cached_tokens}")
    restored_starts = [await run(prompt) for prompt in starts]
    return [
        Runs(first.scores, hit.scores, last.scores)
        for first, hit, last in zip([cold, *cold_starts], hits, [restored, *restored_starts], strict=True)
        if last.cached_tokens == hit.cached_tokens  # or else the two round differently
    ]


async def check_flow(trial: Trial) -> None:
    """The server notes each output that it reads, and prompts beyond a request's share follow the others."""
    if not trial.pulse.read_output_at:
        raise CheckFailed("the engine's outputs went past the place that paces them")
    await trial.send([trial.new_prompt(SHORT_TOKENS) for _ in range(3)], trial.hints())


async def check_handed_ids(trial: Trial) -> None:
    """The engine gets the router's ids for a text. These are not the text's own, so that it shows."""
    # vLLM tokenizes a pooling request by another path, for which routers hand nothing over.
    if not trial.info.tokenizer or trial.task != "generate":
        return
    text, ids = "a", trial.new_prompt(SHORT_TOKENS)
    hints = trial.hints(prompt_tokens=len(ids), text_digest=text_digest(text, add_special_tokens=False))
    [computed] = await trial.send(text, hints, ids, add_special_tokens=False)
    if computed.prompt != ids:
        raise CheckFailed("the engine did not get the token ids that were handed over")


async def check_resume(trial: Trial) -> None:
    """A stream begins with the token that another pod gave, and gets only the one more that it is owed."""
    if trial.task != "generate":
        return
    prompt, answered = trial.new_prompt(SHORT_TOKENS), trial.new_prompt(1)
    hints = trial.hints(answered_tokens=len(answered))
    [computed] = await trial.send(prompt, hints, answered, max_tokens=2, ignore_eos=True, stream=True)
    if computed.answer[:-1] != answered:
        raise CheckFailed(f"a stream that had begun with the token {answered[0]} gave {computed.answer}")


CHECKS: list[tuple[str, Check]] = [
    ("isolation", check_isolation),
    ("prediction", check_prediction),
    ("load", check_load),
    ("flow", check_flow),
    ("steering", check_placement),
    ("steering", check_order),
    ("pool", check_pool),
    ("handed_ids", check_handed_ids),
    ("resume", check_resume),
]


def _tokens_to_hit(layout: Layout, unit_tokens: int) -> int:
    """The length of a prompt that hits a whole unit when it is sent again."""
    position = floor_to(layout.replay_tokens, unit_tokens) + unit_tokens
    return position + dropped_tokens(layout) + 2


def _keys(trial: Trial, layout: Layout, tokens: list[int]) -> list[int]:
    from vllm.utils.hashing import sha256_cbor  # one of the names of prediction, which may be off

    return prompt_keys(Prompt(tokens, tenants_salt(trial.tenant, None)), layout.scheme, sha256_cbor)


def _predict(trial: Trial, layout: Layout, tokens: list[int]) -> tuple[int, int]:
    """As a router would: the hit on the device, and the hit with host memory behind it."""
    pod, keys, holders = trial.info.id, _keys(trial, layout, tokens), Holders(layout)
    holders.add_pod(pod)
    for tier in trial.publisher.holdings:
        holders.apply(pod, tier.snapshot())
    local = holders.hits(keys, len(tokens))
    partial_hits = bool(trial.info.pool and trial.info.pool.partial_hits)
    return local[pod], holders.restored_hits(keys, len(tokens), local, partial_hits)[pod]
