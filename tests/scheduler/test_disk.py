"""A pod's disk tier under vLLM's real scheduler. The stand-in workers fail on any wrong page that they read."""

import errno
import random
import stat
import threading

import pytest

from cluster.pool import connections, pieces
from cluster.pool.disk import FILE_OVERHEAD_BYTES
from cluster.pool.store.backends import FolderBackend
from cluster.prefix.keys import Prompt, tenants_salt
from cluster.protocol.hints import SchedulerHints
from tests.scheduler.test_peers import SLOT_BYTES, from_pods, hits_alone, pod, run_routed
from tests.scheduler.test_pool import HYBRID, LAYOUTS, PROMPT, B
from tests.support.client import wait_for
from tests.support.prompts import mixed_prompts, tokens
from tests.support.scheduler import Index

__all__ = ["pod"]

HOST_SLOTS = 15  # `PROMPT` takes 11, and the prompt that pushes it out 14


@pytest.fixture
def start(pod, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "LOAD_GRACE_S", 600)  # a pause of this process is no fault of the disk
    monkeypatch.setattr(connections, "PAUSE_S", 0)

    def start(groups=HYBRID, disk_slots=1000, slots=HOST_SLOTS, folder=tmp_path / "disk", **settings):
        ranks = settings.get("ranks", 1)
        disk = {"disk_folder": str(folder), "disk_bytes": disk_slots * ranks * (SLOT_BYTES + FILE_OVERHEAD_BYTES)}
        return pod(groups, slots, disk=disk, **settings)

    return start


@pytest.fixture
def files(tmp_path):
    return lambda: sorted(tmp_path.glob("disk/*/warmpod-store/*/*"))


def push_out_of_memory(engine):
    engine.run(Prompt(tokens(500, "other")))
    assert engine.scheduler.reset_prefix_cache()


def stop(engine):
    engine.scheduler.connector.shutdown()


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_has_left_host_memory_restores_from_the_disk_from_a_peers_and_in_the_next_pod(start, ranks):
    a, b = (start(unit=16, ranks=ranks) for _ in range(2))
    index = Index(a, b)
    a.run(PROMPT)
    push_out_of_memory(a)
    assert run_routed(index, 0, PROMPT) == (288, 288)
    push_out_of_memory(a)
    assert run_routed(index, 1, PROMPT) == (288, 288)
    assert b.counts["peer_restored_bytes"] == 8 * SLOT_BYTES * ranks

    stop(a)
    after = start(unit=16, ranks=ranks)
    assert hits_alone(after, PROMPT) == [after.run(PROMPT)] == [288]
    assert a.faults == b.faults == after.faults == {}


@pytest.mark.parametrize("layout", ["attention", "hybrid, fine unit", "window and full"])
def test_predictions_hold_and_the_size_is_kept_while_every_tier_evicts(start, files, layout):
    index = Index(*(start(**LAYOUTS[layout], disk_slots=60, slots=30, blocks=40) for _ in range(2)))
    rng, restored = random.Random(0), 0
    for prompt, salt in mixed_prompts("disk", 80, B, longest_blocks=5):
        predicted, hit = run_routed(index, rng.randrange(2), Prompt(prompt, salt))
        assert predicted == hit
        restored += hit > 0
        assert sum(file.stat().st_size // SLOT_BYTES for file in files()) <= 2 * 60
    assert restored > 15 and all(engine.faults == {} for engine in index.engines)


def test_a_smaller_size_or_other_weights_free_the_room_at_the_start(start, files):
    first = start(unit=16)
    first.run(PROMPT)
    stop(first)
    assert len(files()) == 7
    (files()[0].parent / "killed.partial").write_text("half")
    stop(start(unit=16, disk_slots=4))
    assert 0 < sum(file.stat().st_size // SLOT_BYTES for file in files()) <= 4
    other = start(unit=32)
    assert files() == [] and other.run(PROMPT) == 0


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda file: file.write_bytes(bytes(file.stat().st_size)), "corrupt_entries"),
        (lambda file: file.write_bytes(b""), "corrupt_entries"),
        (lambda file: file.unlink(), "missing_entries"),
        (lambda file: (file.unlink(), file.symlink_to(file)), "disk_errors"),
    ],
)
def test_a_bad_piece_is_computed_and_written_anew(start, files, spoil, fault):
    engine = start(unit=16)
    engine.run(PROMPT)
    own = files()
    push_out_of_memory(engine)
    spoil(own[0])
    assert (engine.run(PROMPT), engine.faults) == (0, {fault: 1, "failed_restores": 1})
    push_out_of_memory(engine)
    assert engine.run(PROMPT) == 288


