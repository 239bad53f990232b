from argparse import Namespace
from types import SimpleNamespace

import pytest

from cluster.pod.weights import identify_weights
from cluster.pool import digests

pytestmark = pytest.mark.engine


@pytest.fixture
def identify(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPOD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model.safetensors").write_bytes(b"one")

    def identify(mode="full", value=None, load_format="auto"):
        args = Namespace(fingerprint_mode=mode, fingerprint_value=value)
        unused = dict.fromkeys(["model_weights", "revision", "trust_remote_code", "multimodal_config"])
        config = SimpleNamespace(
            model_config=SimpleNamespace(model=str(tmp_path), **unused),
            load_config=SimpleNamespace(load_format=load_format, download_dir=None),
            compute_hash=lambda: "abcdef01",
        )
        return identify_weights(args, config), (args.fingerprint_mode, args.fingerprint_value)

    return identify


def test_the_fingerprint_is_vllms_own_and_then_the_weights_digest(identify, tmp_path):
    old, (mode, fingerprint) = identify()
    assert mode == "custom" and fingerprint.startswith("vllm-") and fingerprint.endswith(f"-abcdef01-{old.digest}")
    assert identify(load_format="safetensors")[0] == old
    (tmp_path / "model.safetensors").write_bytes(b"two")
    assert identify()[0].digest not in fingerprint


@pytest.mark.parametrize("own", [("custom", "mine"), ("none", None)])
def test_the_operators_own_fingerprint_stays(identify, own):
    weights, fingerprint = identify(*own)
    assert weights and fingerprint == own


def test_random_weights_have_no_digest(identify):
    assert identify(load_format="dummy") == (None, ("full", None))


def test_a_second_start_does_not_read_the_weights_again(identify, monkeypatch):
    first = identify()
    monkeypatch.delattr(digests, "_read_digest")
    assert identify() == first
