import pytest
import yaml

from cluster.config.config_file import load_config
from cluster.launch.manifests import ray_up


@pytest.mark.parametrize(
    ("devices_and_images", "pins"),
    [
        ([("910b", "a"), ("310p", "b")], "cpu-vllm-0.30"),
        ([("910b", "a"), ("cuda", "b")], "cpu"),
        ([("910b", "a"), ("cuda", None)], "auto"),
    ],
)
def test_routers_get_the_vllm_of_the_ascend_images_when_all_pods_run_in_those(
    tmp_path, monkeypatch, devices_and_images, pins
):
    monkeypatch.setenv("HOME", str(tmp_path))
    groups = [{"name": f"on-{device}", "device": device, "image": image} for device, image in devices_and_images]
    config = load_config(None, {"model": "m", "pod_groups": groups, "fleet": {"hosts": ["192.0.2.1"]}})
    [command] = yaml.safe_load(ray_up.render(config))["setup_commands"]
    assert command.split()[2] == pins
    assert pins == "auto" or (tmp_path / f".warmpod/default/kit/{pins}.txt").exists()
