"""The public names, as the running code gives them, against their record in interface.yaml.

With UPDATE_INTERFACE=1, it adds new names to the record. A name leaves the record only by hand.
"""

import os
import re
import tomllib
from dataclasses import fields
from enum import EnumType
from pathlib import Path
from typing import get_args

import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from typer.testing import CliRunner

from cluster.admin.advice import Advice
from cluster.cli.main import app
from cluster.config.settings import Config
from cluster.index import leases
from cluster.pool.store.backends import open_backend
from cluster.pool.store.evictor import StoreEvictor
from cluster.router.checks.routes import OTHER_ROUTES, RENDERED_ROUTES
from tests.service.router.test_commands import FOLLOWING, take_pins
from tests.service.router.test_split import LONG, add_role
from tests.support.fake import NAMES, FakeCluster, running, settled
from tests.support.real import ROOT

RECORD = Path(__file__).with_name("interface.yaml")
KEYED_BY_DATA = {"tenants", "models", "adapters", "refused"}  # in status, the keys of these are not field names
ROUTES_WITH_AN_ID = ("/v1/models/{id}", "/v1/responses/{id}", "/v1/responses/{id}/cancel")


def read_record():
    return yaml.safe_load(RECORD.read_text())


def assert_recorded(kind, names):
    record = read_record()
    recorded = set(record.get(kind, ()))
    gone = sorted(recorded - names)
    assert not gone, f"Users rely on these {kind}. Bring them back, or give the upgrade step in CHANGELOG.md: {gone}"
    new = sorted(names - recorded)
    if new and os.environ.get("UPDATE_INTERFACE"):
        RECORD.write_text(yaml.safe_dump(record | {kind: sorted(names)}))
    else:
        assert not new, f"To record these new {kind}, run this test with UPDATE_INTERFACE=1: {new}"


def command_lines(command, line):
    yield line
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            spellings = [parameter.name.upper()]
        else:
            spellings = parameter.opts + parameter.secondary_opts
        kind = parameter.type_descriptor.annotation
        choices = list(kind) if isinstance(kind, EnumType) else []
        for spelling in spellings:
            yield f"{line} {spelling}"
            yield from (f"{line} {spelling}={choice}" for choice in choices)
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, f"{line} {name}")


def config_keys(annotation, prefix=""):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + (field.alias or name)
            yield from config_keys(field.annotation, f"{prefix}{name}.")
    for inner in get_args(annotation):
        yield from config_keys(inner, prefix)


def field_paths(value, path=()):
    if isinstance(value, list):
        for item in value:
            yield from field_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = (*path, "*" if path and path[-1] in KEYED_BY_DATA else key)
            yield ".".join(inner)
            yield from field_paths(item, inner)


def variables_in(*patterns):
    text = "\n".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    return {name.rstrip("_") for name in re.findall(r"\bWARMPOD_[A-Z_]+", text)}


@pytest.fixture
async def fleet(redis_server):
    async with FakeCluster(redis_server.url) as fleet:
        yield fleet


@pytest.fixture
async def http(fleet, tmp_path):
    """A client of a cluster with both roles, a store, a tenant, a pin and a refusal, so that no list is empty."""
    await add_role(fleet, "p", "prefill", **FOLLOWING)
    decode = await add_role(fleet, "d", "decode", **FOLLOWING)
    redis = await fleet.enter_async_context(leases.connect(fleet.redis_url))
    store = tmp_path / "store"
    await fleet.enter_async_context(running(StoreEvictor(redis, NAMES, open_backend(str(store)), 1 << 20).run()))
    (tmp_path / "d.log").write_text("a line")
    settings = {"tier": str(store), "log_dir": str(tmp_path), "admin_key": "admin", "tenants": {"one": "key"}}
    http = await fleet.add_router(pods=2, split_tokens=100, **settings)
    assert (await http.post("/v1/completions")).status_code == 401
    http.headers["authorization"] = "Bearer admin"
    await settled(http)
    take_pins(decode)
    (await http.post("/warmpod/warm?pod=d&pin=true", json={"prompt": "pinned"})).raise_for_status()

    async def generate(request):
        async with decode.generating(prompt_tokens=5):
            return await type(decode).answer(decode, request)

    decode.answer = generate
    await http.post("/v1/completions", json={"prompt": "short"}, headers={"authorization": "Bearer key"})
    await settled(http)
    return http


def test_commands_and_their_flags():
    assert_recorded("commands", set(command_lines(typer.main.get_command(app), "warmpod")))


def test_the_version_is_the_packages_and_the_changelogs():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).output == f"warmpod {version}\n"
    assert (ROOT / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {version}\n")


def test_config_keys():
    assert_recorded("config keys", set(config_keys(Config)))


def test_environment_variables():
    """One is public once the manual names it."""
    public = variables_in("README.md", "docs/**/*.md").union(read_record().get("variables", ()))
    assert_recorded("variables", public & variables_in("cluster/**/*.py", "actors/*.py", "scripts/setup"))


async def test_routes(fleet):
    http = await fleet.add_router(api_key="key")
    names = {
        f"{method} {route.path}"
        for route in fleet.routers[0]._own_routes.routes
        for method in route.methods - {"HEAD"}
        if not route.path.startswith("/dashboard/")  # the page's own files
    }
    assert (await http.post("/v1/unknown")).status_code == 404
    for path in (*RENDERED_ROUTES, *OTHER_ROUTES, *ROUTES_WITH_AN_ID):
        url = path.format(id="resp_1")
        if 401 in ((await http.get(url)).status_code, (await http.post(url)).status_code):
            names.add(path)
    assert_recorded("routes", names)


async def test_headers(http):
    split = await http.post("/v1/completions", json={"prompt": LONG})
    log = await http.get("/warmpod/pods/d/log")
    names = {f"response {name}" for name in (*split.headers, *log.headers) if name.startswith("x-warmpod-")}
    pinned = await http.post("/v1/completions", json={"prompt": "short"}, headers={"x-warmpod-pod": "p"})
    if pinned.headers["x-warmpod-pod"] == "p":
        names.add("request x-warmpod-pod")
    batch = await http.post("/v1/completions", json={"prompt": "short"}, headers={"x-warmpod-class": "batch"})
    if batch.headers["x-warmpod-class"] == "batch":
        names.add("request x-warmpod-class")
    assert_recorded("headers", names)


async def test_status_fields(http):
    names = set(field_paths((await http.get("/warmpod/status")).json()))
    names |= {f"advice.{field.name}" for field in fields(Advice)}  # a healthy cluster gets none
    assert_recorded("status fields", names)


async def test_metrics_and_their_labels(http):
    names = set()
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        for sample in family.samples:
            names.add(f"{sample.name}{{{','.join(sorted(sample.labels))}}}")
    assert_recorded("metrics", names)
