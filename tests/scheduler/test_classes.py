"""Classes on vLLM's real scheduler, with workers that check every page and state that a step reads."""

import random
from contextlib import ExitStack

import pytest

from cluster.engine import preemption
from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from tests.scheduler.test_steering import FULL, HYBRID, LAYOUTS, B
from tests.support.prompts import tokens
from tests.support.scheduler import Engine, Index

EVERY_LAYOUT = LAYOUTS | {"attention": {"groups": [FULL]}}
OVERLAPS = pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
POLICIES = pytest.mark.parametrize("policy", ["fcfs", "priority"])


@pytest.fixture
def pooled():
    with ExitStack() as stack:

        def start(*args, host_bytes=8 << 20, **options):
            engine = Engine(*args, pool=PoolSettings(host_bytes=host_bytes), **options)
            stack.callback(engine.close)
            return engine

        yield start


def add(engine, request_class, seed, prompt_tokens=100, answer_tokens=1, tenant=None, reused_tokens=None, **options):
    hints = SchedulerHints(placing=True, short_first=True, request_class=request_class, tenant=tenant)
    hints.reused_tokens = reused_tokens
    return engine.add(Prompt(tokens(prompt_tokens, seed)), answer_tokens, scheduler_hints=hints, **options)


def steps_until(engine, condition, most=3000):
    for steps in range(most):
        if condition():
            return steps
        engine.step()
    raise AssertionError("it did not happen")


def answer_until(engine, requests, answer_tokens):
    steps_until(engine, lambda: all(len(engine.answers[each]) >= answer_tokens for each in requests))


def preempted(engine):
    return {name for name, request in engine.scheduler.requests.items() if request.num_preemptions}


@POLICIES
@OVERLAPS
def test_a_chat_starts_as_soon_on_a_pod_full_of_batch_work_as_with_a_free_slot(pooled, overlap, policy):
    def steps_to_first_token(slots):
        engine = pooled(HYBRID, unit=16, overlap=overlap, max_num_seqs=slots, policy=policy)
        flood = [add(engine, "batch", seed, answer_tokens=200) for seed in range(4)]
        answer_until(engine, flood, 5)
        flood += [add(engine, "batch", seed, answer_tokens=200) for seed in range(4, 8) if slots == 4]
        chat = add(engine, "interactive", "chat", 300, priority=9)
        steps = steps_until(engine, lambda: engine.answers[chat])
        assert len(preempted(engine)) == (slots == 4)
        engine.finish()
        assert [len(engine.answers[each]) for each in flood] == [200] * len(flood)
        return steps

    assert steps_to_first_token(slots=4) <= steps_to_first_token(slots=5) + 1


@OVERLAPS
@pytest.mark.parametrize("has_pool", [False, True], ids=["device", "pool"])
@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_an_answer_that_lost_its_slot_computes_at_most_one_block_again(pooled, layout, has_pool, overlap):
    engine = (pooled if has_pool else Engine)(**EVERY_LAYOUT[layout], overlap=overlap, max_num_seqs=1)
    answer = add(engine, "batch", 0, 300, answer_tokens=6 * B)
    # With speculation, vLLM lets no hit end in the last block of a prompt or of an answer.
    most_tokens = 3 * B if "draft" in EVERY_LAYOUT[layout] else B
    for turn, answered in enumerate([3, B + 19, 2 * B + 20, 3 * B + 21, 4 * B + 22, 5 * B + 40], 1):
        answer_until(engine, [answer], answered)
        before = engine.counts["recomputed_tokens"]
        add(engine, "interactive", turn, answer_tokens=3)
        answer_until(engine, [answer], answered + 3)
        assert engine.counts["preemptions"] == turn
        assert engine.counts["recomputed_tokens"] - before <= most_tokens
    engine.finish()
    assert len(engine.answers[answer]) == 6 * B and engine.scheduler.reset_prefix_cache()


