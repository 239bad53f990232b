"""Prompts with images on the real scheduler. test_other_release.py runs this on the other releases."""

from random import Random

import pytest
from vllm.utils.hashing import sha256_cbor

from cluster.prefix.keys import Media, Prompt
from cluster.protocol.hints import SchedulerHints
from cluster.protocol.reports import PoolSettings
from cluster.router.tokenize.hashes import Hashes
from tests.support.prompts import tokens
from tests.support.scheduler import Engine, Index

HYBRID = [("mamba", 64), ("full", 64)]
PAD = 9
LENGTHS = {"tiny": 3, "small": 7, "cat": 150, "dog": 150, "map": 600}


def prompt_of(*parts, **fields):
    """A part is an image's name, or the length and seed of a text."""
    ids, media = [], []
    for part in parts:
        if part in LENGTHS:
            media.append(Media(len(ids), LENGTHS[part], part))
        ids += [PAD] * LENGTHS[part] if part in LENGTHS else tokens(*part)
    return Prompt(ids, media=tuple(media), **fields)


@pytest.mark.parametrize("draft", [0, 1, 3])
def test_the_routers_keys_are_the_engines_own(draft):
    engine, rng, hashes = Engine(HYBRID, unit=16, draft=draft).take_images(), Random(draft), Hashes(sha256_cbor)
    scheme = engine.hello.layout.scheme
    for _ in range(40):
        parts = [rng.choice([*LENGTHS, (rng.randrange(1, 40), 0), (16, 1)]) for _ in range(6)]
        prompt = prompt_of(*parts, salt=rng.choice([None, "salt"]), lora=rng.choice([None, ("name", "path")]))
        request = engine.scheduler.requests[engine.add(prompt)]
        assert hashes.keys(prompt, scheme) == [int.from_bytes(each[-8:]) for each in request.block_hashes]


@pytest.mark.parametrize("groups", [HYBRID, [("full", 16)]], ids=["hybrid", "attention"])
def test_hits_through_and_past_images_are_predicted(groups):
    engine, rng = Engine(groups, unit=16, blocks=300).take_images(), Random(0)
    index, chats, past_an_image = Index(engine), [[]], 0
    for _ in range(60):
        earlier = rng.choice(chats)
        parts = [*earlier[: rng.randint(1, 6)], rng.choice(list(LENGTHS)), (rng.choice([20, 90]), rng.randrange(2))]
        chats.append(parts)
        [predicted] = index.predict(prompt := prompt_of(*parts))
        assert engine.run(prompt) == predicted
        past_an_image += predicted > prompt.media[0].offset + prompt.media[0].length
    assert past_an_image > 20


@pytest.mark.parametrize(("unbroken", "inside_image"), [(False, 112), (True, 0)])
def test_checkpoints_are_made_past_an_image_and_inside_one_if_a_chunk_may_end_there(unbroken, inside_image):
    engine = Engine(HYBRID, unit=16).take_images()
    engine.scheduler.scheduler_config.disable_chunked_mm_input = unbroken
    first = prompt_of((20, 0), "cat", (100, 1), "dog", (200, 2))
    engine.run(first, scheduler_hints=SchedulerHints(placing=True, checkpoints=[112, 240]))
    index = Index(engine)
    assert index.predict(Prompt(first.tokens[:120], media=first.media[:1])) == [inside_image]
    branch = prompt_of((20, 0), "cat", (75, 1), (50, 3))
    assert index.predict(branch) == [240] == [engine.run(branch)]


def test_a_prompt_with_images_is_restored_from_host_memory():
    engine = Engine(HYBRID, unit=16, pool=PoolSettings(host_bytes=1_000_000)).take_images()
    index, start = Index(engine), [(20, 0), "cat", (30, 1)]
    engine.run(prompt_of(*start))
    assert engine.scheduler.reset_prefix_cache()
    for prompt, hit in [(prompt_of((20, 0), "dog", (30, 1)), 0), (prompt_of(*start, "dog", (30, 2)), 192)]:
        assert index.predict(prompt) == [hit] == [engine.run(prompt)]
    assert not engine.faults
    engine.close()


def test_another_image_of_the_same_size_does_not_count_as_seen():
    hashes = Hashes(sha256_cbor)
    cat, dog = (hashes.marks(prompt_of((40, 0), name, (40, 1)), seed=0) for name in ("cat", "dog"))
    assert cat[:2] == dog[:2] and not set(cat[2:]) & set(dog)
