"""What vLLM concludes from a connector's role. test_other_release.py runs this on the other releases."""

from argparse import Namespace
from unittest import mock

import pytest
import transformers
from vllm.config import DeviceConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry

from cluster.engine.kv_role import keep_embeds_opt_in
from cluster.pod import plugin
from cluster.pod.pool_args import add_pool
from cluster.protocol.reports import HOOK_ADDRESS_VARIABLE, NO_HOOK_VARIABLE, POOL_VARIABLE, PoolSettings

try:
    from vllm.renderers.chat_utils import parse_chat_messages
except ImportError:  # vLLM 0.30
    from vllm.entrypoints.chat_utils import parse_chat_messages

CHAT = [{"role": "user", "content": [{"type": "image_embeds", "image_embeds": ""}]}]


@pytest.fixture
def pooled_vision_model(tmp_path, monkeypatch):
    """Builds the config of an engine that takes images and has our connector."""
    transformers.Gemma3Config(architectures=["Gemma3ForConditionalGeneration"]).save_pretrained(tmp_path)
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())  # a new process takes seconds
    monkeypatch.setenv(POOL_VARIABLE, "")
    unset = dict.fromkeys(["kv_transfer_config", "kv_offloading_size", "lora_modules", "default_mm_loras"])
    args = Namespace(enable_prefix_caching=True, data_parallel_size=1, **unset)
    add_pool(args, None, PoolSettings(host_bytes=1, folder=str(tmp_path)), "cpu")

    def build(**flags):
        model_config = EngineArgs(str(tmp_path), skip_tokenizer_init=True, **flags).create_model_config()
        return VllmConfig(model_config, device_config=DeviceConfig("cpu"), kv_transfer_config=args.kv_transfer_config)

    return build


@pytest.fixture
def in_a_pod(monkeypatch):
    monkeypatch.setenv(HOOK_ADDRESS_VARIABLE, "")
    monkeypatch.setenv(NO_HOOK_VARIABLE, "1")
    monkeypatch.setattr("cluster.engine.patches.current_platform", mock.Mock(is_cpu=bool))
    with mock.patch.object(VllmConfig, "_resolve_mm_embedding_inputs", VllmConfig._resolve_mm_embedding_inputs):
        plugin.register()
        yield
    keep_embeds_opt_in.cache_clear()


def test_vllm_alone_would_take_tensors_because_of_our_connector(pooled_vision_model):
    assert pooled_vision_model().model_config.multimodal_config.enable_mm_embeds


def test_a_pod_refuses_a_clients_tensors(pooled_vision_model, in_a_pod):
    config = pooled_vision_model()
    assert config.kv_transfer_config.kv_connector == "PoolConnector"
    with pytest.raises(Exception, match="--enable-mm-embeds"):
        parse_chat_messages(CHAT, config.model_config, "openai")


def test_an_operator_can_still_allow_tensors_but_not_missing_ones(pooled_vision_model, in_a_pod):
    media = pooled_vision_model(enable_mm_embeds=True).model_config.multimodal_config
    assert (media.enable_mm_embeds, media.allow_missing_mm_embeddings) == (True, False)
