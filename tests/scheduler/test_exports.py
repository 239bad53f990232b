"""Back ends that write a checkpoint inside a pass, on vLLM's real scheduler and the workers' own block tables."""

import random
from os.path import commonprefix
from statistics import fmean

import pytest
import vllm

from cluster.config.vllm_releases import release_of
from cluster.engine import chunks
from cluster.prefix.keys import Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from cluster.routing.placement import BRANCH, SYSTEM_END, Anchor, place
from scripts.chat_workload import SYSTEM_WORDS, VOCABULARY, prompts_of
from tests.support.prompts import mixed_prompts, tokens
from tests.support.scheduler import Engine, Index

B = 192
HYBRID = [("mamba", B), ("full", B)]
ALIGNMENTS = {"mamba2": 1, "gated deltanet": 64}
QWEN = [("mamba", 576), ("full", 576)]
# The chance that a turn drops or rewrites its last message, as a router learns it for each of the workload's habits.
LAST_MESSAGE_CHANCE = {"going on": 0.05, "editing": 0.33, "noting": 0.8}
RELEASE = release_of(vllm.__version__)
names_exports = pytest.mark.skipif(RELEASE < (0, 36), reason="before vLLM 0.36, only the worker chooses an export")


def exporting(kind, groups=HYBRID, **options):
    return Engine(groups, inside_pass=True, export_alignment=ALIGNMENTS[kind], **options)


def chat_turns(rng, count, shortest, longest):
    """Yields each prompt, with the length of the one before it in its chat."""
    for turn in range(count):
        if turn % 5 == 0:
            prompt = []
        before = len(prompt)
        prompt = prompt + tokens(rng.randint(shortest, longest), rng.random())
        yield Prompt(prompt), before


