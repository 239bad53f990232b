"""A real pod with an operator's own KV connector in place of the pool."""

import json

import pytest

from tests.support.client import Client
from tests.support.prompts import tokens
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

CONNECTOR = {
    "kv_connector": "StrictConnector",
    "kv_connector_module_path": "tests.support.strict_connector",
    "kv_role": "kv_both",
}


def test_a_connector_that_is_strict_about_salts_serves_tenants_apart_and_as_predicted(tmp_path, tiny_model):
    flags = ["--kv-transfer-config", json.dumps(CONNECTOR)]
    keys = {"admin_key": "admin", "tenants": {"a": "key-a", "b": "key-b"}}
    with real_cluster(tmp_path, tiny_model("gdn"), flags, pods=1, **keys) as cluster:
        assert not cluster.status()["problems"]
        hits = []
        for key, salt in [("key-a", "s"), ("key-a", "s"), ("key-b", "s"), ("key-a", "s" * 128), ("key-a", "s" * 128)]:
            cluster.settle()
            client = Client(cluster.url, key=key)
            with client.http:
                answer = client.complete(tokens(840, 0), settle=False, cache_salt=salt)
            hits.append((answer.predicted, answer.cached))
        assert hits == [(0, 0), (832, 832), (0, 0), (0, 0), (832, 832)]
