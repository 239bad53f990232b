"""The stages that check hits and restores against a cold run's logprobs."""

from redis import Redis

from tests.support.client import same_output
from tests.support.prompts import mixed_prompts, tokens

MAX_LOGPROB_GAP = 0.15  # rounding differs when a prompt is cut elsewhere
TOP_LOGPROBS = 5
TAIL_TOKENS = 72  # past a block's edge
MAX_RECOMPUTED_TOKENS = 32  # a match unit, and one more with a draft


def logprob_gap(cold, other):
    """The largest difference for any likely token, as far as both runs chose the same tokens."""
    ours, theirs = (answer.body["choices"][0]["logprobs"] for answer in (cold, other))
    gaps = []
    for place, (one, another) in enumerate(zip(ours["top_logprobs"], theirs["top_logprobs"], strict=True)):
        # A token that the other run does not list is at most as likely there as the last that it does.
        gaps += [abs(one[token] - another.get(token, min(one[token], *another.values()))) for token in one]
        if ours["tokens"][place] != theirs["tokens"][place]:
            break
    return round(max(gaps), 4)


def _options(cluster):
    return {"max_tokens": cluster.scale.output_tokens, "logprobs": TOP_LOGPROBS}


def _compare(cluster, prompt, answer):
    cold = cluster.cold(prompt, pod=cluster.first, **_options(cluster))
    gap = logprob_gap(cold, answer)
    assert gap <= MAX_LOGPROB_GAP, f"after a hit of {answer.cached} tokens, a logprob is {gap} from a cold run's"
    assert same_output(cold, answer), f"after a hit of {answer.cached} tokens, the output is not a cold run's"
    return gap


def _block_tokens(cluster):
    return cluster.pods()[0]["block_tokens"]


def _prompt(cluster, seed):
    return tokens(2 * _block_tokens(cluster) + TAIL_TOKENS, seed)


def _hit(cluster, prompt, pod):
    """Sends a prompt that should hit almost to its end, and says where the hit came from."""
    before = cluster.settle()["totals"]
    answer = cluster.greedy(prompt, pod=pod, **_options(cluster))
    after = cluster.settle()["totals"]
    assert answer.predicted == answer.cached, f"{answer.predicted} tokens were predicted, and {answer.cached} hit"
    assert answer.cached >= len(prompt) - MAX_RECOMPUTED_TOKENS, f"only {answer.cached} of {len(prompt)} tokens hit"
    return {
        "cached_tokens": answer.cached,
        "restored_tokens": after["external"]["hit_tokens"] - before["external"]["hit_tokens"],
        "peer_restores": after["peers"]["restores"] - before["peers"]["restores"],
        "logprob_gap": _compare(cluster, prompt, answer),
    }


def start(cluster):
    cluster.wait_until_ready()
    problems = cluster.status()["problems"]
    assert not problems, " ".join(problems)
    return {"pods": len(cluster.pods()), "block_tokens": _block_tokens(cluster)}


def control(cluster):
    """Shows that the comparison can fail: the same last tokens after another prefix must give other logprobs."""
    prompt = _prompt(cluster, "control")
    other = _prompt(cluster, "other")[:-MAX_RECOMPUTED_TOKENS] + prompt[-MAX_RECOMPUTED_TOKENS:]
    gap = logprob_gap(*(cluster.cold(each, pod=cluster.first, **_options(cluster)) for each in (prompt, other)))
    assert gap > MAX_LOGPROB_GAP, f"a wrong prefix moves the logprobs by only {gap}"
    return {"logprob_gap": gap}


def device_hit(cluster):
    prompt = _prompt(cluster, "device")
    cluster.complete(prompt, pod=cluster.first)
    hit = _hit(cluster, prompt, cluster.first)
    assert not hit["restored_tokens"], hit
    return hit


def host_restore(cluster):
    prompt = _prompt(cluster, "host")
    cluster.complete(prompt, pod=cluster.first)
    cluster.reset()
    hit = _hit(cluster, prompt, cluster.first)
    assert hit["restored_tokens"] == hit["cached_tokens"] and not hit["peer_restores"], hit
    return hit


def extended_hit(cluster):
    """The device has the prompt's first block, and a restore adds the rest."""
    prompt = _prompt(cluster, "extended")
    cluster.complete(prompt, pod=cluster.first)
    cluster.reset()
    cluster.complete(prompt[: _block_tokens(cluster) + 8], pod=cluster.first)
    hit = _hit(cluster, prompt, cluster.first)
    assert 0 < hit["restored_tokens"] < hit["cached_tokens"], hit
    return hit


def peer_restore(cluster):
    prompt = _prompt(cluster, "peer")
    cluster.complete(prompt, pod=cluster.first)
    hit = _hit(cluster, prompt, cluster.second)
    assert hit["restored_tokens"] == hit["cached_tokens"] and hit["peer_restores"] == 1, hit
    return hit


def store_restore(cluster):
    prompt = _prompt(cluster, "store")
    with Redis.from_url(cluster.store_url) as store:

        def moved_bytes(direction):
            cluster.settle()
            return store.info("stats")[f"total_net_{direction}_bytes"]

        before = moved_bytes("input")
        cluster.complete(prompt, pod=cluster.second)
        prompt_bytes = moved_bytes("input") - before
        host_bytes = next(pod["pool"]["host_budget_bytes"] for pod in cluster.pods() if pod["id"] == cluster.second)
        for seed in range(2 * host_bytes // prompt_bytes):
            cluster.complete(_prompt(cluster, f"evicting {seed}"), pod=cluster.second)
        cluster.reset()
        before = moved_bytes("output")
        hit = _hit(cluster, prompt, cluster.second)
        hit["store_bytes"] = moved_bytes("output") - before
    assert hit["restored_tokens"] == hit["cached_tokens"] and hit["store_bytes"] > prompt_bytes / 4, hit
    return hit


def mixed_requests(cluster):
    pods = (cluster.first, cluster.second, None)
    gaps = []
    prompts = mixed_prompts("gpu", cluster.scale.mixed_requests, _block_tokens(cluster), longest_blocks=4)
    for turn, (prompt, salt) in enumerate(prompts):
        answer = cluster.greedy(prompt, cache_salt=salt, pod=pods[turn % 3], **_options(cluster))
        assert answer.predicted == answer.cached, f"request {turn}: {answer.predicted} predicted, {answer.cached} hit"
        if answer.cached:
            gaps.append(_compare(cluster, prompt, answer))
    assert gaps, "no request hit"
    return {"exact": cluster.scale.mixed_requests, "hits": len(gaps), "logprob_gap": max(gaps)}


STAGES = [control, device_hit, host_restore, extended_hit, peer_restore, store_restore, mixed_requests]
