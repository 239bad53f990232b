import sys

import huggingface_hub
import pytest

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.launch.preflight import MODELSCOPE_VARIABLE, check_model, routers_hub_variables
from cluster.launch.serve_file import serve_config

NAME = "only/on-modelscope"


@pytest.fixture(autouse=True)
def _hub_without_it(tmp_path, monkeypatch):
    def download(*arguments, **options):
        raise OSError("404 Client Error.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.delenv(MODELSCOPE_VARIABLE, raising=False)
    (tmp_path / "modelscope.py").touch()
    monkeypatch.syspath_prepend(tmp_path)


def test_a_modelscope_name_passes_when_the_pods_will_ask_modelscope(monkeypatch):
    with pytest.raises(WarmpodError, match="For a name on ModelScope, set VLLM_USE_MODELSCOPE=true"):
        check_model(NAME, [], {})
    check_model(NAME, [], {MODELSCOPE_VARIABLE: "True"})
    monkeypatch.setenv(MODELSCOPE_VARIABLE, "1")
    check_model(NAME, [], {})
    with pytest.raises(WarmpodError, match="Hugging Face does not give it"):
        check_model(NAME, [], {MODELSCOPE_VARIABLE: "false"})


def test_modelscope_needs_its_package_and_excuses_no_missing_folder(monkeypatch):
    with pytest.raises(WarmpodError, match="/no/such/model does not exist"):
        check_model("/no/such/model", [], {MODELSCOPE_VARIABLE: "1"})
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(WarmpodError, match="pip install modelscope"):
        check_model(NAME, [], {MODELSCOPE_VARIABLE: "1"})


def routers_groups(**settings):
    """As the routers of a fleet get them."""
    arguments = serve_config(Config(device="cuda", **settings))["applications"][0]["args"]
    return Config(models=arguments["models"]).groups


def test_a_fleets_routers_ask_modelscope_when_all_pods_do_and_they_have_its_package(monkeypatch):
    groups = routers_groups(model=NAME, env={MODELSCOPE_VARIABLE: "1", "NCCL_DEBUG": "INFO"})
    assert groups[0].env == {MODELSCOPE_VARIABLE: "1"}  # a change to another variable must not restart the routers
    assert routers_hub_variables(groups) == {MODELSCOPE_VARIABLE: "true"}
    mixed = routers_groups(models=[{"model": NAME, "env": {MODELSCOPE_VARIABLE: "1"}}, {"model": "on/the-other"}])
    assert routers_hub_variables(mixed) == {}
    monkeypatch.setitem(sys.modules, "modelscope", None)
    assert routers_hub_variables(groups) == {}
