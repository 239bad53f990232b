"""Only routers and the head get the endpoint's keys."""

import os
import pickle
import subprocess
from pathlib import Path

import pytest
import yaml

from actors.environment import engine_environment
from cluster.config.devices import Profile
from cluster.config.keys import keys_out_of_environment
from cluster.config.settings import Config
from cluster.launch.manifests.node_files import HEAD_ONLY
from tests.support.kuberay_files import rendered
from tests.support.programs import program
from tests.unit.launch.test_render import FLEET, render  # noqa: F401

TENANTS = "tenants: {one: '${ONES}', two: s3cret-two}\n"
KEYS = {f"WARMPOD_{role}_KEY": f"s3cret-{role}" for role in ("API", "ADMIN", "VIEW")} | {"ONES": "s3cret-one"}


@pytest.fixture
def keys(monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)


def test_on_kubernetes_an_engine_gets_only_what_its_pod_needs():
    file = rendered(TENANTS + "tier: redis://:${STORE}@store")
    [secret] = [volume["secret"] for volume in file.templates["pod"]["spec"]["volumes"] if "secret" in volume]
    assert [item["key"] for item in secret["items"]] == ["WARMPOD_SECRET", "STORE", "HF_TOKEN"]
    assert "envFrom" not in file.container("pod") and "secretKeyRef" not in str(file.templates["pod"])
    assert {"name": "secrets", "secret": {"secretName": "warmpod-default"}} in file.templates["head"]["spec"]["volumes"]


@pytest.mark.parametrize("part", [None, "pods", "routers"])
def test_serve_hands_keys_to_routers_alone(keys, monkeypatch, part):
    from actors.app import build

    monkeypatch.setenv("WARMPOD_SECRET", "the-clusters")
    settings = {"model": "m", "device": "cpu", "redis": "redis://a", "tier": "redis://b", "part": part}
    ingress = build(settings | yaml.safe_load(TENANTS))._bound_deployment
    others = [ingress] if part == "pods" else [each._bound_deployment for each in ingress.init_args[-1]]
    assert others and not any(b"s3cret" in pickle.dumps(each.init_args) for each in others)
    assert part == "pods" or ingress.init_args[0].admin_key == "s3cret-ADMIN"


def test_an_engines_environment_holds_no_key(keys, monkeypatch):
    for name in ("WARMPOD_SECRET", "WARMPOD_TENANT_KEY_12", "WARMPOD_STORE_PASSWORD_2", "WARMPOD_REDIS_PASSWORD"):
        monkeypatch.setenv(name, "s3cret")
    monkeypatch.setenv("OPENAI_API_KEY", KEYS["WARMPOD_API_KEY"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for the weights")
    config = Config(model="m", tenants={"one": "${ONES}"}).with_secrets()
    with keys_out_of_environment(config):
        environment = engine_environment(config.groups[0], Profile([]), token=None)
    assert "s3cret" not in str(environment) and environment["AWS_SECRET_ACCESS_KEY"] == "for the weights"
    assert KEYS.items() <= os.environ.items()


def send_mounts(launch, mounts, sender, receiver):
    """As Ray's updater does, with `~` as each machine's home."""
    filters = [word for name in launch["rsync_filter"] for word in ("--filter", f"dir-merge,- {name}")]
    for remote, local in mounts.items():
        source, target = local.replace("~", str(sender)), remote.replace("~", str(receiver))
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        slash = "/" if Path(source).is_dir() else ""
        subprocess.run([program("rsync"), "-a", *filters, source + slash, target + slash], check=True)


def test_ray_up_sends_the_keys_to_the_head_and_no_further(keys, render, tmp_path):  # noqa: F811
    launch = yaml.safe_load(render(f"model: m\ntier: redis://:a-password@store\n{TENANTS}{FLEET}", "ray-up"))
    head, worker = tmp_path / "head", tmp_path / "worker"
    send_mounts(launch, launch["file_mounts"], tmp_path, head)
    send_mounts(launch, {remote: remote for remote in launch["file_mounts"]}, head, worker)
    on_head, on_worker = (set(os.listdir(home / ".warmpod/default/secrets")) for home in (head, worker))
    assert on_worker - {"HF_TOKEN", HEAD_ONLY} == {"WARMPOD_SECRET", "WARMPOD_STORE_PASSWORD"}
    assert on_head >= {*on_worker, *KEYS, "WARMPOD_TENANT_KEY_2"}
    assert not (worker / ".warmpod/default/secrets").stat().st_mode & 0o077
