"""Launch files. With UPDATE_EXAMPLES=1, it rewrites those in deploy/rendered."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from cluster.config.config_file import load_config
from cluster.errors import WarmpodError
from cluster.launch.manifests import kuberay, ray_up, serve
from cluster.launch.serve_file import container_of
from tests.support.kuberay_files import check_serve_config
from tests.support.real import ROOT

TARGETS = {"ray-up": ray_up.render, "kuberay": kuberay.render, "serve": serve.render}
EXAMPLES = [("hosts", "ray-up"), ("aws", "ray-up"), *(("mixed", target) for target in TARGETS)]
EXAMPLES += [("kubernetes", "kuberay")]
FLEET = "fleet: {hosts: [a, b], ssh_key: key}\n"


@pytest.fixture
def render(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STORE_PASSWORD", "hunter2")
    monkeypatch.chdir(tmp_path)

    def render(text, target):
        Path("c.yaml").write_text(text)
        return TARGETS[target](load_config(Path("c.yaml"), {}))

    return render


def example(name):
    return (ROOT / "deploy" / "examples" / f"{name}.yaml").read_text()


def head_settings(rendered):
    return json.loads(shlex.split(yaml.safe_load(rendered)["head_start_ray_commands"][0])[-1])


@pytest.mark.parametrize(("name", "target"), EXAMPLES)
def test_the_rendered_examples_are_current(render, name, target):
    rendered = re.sub(r"\b[0-9a-f]{12}\b", "DIGEST", render(example(name), target))  # of the code and the secrets
    file = ROOT / "deploy" / "rendered" / f"{name}.{target}.yaml"
    if os.environ.get("UPDATE_EXAMPLES"):
        file.write_text(rendered)
    assert file.read_text() == rendered


@pytest.mark.parametrize("name", ["hosts", "aws", "mixed"])
def test_a_ray_up_file_passes_rays_schema(render, name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(yaml.safe_load(render(example(name), "ray-up"))))


def test_a_serve_file_passes_serves_schema_and_builds(render, monkeypatch):
    check_serve_config(render(example("mixed"), "serve"), monkeypatch)


@pytest.mark.parametrize("target", TARGETS)
def test_no_secret_is_written_into_a_launch_file(render, monkeypatch, target):
    monkeypatch.setenv("HF_TOKEN", "s3cret-1")
    text = "model: m\napi_key: s3cret-2\nadmin_key: s3cret-3\nredis: rediss://u:s3cret-4@a\n"
    text += "tier: redis://:s3cret-5@b,redis://:s3cret-8@c\n"
    text += "tenants: {one: s3cret-7}\n"
    rendered = render(text + "fleet: {hosts: [a], index_url: 'https://u:s3cret-6@index/simple'}", target)
    assert "s3cret" not in rendered and "rediss://u:${WARMPOD_REDIS_PASSWORD}@a" in rendered
    if target == "ray-up":
        files = list(Path(".warmpod/default/secrets").iterdir())
        assert sum("s3cret" in file.read_text() for file in files) == 8
        assert not any(file.stat().st_mode & 0o077 or file.read_text() in rendered for file in files)


@pytest.mark.parametrize(
    ("text", "target", "cause"),
    [
        ("", "ray-up", "needs either `hosts`"),
        ("fleet: {hosts: [a, b]}", "ray-up", "fleet.ssh_key"),
        ("fleet: {hosts: ['a; reboot']}", "ray-up", "fleet.hosts.0"),
        ("fleet: {hots: [a]}", "ray-up", "did you mean `hosts`"),
        ("fleet: {aws: {region: r}}", "ray-up", "need an `instance_type`"),
        (FLEET + "host: 127.0.0.1", "ray-up", "leave it out"),
        ("vllm_flags: --hf-token x", "serve", "set HF_TOKEN"),
        ("env: {HF_TOKEN: x}", "kuberay", "would be written"),
        ("device: 310p\nvllm_flags: --dtype bfloat16", "kuberay", "computes in float16"),
    ],
)
def test_a_mistake_is_named(render, text, target, cause):
    with pytest.raises(WarmpodError, match=re.escape(cause)):
        render(f"model: m\n{text}", target)


def test_a_change_touches_only_the_applications_that_read_it(render):
    def applications(old="", new=""):
        rendered = yaml.safe_load(render(example("mixed").replace(old, new), "serve"))
        return {application["name"]: application["args"] for application in rendered["applications"]}

    def restarted(old, new):
        before = applications()
        return [name for name, args in applications(old, new).items() if args != before[name]]

    assert restarted("65536", "32768") == ["warmpod-mixed-npu-910b"]
    assert restarted("pods: 8", "pods: 6") == ["warmpod-mixed"]  # the routers, which know how many to expect
    assert restarted("support=", "help=") == ["warmpod-mixed-small"]


def test_local_files_are_sent_and_a_change_to_one_is_a_new_revision(render):
    Path("my model").mkdir()
    Path("my model/model.safetensors").write_text("one")
    Path("t.jinja").write_text("one")
    text = FLEET + "model: my model\nvllm_flags: [--chat-template, t.jinja, --x, \"$(reboot) 'a'\"]"
    first = render(text, "ray-up")
    [model], mounts = head_settings(first)["models"], yaml.safe_load(first)["file_mounts"]
    flags = model["vllm_flags"]
    assert [Path(mounts[remote]).name for remote in (model["model"], flags[1])] == ["my model", "t.jinja"]
    assert flags[2:] == ["--x", "$(reboot) 'a'", "--served-model-name", "my model"]
    assert render(text, "ray-up") == first
    Path("t.jinja").write_text("another")
    assert head_settings(render(text, "ray-up"))["models"][0]["pod_groups"] != model["pod_groups"]


def test_the_wheel_that_is_sent_is_whole_and_rendering_loads_no_vllm(render):
    Path("c.yaml").write_text(FLEET + "model: m")
    command = ["deploy", "render", "--config", "c.yaml", "--target", "ray-up"]
    script = "import sys, cluster.cli.main as m; m.app(standalone_mode=False); assert 'vllm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *command], check=True, capture_output=True)
    [wheel] = Path(".warmpod/default/kit").glob("*.whl")
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "pip", "install", "-q", "--no-cache", "--no-deps", "--target", "site", wheel], check=True)
    assert Path("site/bin/warmpod").exists()
    assert {"cluster/launch/setup.sh", "cluster/launch/requirements/gpu.txt"} <= set(zipfile.ZipFile(wheel).namelist())


def test_the_same_code_gives_the_same_wheel_whatever_the_time_zone_and_umask(tmp_path):
    script = "import os, sys, pathlib, cluster.launch.manifests.node_files as k; os.umask(int(sys.argv[1], 8)); "
    script += "k.write_wheel(pathlib.Path(sys.argv[2]))"
    for umask, zone in (("022", "UTC0"), ("077", "JST-9")):
        (tmp_path / umask).mkdir()
        subprocess.run(
            [sys.executable, "-c", script, umask, tmp_path / umask], check=True, env=os.environ | {"TZ": zone}
        )
    first, second = (wheel.read_bytes() for wheel in tmp_path.glob("*/*.whl"))
    assert first == second


def test_a_pod_with_an_image_gets_its_devices_and_files_in_its_container():
    config = load_config(ROOT / "deploy/examples/mixed.yaml", {})
    npu, adapted = (container_of(config, config.groups[place])["runtime_env"]["container"] for place in (2, 3))
    assert npu["image"] == "warmpod:310p" and "--volume=/usr/local/dcmi:/usr/local/dcmi:ro" in npu["run_options"]
    assert "--volume=/data/adapters/support:/data/adapters/support" in adapted["run_options"]


def test_peer_restore_reaches_a_fleets_pods(render):
    applications = yaml.safe_load(render("model: m\npeer_restore: false\n", "serve"))["applications"]
    assert [each["args"]["peer_restore"] for each in applications if each["args"]["part"] == "pods"] == [False]