@pytest.mark.parametrize("turns", [50, pytest.param(1000, marks=pytest.mark.long)])
@pytest.mark.parametrize("draft", [1, 2])
@pytest.mark.parametrize("kind", ALIGNMENTS)
def test_no_checkpoint_is_written_to_a_live_block(kind, draft, turns):
    """The workers check that, and every state that a step starts from."""
    rng, pool = random.Random(draft), PoolSettings(host_bytes=200_000)
    engine = exporting(kind, unit=16, draft=draft, overlap=True, pool=pool, blocks=70, step_tokens=5 * B)
    index, hits = Index(engine), []
    for prompt, before in chat_turns(rng, turns, 60, 1000):
        placed = [rng.randrange(before, len(prompt.tokens)) // 16 * 16 for _ in range(rng.randint(0, 2))]
        [predicted] = index.predict(prompt)
        scheduler_hints = SchedulerHints(predicted, placing=True, checkpoints=placed)
        hits.append(engine.run(prompt, rng.choice([1, 3]), scheduler_hints=scheduler_hints))
        assert hits[-1] == predicted
        if placed:  # a branch reads the state that was left there
            engine.run(Prompt(prompt.tokens[: placed[0] + 20] + tokens(9, "branch")))
    assert engine.hello.problems == []
    assert sum(map(bool, hits)) > turns // 2
    engine.close()


@names_exports
@pytest.mark.parametrize("draft", [1, 2, 3])
def test_a_prompt_that_ends_just_past_a_block_edge_is_served_with_speculation(draft):
    engine = exporting("mamba2", unit=16, draft=draft, pool=PoolSettings(host_bytes=200_000), step_tokens=5 * B)
    index = Index(engine)
    for length in range(2 * B - 1, 2 * B + 5):
        prompt = Prompt(tokens(length, length))
        assert engine.run(prompt) == 0
        assert index.predict(prompt) == [engine.run(prompt)] == [(length - draft) // 16 * 16]


def run_turn(engine, index, prompt, anchors=()):
    """With the hints of a router whose pods take as long for a step as for 200 tokens."""
    [predicted] = index.predict(prompt)
    placed = place(engine.hello.layout, len(prompt.tokens), predicted, anchors, step_tokens=200, full=False)
    assert engine.run(prompt, scheduler_hints=SchedulerHints(predicted, placing=True, checkpoints=placed)) == predicted
    return predicted


def chat_workload(seed):
    """Yields the prompts of scripts/chat_workload.py, with a token for each word, and the anchors of a router."""
    rng, chats = random.Random(seed), []
    for habit, words in SYSTEM_WORDS.items():
        system = {"role": "system", "content": " ".join(rng.choices(VOCABULARY, k=words))}
        chats += [(habit, prompts_of(rng, habit, system)) for _ in range(4)]

    def start_of(role):
        return [100, 100 + len(role), 101]

    for habit, prompts in rng.sample(chats, len(chats)):
        for messages in prompts:
            parts = [
                [*start_of(message["role"]), *map(VOCABULARY.index, message["content"].split()), 102, 101]
                for message in messages
            ]
            ids = [token for part in parts for token in part]
            before_last = Anchor(len(ids) - len(parts[-1]), LAST_MESSAGE_CHANCE[habit])
            yield Prompt(ids + start_of("assistant"), str(seed)), [Anchor(len(parts[0]) + 3, SYSTEM_END), before_last]


def play_chat_workload(kind):
    """The mean steps of a turn, and the avoidable tokens of all turns."""
    engine = exporting(kind, QWEN, unit=16, step_tokens=8192)
    index, avoidable_tokens = Index(engine), 0
    for seed in range(6):
        earlier = [[]]
        for prompt, anchors in chat_workload(seed):
            shared = max(len(commonprefix([prompt.tokens[:-1], each])) for each in earlier)  # noqa: RUF071
            avoidable_tokens += shared - run_turn(engine, index, prompt, [Anchor(shared, BRANCH), *anchors])
            earlier.append(prompt.tokens)
    return fmean(engine.prefill_steps.values()), avoidable_tokens


@names_exports
@pytest.mark.parametrize("kind", ALIGNMENTS)
def test_a_turn_of_the_chat_workload_takes_two_steps_and_little_more_prefill(kind, monkeypatch):
    steps, avoidable_tokens = play_chat_workload(kind)
    monkeypatch.setattr(chunks, "ChunkEnds", lambda *args, **options: None)
    steps_with_stops, avoidable_with_stops = play_chat_workload(kind)
    print(
        f"{kind}: {steps:.2f} and {avoidable_tokens}, or with stops {steps_with_stops:.2f} and {avoidable_with_stops}"
    )
    assert steps <= 2 < steps_with_stops
    assert avoidable_tokens <= 1.1 * avoidable_with_stops


@pytest.mark.skipif(RELEASE < (0, 35), reason="before vLLM 0.35, a chunk stops at the first edge after its start")
@pytest.mark.parametrize("kind", ALIGNMENTS)
def test_a_long_turn_takes_two_steps_where_the_scheduler_names_exports_and_else_three(kind):
    engine = exporting(kind, QWEN, unit=16, step_tokens=8192)
    index = Index(engine)
    for prompt, before in chat_turns(random.Random(0), 100, 200, 3000):
        [predicted] = index.predict(prompt)
        assert engine.run(prompt, scheduler_hints=SchedulerHints(predicted, placing=True)) == predicted >= before - 64
    print(f"{kind}: {fmean(engine.prefill_steps.values()):.2f} steps")
    assert max(engine.prefill_steps.values()) == (2 if RELEASE >= (0, 36) else 3)


@names_exports
@pytest.mark.parametrize("draft", [0, 1])
def test_a_moved_tail_never_hits_less_than_stock_vllm(draft):
    stock = exporting("gated deltanet", hook=False, draft=draft, step_tokens=2000)
    ours = exporting("gated deltanet", unit=16, draft=draft, step_tokens=2000)
    index = Index(ours)
    for prompt in (Prompt(*each) for each in mixed_prompts(draft, 250, B, longest_blocks=9)):
        assert run_turn(ours, index, prompt) >= stock.run(prompt)


@names_exports
@pytest.mark.parametrize(
    ("reason", "hit_tokens"), [(None, 448), ("first turn", 480), ("decode pod", 480), ("follower", 480)]
)
def test_a_tail_stays_in_place_for_whoever_counts_on_it(reason, hit_tokens):
    engine, prompt = exporting("gated deltanet", unit=16, step_tokens=2000), Prompt(tokens(490, 0))
    if reason != "first turn":
        engine.run(Prompt(prompt.tokens[:90]))
    expected_tokens = 0 if reason == "first turn" else 80
    scheduler_hints = SchedulerHints(expected_tokens, placing=True, for_decode_pod=reason == "decode pod")
    engine.add(prompt, scheduler_hints=scheduler_hints)
    if reason != "follower":
        engine.finish()
    assert engine.run(prompt, scheduler_hints=SchedulerHints(placing=True)) == hit_tokens