@OVERLAPS
@pytest.mark.parametrize("layout", ["attention", "hybrid", "fine unit", "window and full", "speculation"])
@pytest.mark.parametrize(("answered", "reused_tokens"), [(3 * B + 20, None), (3 * B + 20, 0), (10, 0)])
def test_an_answer_that_lost_its_memory_goes_on_from_host_memory(pooled, layout, overlap, answered, reused_tokens):
    blocks = {"attention": 30, "window and full": 52, "speculation": 46}.get(layout, 40)
    engine = pooled(**EVERY_LAYOUT[layout], overlap=overlap, blocks=blocks)
    answer = add(engine, "batch", 0, 900, answer_tokens=5 * B, reused_tokens=reused_tokens)
    answer_until(engine, [answer], answered)
    chat = add(engine, "interactive", "chat", 28 * B - 10)
    steps_until(engine, lambda: engine.answers[chat])
    assert preempted(engine) == {answer} and len(engine.answers[answer]) < answered + 10
    engine.finish()
    assert len(engine.answers[answer]) == 5 * B and not engine.faults
    assert 0 < engine.counts["recomputed_tokens"] <= (2 * B + 1 if layout == "speculation" else B)


def test_only_as_many_answers_lose_their_memory_as_must(pooled):
    engine = pooled([FULL], blocks=61)
    flood = [add(engine, "batch", seed, 9 * B + 1, answer_tokens=50) for seed in range(6)]
    answer_until(engine, flood, 2)
    chat = add(engine, "interactive", "chat", 15 * B)
    steps_until(engine, lambda: engine.answers[chat])
    assert len(preempted(engine)) == 2


def test_the_lowest_class_is_preempted_first_and_in_it_the_tenant_that_runs_the_most():
    engine = Engine(HYBRID, max_num_seqs=4)
    running = {}
    for name in ("batch many 1", "batch many 2", "batch few 3", "standard many 4"):
        request_class, tenant, _ = name.split()
        running[name] = add(engine, request_class, name, answer_tokens=200, tenant=tenant)
        answer_until(engine, [running[name]], 2)
    for number, name in enumerate(["batch many 2", "batch few 3", "batch many 1", "standard many 4", None]):
        before = preempted(engine)
        add(engine, "interactive", number, answer_tokens=200)
        for _ in range(8):
            engine.step()
        assert preempted(engine) - before == ({running[name]} if name else set())


def test_a_standard_request_preempts_batch_work_and_never_its_own_class():
    engine = Engine(HYBRID, max_num_seqs=2)
    running = [add(engine, each, each, answer_tokens=50) for each in ("batch", "standard")]
    answer_until(engine, running, 2)
    later = [add(engine, "standard", seed, answer_tokens=50) for seed in range(2)]
    answer_until(engine, later[:1], 9)
    assert preempted(engine) == {running[0]} and not engine.answers[later[1]]


@POLICIES
def test_a_chat_waits_for_no_prefill_of_a_lower_class(policy):
    engine = Engine(HYBRID, policy=policy)
    long = add(engine, "batch", "long", 5000)
    engine.step()
    for seed in range(300):
        add(engine, "standard", seed, 70)
    chat = add(engine, "interactive", "chat", 600)
    steps = steps_until(engine, lambda: engine.answers[chat])
    assert steps == engine.prefill_steps[chat] and engine.prefill_steps[long] == 1 and list(engine.hits) == [chat]


def test_within_a_class_vllms_priorities_hold():
    engine = Engine(HYBRID, max_num_seqs=1, policy="priority")
    asked = [("batch", -5), ("standard", 2), ("standard", 1), ("interactive", 7)]
    requests = [add(engine, each, priority, priority=priority) for each, priority in asked]
    engine.finish()
    assert list(engine.hits) == requests[::-1]


@POLICIES
@pytest.mark.parametrize(("starved_s", "ends"), [(0.01, True), (1000, False)])
def test_under_a_steady_overload_of_chats_batch_requests_still_end_one_by_one(monkeypatch, policy, starved_s, ends):
    monkeypatch.setattr(preemption, "STARVED_S", starved_s)
    engine = Engine(HYBRID, max_num_seqs=3, policy=policy)
    chats = [add(engine, "interactive", f"first {seed}", answer_tokens=9) for seed in range(8)]
    flood = [add(engine, "batch", seed, answer_tokens=40) for seed in range(3)]
    for step in range(1000):
        engine.step()
        running = [request.request_id for request in engine.scheduler.running]
        assert len(set(running) & set(flood)) <= 1
        if sum(each in engine.scheduler.requests for each in chats) < 8:
            chats.append(add(engine, "interactive", f"chat {step}", answer_tokens=9))
    assert [len(engine.answers[each]) for each in flood] == [40 * ends] * 3


