"""Pod-to-pod restores for the other kinds of model."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.peered import HOST_ONLY, Peered
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = {"mamba2": [], "window": ["--block-size", "32"], "smollm": ["--dtype", "float32", "--block-size", "32"]}


def smollm_folder():
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    [folder] = {Path(hf_hub_download(SMOLLM, name)).parent for name in files}
    return str(folder)


@pytest.fixture(scope="module", params=FLAGS)
def cluster(request, tmp_path_factory, tiny_model):
    kind = request.param
    model, flags = smollm_folder() if kind == "smollm" else tiny_model(kind), [*FLAGS[kind], "--max-model-len", "2048"]
    with real_cluster(tmp_path_factory.mktemp(kind), model, flags, **HOST_ONLY) as client:
        yield client


class TestPeers(Peered):
    pass
