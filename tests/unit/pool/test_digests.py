import fcntl
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from cluster.pool import digests
from cluster.pool.digests import file_digest


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """The files that were read in full."""
    monkeypatch.setenv("WARMPOD_CACHE_DIR", str(tmp_path / "cache"))
    paths, read = [], digests._read_digest
    monkeypatch.setattr(digests, "_read_digest", lambda path: paths.append(path) or read(path))
    return paths


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"one")
    return tmp_path / "model.safetensors"


def refuse(*args, **options):
    raise OSError("not on this file system")


def test_pods_that_start_together_read_a_file_once_for_each_version(weights, reads):
    with ThreadPoolExecutor(4) as pods:
        assert set(pods.map(file_digest, [weights] * 4)) == {sha256(b"one")}
    weights.write_bytes(b"two")
    assert (file_digest(weights), len(reads)) == (sha256(b"two"), 2)


def test_nodes_whose_files_have_one_path_size_and_time_share_a_folder_of_memos(weights, reads, monkeypatch):
    monkeypatch.setattr(os, "fstat", lambda _: SimpleNamespace(st_size=3, st_mtime_ns=0, st_ctime_ns=0))
    for content in (b"one", b"two", b"one", b"two"):
        weights.unlink()
        weights.write_bytes(content)
        assert file_digest(weights) == sha256(content)
    assert len(reads) == 2


def test_a_memo_that_was_cut_short_is_made_again(weights, reads, tmp_path):
    file_digest(weights)
    [memo] = (tmp_path / "cache" / "digests").iterdir()
    memo.write_bytes(b"\xff" + memo.read_bytes()[:10])
    assert [file_digest(weights), file_digest(weights), len(reads)] == [sha256(b"one"), sha256(b"one"), 2]


def test_a_folder_without_locks_keeps_memos_and_a_read_only_one_gives_them(weights, reads, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse)
    file_digest(weights)
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert (file_digest(weights), len(reads)) == (sha256(b"one"), 1)


@pytest.mark.parametrize("fault", ["the folder cannot be made", "the user has no home"])
def test_a_pod_that_can_keep_no_memo_still_knows_its_weights(weights, monkeypatch, caplog, fault):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    caplog.set_level("WARNING")
    monkeypatch.setenv("WARMPOD_CACHE_DIR", str(weights / "cache") if "folder" in fault else "")
    monkeypatch.setattr(Path, "home", no_home)
    assert file_digest(weights) == sha256(b"one")
    assert "Set WARMPOD_CACHE_DIR" in caplog.text


def link_in_snapshot(repository, commit, blob, linked_s):
    link = repository / "snapshots" / commit / "model.safetensors"
    link.parent.mkdir(parents=True)
    link.symlink_to(f"../../blobs/{blob.name}")
    os.utime(link, (linked_s, linked_s), follow_symlinks=False)
    return link


@pytest.mark.parametrize("blob_is_shared", [False, True])
def test_a_file_in_hugging_faces_cache_is_not_read_unless_it_was_edited(tmp_path, reads, blob_is_shared):
    repository = tmp_path / "models--someone--model"
    blob = repository / "blobs" / sha256(b"one")
    blob.parent.mkdir(parents=True)
    if blob_is_shared:  # between repositories, under a hash of another kind
        blob.symlink_to(tmp_path / ("a" * 64))
    blob.write_bytes(b"one")
    os.utime(blob, (100, 100))
    link = link_in_snapshot(repository, "first", blob, linked_s=101)
    assert (file_digest(link), reads) == (sha256(b"one"), [])

    link.write_bytes(b"two")
    os.utime(blob, (102, 102))
    later_link = link_in_snapshot(repository, "second", blob, linked_s=103)
    assert file_digest(link) == file_digest(later_link) == sha256(b"two")