@pytest.mark.parametrize(("flood_class", "hit"), [("batch", 640), ("standard", 0)])
@pytest.mark.parametrize("groups", [[FULL], HYBRID], ids=["attention", "hybrid"])
def test_batch_work_evicts_its_own_blocks_before_a_chats(groups, flood_class, hit):
    engine = Engine(groups, blocks=80)
    add(engine, "interactive", "chat", 650)
    for seed in range(40):
        add(engine, flood_class, seed, 500)
        engine.finish()
    assert engine.run(Prompt(tokens(650, "chat"))) == hit


def test_batch_work_still_hits_on_a_device_that_other_classes_have_filled():
    engine = Engine([FULL], blocks=200)
    for seed in range(30):
        add(engine, "standard", seed, 650)
    engine.finish()
    for seed in ("shared", "other", "shared"):
        last = add(engine, "batch", seed, 330)
        engine.finish()
    assert engine.hits[last] == 320


@pytest.mark.parametrize(("flood_class", "hit"), [("batch", 640), ("standard", 0)])
def test_batch_work_evicts_its_own_entries_from_host_memory_before_a_chats(pooled, flood_class, hit):
    engine = pooled([FULL], host_bytes=60 * 8 * B)
    add(engine, "batch", "chat", 650)  # the chat then takes these over
    engine.finish()
    add(engine, "interactive", "chat", 650)
    for seed in range(40):
        add(engine, flood_class, seed, 500)
        engine.finish()
    assert engine.scheduler.reset_prefix_cache()
    assert engine.run(Prompt(tokens(650, "chat"))) == hit


@pytest.mark.parametrize(("reused_tokens", "hit"), [(0, 640), (None, 0)])
@pytest.mark.parametrize("groups", [[FULL], HYBRID], ids=["attention", "hybrid"])
@pytest.mark.parametrize("tier", ["device", "host"])
def test_what_a_batch_job_will_not_use_again_is_evicted_before_its_prefix(pooled, tier, groups, reused_tokens, hit):
    engine = Engine(groups, blocks=80) if tier == "device" else pooled(groups, host_bytes=60 * 8 * B)

    add(engine, "batch", "prefix", 650, reused_tokens=640)
    for seed in range(40):
        engine.finish()
        add(engine, "batch", seed, 500, reused_tokens=reused_tokens)
    engine.finish()
    assert tier == "device" or engine.scheduler.reset_prefix_cache()
    assert engine.run(Prompt(tokens(650, "prefix"))) == hit


@pytest.mark.parametrize(("request_class", "is_stored"), [("batch", False), ("standard", True)])
def test_batch_work_is_not_written_to_the_store(tmp_path, request_class, is_stored):
    engine = Engine(HYBRID, pool=PoolSettings(host_bytes=1 << 20, store=str(tmp_path)))
    add(engine, request_class, 0, 300)
    engine.finish()
    engine.close()
    assert any(path.is_file() for path in tmp_path.rglob("*")) == is_stored


@POLICIES
@OVERLAPS
@pytest.mark.parametrize("layout", ["fine unit", "window and full", "fine unit, inside the pass", "speculation"])
def test_any_mix_of_classes_ends_with_right_pages_exact_predictions_and_no_block_held(pooled, layout, overlap, policy):
    rng = random.Random(f"{layout} {overlap} {policy}")
    engine = pooled(**LAYOUTS[layout], blocks=70, overlap=overlap, max_num_seqs=4, policy=policy, host_bytes=150_000)
    lengths, prompts = {}, []
    for number in range(60):
        prompts.append(Prompt(tokens(rng.randrange(600), rng.randrange(3)) + tokens(rng.randrange(1, 300), number)))
        request_class = rng.choice(["interactive", "standard", "batch", "batch"])
        hints = SchedulerHints(placing=True, short_first=True, request_class=request_class)
        hints.reused_tokens = number * 5 if request_class == "batch" and number % 2 else None
        length = rng.choice([1, 9, 80])
        lengths[engine.add(prompts[-1], length, scheduler_hints=hints)] = length
        for _ in range(rng.choice([0, 3, 30])):
            engine.step()
        if rng.random() < 0.1:
            engine.abort(left := rng.choice(list(lengths)))
            del lengths[left]
    engine.finish()
    assert {name: len(engine.answers[name]) for name in lengths} == lengths and engine.counts["preemptions"] > 1
    index = Index(engine)
    for prompt in prompts[-10:]:
        assert index.predict(prompt) == [engine.run(prompt)]
    assert engine.scheduler.reset_prefix_cache()
