"""When a prompt is computed on one pod and answered by another, and what each of the two is told.

The prefill pod saves the prompt to its host memory, and the decode pod restores it from there like any other prefix.
"""

from msgspec.structs import replace

from cluster.prefix.layout import floor_to
from cluster.protocol.hints import Hints
from cluster.protocol.pod_info import PodInfo
from cluster.routing.cost import Candidate
from cluster.routing.request import Prefilled, RoutedRequest


def can_split(request: RoutedRequest, pod: PodInfo) -> bool:
    prompts = request.prompts(pod.render_settings)
    if len(prompts) != 1 or request.prefilled or not request.generates:
        return False
    return prompts[0].reads_cache and not request.skip_reading


def is_worth_splitting(prompt_tokens: int, decode: Candidate, prefill: Candidate) -> bool:
    """A prefill pod must first get what the decode pod has cached. For a long chat, that can outlast the new part."""
    spared_s = (prompt_tokens - decode.hit_tokens) / decode.speed.prefill_tokens_per_s
    catch_up_s = max(decode.hit_tokens - prefill.hit_tokens, 0) / prefill.speed.prefill_tokens_per_s
    if prefill.restores:
        catch_up_s += prefill.restore_s
    return catch_up_s <= spared_s


def tell_prefill_pod(hints: Hints, decode_pod: PodInfo) -> None:
    hints.decode_url = decode_pod.url
    hints.answer_tokens = 1
    hints.weight = 1
    hints.scheduler_hints.for_decode_pod = True


def tell_decode_pod(hints: Hints, pod: PodInfo, prefilled: Prefilled, prompt_tokens: int) -> None:
    """What the prefill pod computed for this request is no hit, even if that pod then failed."""
    scheduler_hints = hints.scheduler_hints
    source = prefilled.pod.pool
    assert source
    other_sources = [address for address in scheduler_hints.sources if address != source.peer_address]
    scheduler_hints.max_cached_tokens = prefilled.cached_tokens
    scheduler_hints.sources = other_sources
    hints.predicted_tokens = min(hints.predicted_tokens, prefilled.cached_tokens)
    if not (prefilled.saved and pod.layout and pod.peer_space == source.peer_space):
        return

    restored_tokens = floor_to(prompt_tokens - 1, pod.layout.match_tokens)
    hints.reason = "split"
    hints.prefilled = True
    hints.restore = True
    hints.predicted_tokens = prefilled.hints.predicted_tokens
    hints.exact = prefilled.hints.exact
    hints.miss_bounds = [replace(bounds) for bounds in prefilled.hints.miss_bounds]
    hints.compute_tokens = prompt_tokens - restored_tokens
    scheduler_hints.hit_tokens = restored_tokens
    scheduler_hints.cold = False
    scheduler_hints.sources = [source.peer_address, *other_sources]
    if source.peer_address not in scheduler_hints.holders:
        scheduler_hints.holders.append(source.peer_address)
