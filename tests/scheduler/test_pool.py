"""The pooled cache under vLLM's real scheduler. test_other_release.py runs this on the other release."""

import random
import threading
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch

from cluster.engine.connector import lookup, mover, restorer
from cluster.index.publisher import Publisher
from cluster.pod.pool_args import add_pool
from cluster.pod.tracker import RequestTracker
from cluster.pool import connections
from cluster.pool import pieces as store_io
from cluster.pool.slab import Slab
from cluster.pool.store.backends import FolderBackend
from cluster.pool.store.room import StoreFull
from cluster.prefix.keys import Prompt
from cluster.protocol.hints import NO_RESTORE
from cluster.protocol.reports import PoolSettings
from tests.support.fake import NAMES, info
from tests.support.prompts import mixed_prompts, tokens
from tests.support.scheduler import IS_030, IS_035, Engine, Index

B = 64
FULL, MAMBA, WINDOW = ("full", B), ("mamba", B), ("window", B, 128)
HYBRID = [MAMBA, MAMBA, FULL, MAMBA]
LAYOUTS = {
    "attention": {"groups": [FULL]},
    "hybrid": {"groups": HYBRID},
    "hybrid, fine unit": {"groups": HYBRID, "unit": 16},
    "hybrid, fine unit, inside the pass, two ranks": {"groups": HYBRID, "unit": 16, "inside_pass": True, "ranks": 2},
    "hybrid, whole blocks restored": {"groups": HYBRID, "unit": 16, "partial_hits": False},
    "window and full": {"groups": [WINDOW, WINDOW, FULL]},
    "small window blocks": {"groups": [("window", 16, 100), FULL]},
    "chunked and full": {"groups": [("chunked", B, 128), FULL]},
    "speculation, hybrid, fine unit": {"groups": HYBRID, "unit": 16, "draft": 1},
}
PROMPT = Prompt(tokens(300, "pool"))


@pytest.fixture
def pod(tmp_path, monkeypatch):
    for module, name in [(lookup, "DEADLINE_S"), (store_io, "LOAD_GRACE_S")]:
        monkeypatch.setattr(module, name, 600)  # a pause of this process is no fault of the store

    def start(groups=HYBRID, host_bytes=1 << 24, store=tmp_path, partial_hits=None, **settings):
        pool = PoolSettings(host_bytes=host_bytes, store=store and str(store), partial_hits=partial_hits)
        return Engine(groups, pool=pool, **{"blocks": 200} | settings)

    return start


