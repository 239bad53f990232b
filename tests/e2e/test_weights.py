from argparse import Namespace
from types import SimpleNamespace

import pytest
from starlette.datastructures import State

from cluster.pod.weights import identify_weights, mark_answers
from cluster.pool import digests

pytestmark = pytest.mark.engine


@pytest.fixture
def identify(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPOD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model.safetensors").write_bytes(b"one")

    def identify(load_format="auto"):
        unused = dict.fromkeys(["model_weights", "revision", "trust_remote_code", "multimodal_config"])
        config = SimpleNamespace(
            model_config=SimpleNamespace(model=str(tmp_path), **unused),
            load_config=SimpleNamespace(load_format=load_format, download_dir=None),
        )
        return identify_weights(config)

    return identify


def marked(weights, mode, fingerprint):
    serving = SimpleNamespace(system_fingerprint=fingerprint)
    mark_answers(SimpleNamespace(state=State({"args": Namespace(fingerprint_mode=mode), "chat": serving})), weights)
    return serving.system_fingerprint


def test_the_fingerprint_is_vllms_own_and_then_the_weights_digest(identify, tmp_path):
    old = identify()
    assert marked(old, "full", "vllm-abcdef01") == f"vllm-abcdef01-{old.digest}"
    assert identify(load_format="safetensors") == old
    (tmp_path / "model.safetensors").write_bytes(b"two")
    assert identify().digest != old.digest


@pytest.mark.parametrize(("mode", "fingerprint"), [("custom", "mine"), ("none", None)])
def test_the_operators_own_fingerprint_stays(identify, mode, fingerprint):
    assert marked(identify(), mode, fingerprint) == fingerprint


def test_random_weights_have_no_digest(identify):
    assert identify(load_format="dummy") is None


def test_a_second_start_does_not_read_the_weights_again(identify, monkeypatch):
    first = identify()
    monkeypatch.delattr(digests, "_read_digest")
    assert identify() == first