def test_a_damaged_piece_on_a_peers_disk_is_not_used(start, files):
    a, b = start(unit=16), start(unit=16)
    a.run(PROMPT)
    own = files()
    push_out_of_memory(a)
    own[0].write_bytes(bytes(own[0].stat().st_size))
    assert (b.run(PROMPT, scheduler_hints=from_pods(a)), b.faults) == (0, {"corrupt_entries": 1, "failed_restores": 1})


def test_a_pod_with_another_secret_reads_nothing(start):
    a, stranger = start(unit=16), start(unit=16, secret="another")
    a.run(PROMPT)
    push_out_of_memory(a)
    assert (stranger.run(PROMPT, scheduler_hints=from_pods(a)), stranger.faults) == (0, {"peer_errors": 1})


def test_a_full_disk_costs_only_its_hits(start, monkeypatch):
    def put(backend, name, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = start(unit=16)
    with monkeypatch.context() as patch:
        patch.setattr(FolderBackend, "put", put)
        engine.run(PROMPT)
    assert engine.faults == {"disk_errors": 1, "dropped_writes": 7}
    push_out_of_memory(engine)
    assert hits_alone(engine, PROMPT) == [engine.run(PROMPT)] == [0]
    push_out_of_memory(engine)
    assert engine.run(PROMPT) == 288


def test_a_write_that_hangs_holds_up_no_request(start, monkeypatch):
    released, put = threading.Event(), FolderBackend.put
    monkeypatch.setattr(FolderBackend, "put", lambda *args: released.wait() and put(*args))
    engine = start(unit=16, blocks=30)
    try:
        for turn in range(10):  # more than the device and host memory hold
            request = engine.add(Prompt(tokens(300, turn)))
            wait_for(lambda request=request: engine.step() or request in engine.hits, 30, 0)
    finally:
        released.set()
    engine.finish()


def test_a_folder_that_cannot_be_used_is_a_problem_and_the_pod_serves(start, tmp_path):
    (tmp_path / "file").touch()
    engine = start(unit=16, folder=tmp_path / "file" / "disk")
    assert "has no disk cache, since its folder cannot be used" in engine.hello.problems[0]
    assert [engine.run(PROMPT), engine.run(PROMPT), engine.hello.pool.disk_bytes] == [0, 288, 0]


def test_a_purge_deletes_one_tenants_pieces_also_in_a_folder_that_no_pod_has(start, files, tmp_path):
    kept = []
    for engine in (live := start(unit=16), gone := start(unit=16)):
        for tenant in ("kept", "purged"):
            before = files()
            engine.run(Prompt(PROMPT.tokens, tenants_salt(tenant, None)), scheduler_hints=SchedulerHints(tenant=tenant))
            kept += [file for file in files() if file not in before and tenant == "kept"]
    stop(gone)
    assert len(files()) == 2 * len(kept) == 28
    live.scheduler.warmpod.apply_control({"purged": 5}, [])
    live.finish()
    wait_for(lambda: files() == sorted(kept), 30)
    assert stat.S_IMODE((tmp_path / "disk").stat().st_mode) == 0o700
