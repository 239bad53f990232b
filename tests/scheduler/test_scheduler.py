"""Our hook, keys and hit rule against vLLM's real scheduler. test_other_release.py runs this on the other release."""

import random

import pytest
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import single_type_kv_cache_manager as managers

from cluster.prefix.keys import Prompt, probe_prompts, prompt_keys
from cluster.protocol.reports import Report
from tests.support.prompts import mixed_prompts, tokens
from tests.support.scheduler import IS_030, IS_035, Engine, Index

B = 64
FULL, MAMBA, WINDOW = ("full", B), ("mamba", B), ("window", B, 128)
HYBRID = [MAMBA, MAMBA, FULL, MAMBA]
LAYOUTS = {
    "attention": {"groups": [FULL]},
    "mla and mamba": {"groups": [("mla", B), MAMBA], "unit": 16},
    "hybrid": {"groups": HYBRID},
    "hybrid, fine unit": {"groups": HYBRID, "unit": 16},
    "hybrid, inside the pass": {"groups": HYBRID, "inside_pass": True},
    "hybrid, fine unit, inside the pass": {"groups": HYBRID, "unit": 16, "inside_pass": True},
    "mamba alone": {"groups": [MAMBA]},
    "window alone": {"groups": [WINDOW]},
    "window and full": {"groups": [WINDOW, WINDOW, FULL]},
    "small window blocks": {"groups": [("window", 16, 100), FULL]},
    "two windows and mamba": {"groups": [FULL, WINDOW, ("window", B, 40), MAMBA]},
    "chunked and full": {"groups": [("chunked", B, 128), FULL]},
    "speculation, attention": {"groups": [FULL], "draft": 1},
    "speculation, hybrid": {"groups": HYBRID, "draft": 1},
    "speculation, hybrid, fine unit": {"groups": HYBRID, "unit": 16, "draft": 1},
    "speculation, window alone": {"groups": [WINDOW], "draft": 1},
    "speculation, windows and mamba": {"groups": [FULL, WINDOW, ("window", B, 40), MAMBA], "draft": 1},
    "speculation, small window blocks": {"groups": [("window", 16, 100), FULL], "draft": 1},
    "speculation, three tokens": {"groups": HYBRID, "unit": 16, "draft": 3},
}
if IS_035:
    LAYOUTS["draft window"] = {"groups": [FULL, ("draft_window", B, 128)]}


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_predicted_hit_equals_the_schedulers(layout, overlap):
    rng = random.Random(layout)
    groups = LAYOUTS[layout]["groups"]
    blocks = sum(24 * B // group[1] for group in groups)
    engines = [Engine(**LAYOUTS[layout], blocks=blocks, overlap=overlap) for _ in range(2)]
    index, hits = Index(*engines), []
    for prompt_tokens, salt in mixed_prompts(layout, 300, B, longest_blocks=9):
        prompt = Prompt(prompt_tokens, salt, ("adapter", "/adapter") if rng.random() < 0.1 else None)
        place = rng.random() < 0.3
        engine = engines[place]
        if rng.random() < 0.15:  # company, some of it abandoned, that shares blocks and competes for them
            company = [engine.add(Prompt(prompt_tokens + tokens(n * 20, n), salt), 40) for n in range(3)]
            for _ in range(rng.randint(1, 6)):
                engine.step()
            engine.abort(rng.choice(company))
            engine.finish()
        predicted = index.predict(prompt)[place]
        request = engine.add(prompt, rng.choice([1, 1, 5, 70]))
        engine.finish()
        assert predicted == engine.hits[request]
        hits.append(predicted)
        if rng.random() < 0.2:  # the next turn of a chat holds the answer too
            turn = Prompt(prompt_tokens + engine.answers[request] + tokens(9, 1), salt, prompt.lora)
            assert index.predict(turn)[place] == engine.run(turn)
    assert sum(map(bool, hits)) > 30
    reports = [message for message in engines[0].messages if isinstance(message, Report)]
    assert sum(event.action == "remove" for report in reports for event in report.events) > 50


@pytest.mark.skipif(
    IS_030, reason="0.30 ends a chunk at a prompt's very end when that is a block edge, too late to hit"
)
@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("draft", [0, 1])
@pytest.mark.parametrize("seed", range(3))
def test_our_defaults_never_hit_less_than_stock_vllm(seed, draft, overlap):
    settings = {"groups": HYBRID, "inside_pass": True, "overlap": overlap, "draft": draft}
    stock, ours = Engine(**settings, hook=False), Engine(**settings, unit=16)
    prompts = [Prompt(*prompt) for prompt in mixed_prompts(seed, 250, B, longest_blocks=9)]
    pairs = [(stock.run(prompt), ours.run(prompt)) for prompt in prompts]
    assert [(place, *pair) for place, pair in enumerate(pairs) if pair[1] < pair[0]] == []
    assert sum(pair[1] for pair in pairs) > sum(pair[0] for pair in pairs)


@pytest.mark.parametrize(("hook", "hits"), [(False, [0, 0, 192]), (True, [0, 192, 192])])
def test_the_checkpoint_at_the_last_block_edge_is_kept_where_a_fine_unit_would_drop_it(hook, hits):
    engine = Engine(HYBRID, unit=16, inside_pass=True, hook=hook)
    assert [engine.run(Prompt(tokens(196, 0) + tokens(40, seed))) for seed in (1, 2, 3)] == hits


@pytest.mark.parametrize("draft", [0, 1, 3])
def test_the_routers_keys_equal_the_engines_probes(draft):
    hello = Engine(HYBRID, unit=16, draft=draft).hello
    scheme = hello.layout.scheme
    assert hello.probes == tuple(prompt_keys(prompt, scheme, sha256_cbor)[-1] for prompt in probe_prompts(scheme))
    assert len(set(hello.probes)) == 3


def test_a_client_cannot_corrupt_the_index_with_the_full_report_mode():
    engine = Engine(HYBRID)
    prompt = Prompt(tokens(300, 0))
    engine.run(prompt)
    assert engine.run(prompt, extra_args={"kv_cache_report_mode": "full"}) == 256
    shorter = Prompt(prompt.tokens[:200])
    assert Index(engine).predict(shorter) == [engine.run(shorter)] == [0]


def test_a_reset_reaches_the_index_although_the_engine_is_idle():
    engine = Engine(HYBRID)
    index, prompt = Index(engine), Prompt(tokens(300, 0))
    engine.run(prompt)
    assert index.predict(prompt) == [256]
    assert engine.scheduler.reset_prefix_cache()
    assert index.predict(prompt) == [engine.run(prompt)] == [0]
    assert index.predict(prompt) == [256]


def test_an_unreadable_event_is_counted_and_the_index_is_rebuilt_from_the_pool():
    engine = Engine(HYBRID, unit=16, blocks=60)
    index = Index(engine)
    for place, (prompt_tokens, salt) in enumerate(mixed_prompts(0, 80, B)):
        if place % 10 == 0:
            engine.scheduler.kv_cache_manager.block_pool.kv_event_queue.append(object())
        prompt = Prompt(prompt_tokens, salt)
        assert index.predict(prompt) == [engine.run(prompt)]
    assert sum(message.counts.get("unreadable_events", 0) for message in engine.messages[1:]) == 8


def test_an_unknown_kind_of_group_is_reported_and_the_engine_still_serves(monkeypatch):
    known = managers.MambaManager.find_longest_cache_hit.__func__
    unknown = classmethod(lambda cls, *args, **kwargs: known(cls, *args, **kwargs))
    monkeypatch.setattr(managers.MambaManager, "find_longest_cache_hit", unknown)
    engine = Engine(HYBRID)
    assert engine.hello.layout is None
    assert engine.hello.problems == ["is routed by load: its cache has an unknown kind of group (MambaManager)"]
    assert [engine.run(Prompt(tokens(300, 0))) for _ in range(2)] == [0, 256]


def test_a_missing_private_name_fails_the_start_and_not_a_step(monkeypatch):
    """The pod then starts without the hook, as tests/e2e/test_switches.py shows."""
    monkeypatch.delattr("vllm.v1.core.kv_cache_utils.get_group_id")
    with pytest.raises(AttributeError, match="get_group_id"):
        Engine([FULL])


def test_the_hook_reports_each_prompts_hit_and_ends_idle():
    engine = Engine(HYBRID, unit=16)
    for _ in range(2):
        engine.run(Prompt(tokens(600, 0)), answer_tokens=5)
    reports = engine.messages[1:]
    assert [(each.prompt_tokens, each.local_tokens) for report in reports for each in report.prefills] == [
        (600, 0),
        (600, 592),
    ]
    assert max(report.load.prefilled_tokens for report in reports) == 592
    assert reports[-1].load.requests == reports[-1].load.prefilled_tokens == 0
    engine.run(Prompt(tokens(900, 1)), answer_tokens=5)  # a speed needs three steps
    assert engine.messages[-1].load.prefill_tokens_per_s > 0 and engine.messages[-1].load.decode_step_s > 0