@pytest.fixture
def pieces(tmp_path):
    return lambda: sorted(tmp_path.glob("warmpod-store/*/*"))


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.long), True], ids=["plain", "async"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_restore_is_predicted_and_holds_the_right_pages(pod, tmp_path, layout, overlap):
    if IS_030 and "inside the pass" in layout:
        pytest.skip("0.30 still exports some checkpoints inside the pass, which the stand-in workers do not")
    rng = random.Random(layout)
    blocks = sum(20 * B // group[1] for group in LAYOUTS[layout]["groups"])
    engines = [pod(**LAYOUTS[layout], blocks=blocks, host_bytes=40_000, overlap=overlap) for _ in range(2)]
    index, kinds = Index(*engines), Counter()
    for prompt_tokens, salt in mixed_prompts(layout, 100, B, longest_blocks=8):
        prompt, place = Prompt(prompt_tokens, salt), rng.randrange(2)
        engine = engines[place]
        if rng.random() < 0.15:  # company, some of it abandoned while it is being restored
            company = [engine.add(Prompt(prompt_tokens + tokens(n * 20, n), salt), 20) for n in range(3)]
            for _ in range(rng.randint(1, 6)):
                engine.step()
            engine.abort(rng.choice(company))
            engine.finish()
        elif rng.random() < 0.15:  # its start is here, and the rest elsewhere
            engine.run(Prompt(prompt_tokens[: 2 * B + 20], salt))
            engines[1 - place].run(prompt)
        index.evict_store(FolderBackend(tmp_path), budget_bytes=120_000)
        predicted = index.predict(prompt)[place]
        request = engine.add(prompt, rng.choice([1, 1, 70]))
        engine.finish()
        assert predicted == engine.hits[request], engine.faults
        kinds[predicted > engine.external[request], engine.external[request] > 0] += 1
    assert min(kinds[True, False], kinds[False, True], kinds[True, True]) >= 2  # local, external, and both
    for engine in engines:
        assert engine.faults.keys() <= {"dropped_writes"}
        assert 0 < engine.messages[-1].load.host_bytes <= 40_000
        assert engine.scheduler.reset_prefix_cache(), "blocks are still pinned"


@pytest.mark.parametrize("length", [17, 63, 64, 65, 127, 128, 129, 144, 145, 300])
@pytest.mark.parametrize("draft", [0, 1])
def test_another_pod_restores_all_that_a_local_hit_reuses(pod, length, draft):
    if IS_030 and (draft or length % 16 == 0):
        pytest.skip("vLLM 0.30 puts these checkpoints where a repeat cannot use them")
    a, b, prompt = pod(unit=16, draft=draft), pod(unit=16, draft=draft), Prompt(tokens(length, 0))
    a.run(prompt)
    assert b.run(prompt) == a.run(prompt) >= (length - 1) // 16 * 16 - 16 * draft


@pytest.mark.parametrize(
    ("settings", "enabled", "restored"),
    [
        ({"unit": 16}, True, 288),
        ({"unit": 16, "partial_hits": False}, False, 256),
        ({}, False, 256),
        ({"groups": [FULL]}, False, 256),
        ({"groups": [FULL], "partial_hits": True}, True, 256),
    ],
    ids=["hybrid with a finer unit", "explicit false", "hybrid without", "attention only", "explicit true"],
)
def test_enable_partial_hash_hits(pod, settings, enabled, restored):
    a, b = pod(**settings), pod(**settings)
    a.run(PROMPT)
    assert (b.hello.pool.partial_hits, b.run(PROMPT)) == (enabled, restored)


def test_host_memory_alone_restores_what_the_device_lost(pod):
    engine = pod(unit=16, store=None)
    engine.run(PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    assert Index(engine).predict(PROMPT) == [engine.run(PROMPT)] == [288]
    assert engine.hello.pool.space is None


def test_an_answer_is_restored_too_when_the_model_can_resume_after_it(pod):
    a, b = pod([FULL]), pod([FULL])
    a.run(PROMPT, answer_tokens=100)
    assert b.run(Prompt(PROMPT.tokens + [7] * 100)) == 384


def test_a_branch_seen_in_the_store_leaves_a_checkpoint_for_the_next_prompt(pod):
    a, b = pod(), pod()
    assert [each.run(Prompt(tokens(260, 0) + tokens(130, seed))) for seed, each in enumerate([a, b, a], 1)] == [
        0,
        0,
        256,
    ]


def test_a_request_that_skips_reading_reads_no_tier_and_writes_all(pod):
    a, b = pod(unit=16), pod(unit=16)
    assert [each.run(PROMPT, skip_reading_prefix_cache=True) for each in (a, b)] == [0, 0]
    a.scheduler.reset_prefix_cache()
    assert a.run(PROMPT, prompt_logprobs=0) == 0
    assert pod(unit=16).run(PROMPT) == 288


def test_the_routers_word_that_computing_is_quicker_is_followed(pod):
    a, b = pod(), pod()
    a.run(PROMPT)
    assert b.run(PROMPT, hints={NO_RESTORE: ""}) == 0


def flip_a_byte(piece, other):
    data = bytearray(piece.read_bytes())
    data[5] ^= 1
    piece.write_bytes(data)


DAMAGE = {
    "a flipped byte": flip_a_byte,
    "cut short": lambda piece, other: piece.write_bytes(piece.read_bytes()[:-9]),
    "empty": lambda piece, other: piece.write_bytes(b""),
    "another entry's bytes": lambda piece, other: piece.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_entry_is_computed_counted_and_replaced(pod, pieces, damage, ranks):
    a, b, c = (pod([FULL], ranks=ranks) for _ in range(3))
    a.run(PROMPT)
    DAMAGE[damage](pieces()[0], pieces()[-1])
    assert b.run(PROMPT, answer_tokens=3) == 0
    assert b.faults == {"corrupt_entries": 1, "failed_restores": 1}
    assert c.run(PROMPT) == 256


def raise_full(*args):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("method", "fault", "counted"),
    [
        ("has", "hangs", "store_errors"),
        ("has", "raises", "store_errors"),
        ("get", "hangs", "failed_restores"),
        ("get", "raises", "failed_restores"),
        ("get", "finds nothing", "missing_entries"),
    ],
)
def test_a_bad_store_means_a_recompute_and_a_counter(pod, monkeypatch, method, fault, counted):
    a, b, c = (pod(unit=16) for _ in range(3))
    a.run(PROMPT)
    released = threading.Event()
    faults = {"hangs": lambda *args: released.wait(), "raises": raise_full, "finds nothing": lambda *args: None}
    with monkeypatch.context() as patch:
        patch.setattr(FolderBackend, method, faults[fault])
        for module, name in [
            (lookup, "DEADLINE_S"),
            (store_io, "LOAD_GRACE_S"),
            (store_io, "WRITE_S"),
            (connections, "PAUSE_S"),
        ]:
            patch.setattr(module, name, 0.05)
        try:
            assert b.run(PROMPT, answer_tokens=3) == 0
        finally:
            released.set()
    assert b.faults[counted] >= 1
    assert b.run(PROMPT) == c.run(PROMPT) == 288


def test_writes_to_a_full_store_are_dropped_and_a_hand_over_makes_them_good(pod, pieces, monkeypatch):
    monkeypatch.setattr(connections, "PAUSE_S", 0)
    a, b = pod(unit=16), pod(unit=16)
    with monkeypatch.context() as patch:
        patch.setattr(FolderBackend, "put", raise_full)
        a.run(PROMPT)
    assert a.faults == {"dropped_writes": 7, "store_errors": 1} and not pieces()  # five pages and two states
    a.scheduler.warmpod.hand_over(30)
    assert a.messages[-1].load.storing
    a.finish()
    assert not a.messages[-1].load.storing
    assert b.run(PROMPT) == 288


def test_a_look_up_never_runs_on_the_schedulers_thread_and_others_go_on_meanwhile(pod, monkeypatch):
    engine, released, batches = pod(unit=16), threading.Event(), []
    engine.run(PROMPT)

    def has(backend, names):
        batches.append((threading.current_thread(), len(names)))
        released.wait()
        return [False] * len(names)

    monkeypatch.setattr(FolderBackend, "has", has)
    looked_up, skipping = engine.add(Prompt(tokens(900, 1))), engine.add(PROMPT, skip_reading_prefix_cache=True)
    try:
        for _ in range(20):
            engine.step()
        assert skipping in engine.hits and looked_up not in engine.hits
    finally:
        released.set()
    engine.finish()
    assert engine.hits[looked_up] == 0
    threads, sizes = zip(*batches, strict=True)  # the save of the other prompt asks too, before or after
    assert 900 // B in sizes and threading.current_thread() not in threads


def test_the_events_of_an_operators_own_connector_are_indexed():
    engine = Engine(HYBRID)
    index, publisher = Index(engine), engine.scheduler.kv_event_publisher
    keys = index.keys(PROMPT)
    blank = {"parent_block_hash": None, "token_ids": [], "block_size": 0, "lora_id": None, "lora_name": None}

    def hit_after(*events):
        publisher.publish(KVEventBatch(ts=0, events=list(events)))
        engine.run(Prompt([1]))
        return index.predict(PROMPT, partial_hits=False)[0]

    stored = [BlockStored(block_hashes=keys, medium=medium, **blank) for medium in ("cpu", "STORAGE", "STORAGE")]
    assert hit_after(*stored) == 256
    assert hit_after(BlockRemoved(keys[-1:], "CPU", group_idx=0)) == 256
    assert hit_after(BlockRemoved(keys[-1:], "STORAGE", group_idx=0)) == 192
    assert hit_after(AllBlocksCleared()) == 0


@pytest.mark.parametrize(
    ("hardware", "own", "connector", "note"),
    [
        ("Ascend910B3", None, "PoolConnector", None),
        ("Ascend310P3", None, None, "310P refuses"),
        ("NVIDIA H100", SimpleNamespace(kv_connector="LMCacheMPConnector"), "LMCacheMPConnector", "Your own"),
    ],
)
def test_who_gets_our_connector(monkeypatch, hardware, own, connector, note):
    monkeypatch.setattr("os.environ", {})
    unset = dict.fromkeys(["kv_offloading_size", "lora_modules", "default_mm_loras"])
    args = SimpleNamespace(enable_prefix_caching=True, kv_transfer_config=own, data_parallel_size=1, **unset)
    said = add_pool(args, None, PoolSettings(host_bytes=1, folder="pod"), hardware)
    assert getattr(args.kv_transfer_config, "kv_connector", None) == connector
    assert note in said if note else said is None


def test_a_failure_to_pin_host_memory_becomes_a_problem_of_the_pod(pod, monkeypatch):
    slabs, failing = [], threading.Event()

    def set_device(index):
        failing.wait(60)
        raise OSError("the driver refuses")

    def slab_on_a_gpu(size_bytes, device, on_problem):
        slabs.append(Slab(size_bytes, "cuda:0", on_problem))
        return slabs[-1]

    monkeypatch.setattr("torch.cuda.set_device", set_device)
    monkeypatch.setattr(mover, "Slab", slab_on_a_gpu)
    engine = pod(ranks=2)
    failing.set()  # only now, since pinning goes on after the pod has said hello
    for slab in slabs:
        slab.wait_for_pinning()
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 256]
    tracker = RequestTracker(Publisher(None, NAMES, info("a", layout=engine.hello.layout, problems=("earlier",))))
    for report in engine.messages[1:]:
        tracker.apply(report)
    earlier, problem = tracker.publisher.info.problems
    assert earlier == "earlier" and problem.startswith("could not pin its host memory. Only 0 of")
    assert "the driver refuses. Lower `host_memory`, or raise the limit on locked memory" in problem


def test_the_evictor_hears_of_a_long_prompts_first_pieces_while_the_rest_wait_for_room(pod, pieces, monkeypatch):
    a, b, put = pod([FULL]), pod([FULL]), FolderBackend.put
    monkeypatch.setattr(store_io, "PARALLEL_WRITES", 1)

    def put_once_the_others_are_reported(backend, name, data):
        reported = [name for news in a.store_news for name, size_bytes in news.used if size_bytes]
        if len(reported) < len(pieces()):
            raise StoreFull
        put(backend, name, data)

    monkeypatch.setattr(FolderBackend, "put", put_once_the_others_are_reported)
    a.run(PROMPT)
    assert (a.faults, b.run(PROMPT)) == ({}, 256)


@pytest.mark.parametrize("other", [{"unit": 32}, {"unit": 16, "ranks": 2}, {"unit": 16, "groups": [MAMBA, FULL]}])
def test_pods_whose_pages_differ_do_not_restore_from_each_other(pod, other):
    a, b = pod(unit=16), pod(**other)
    a.run(PROMPT)
    assert b.run(PROMPT) == 0


@pytest.mark.parametrize("guarded", [True, False])
def test_a_hit_inside_a_block_never_copies_a_page_that_the_same_step_has_yet_to_write(pod, monkeypatch, guarded):
    monkeypatch.setattr(restorer, "WAIT_PER_STEP_S", 600)  # so that both requests' look-ups end in one step
    engine, long = pod(unit=16, store=None, host_bytes=1), tokens(140, "unwritten")
    manager = engine.scheduler.kv_cache_manager
    if not guarded and IS_035:
        pytest.skip("vLLM 0.35 makes the request wait itself")
    if not guarded:
        del manager.allocate_slots
    first = engine.add(Prompt(long[:20]), answer_tokens=3)
    engine.step()
    attention = set(manager.get_block_ids(first)[HYBRID.index(FULL)])
    engine.finish()
    manager.evict_blocks(attention)  # its checkpoint at 16 stays
    engine.add(Prompt(long))
    follower = engine.add(Prompt(long[:100]))
    with nullcontext() if guarded else pytest.raises(AssertionError, match="wrong full page"):
        engine.finish()
        assert engine.hits[follower] >= 16
