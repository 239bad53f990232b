"""In a fleet, the tenants are a file on the head, which a launch and a reload read."""

import pytest

from actors.head_secrets import load_on_head
from cluster.config.config_file import load_config
from cluster.errors import WarmpodError
from cluster.launch.manifests import ray_up
from cluster.launch.origin import Origin, read_again

LAUNCHED = {"model": "org/model", "tenants": {"chat": {"keys": "a key", "class": "interactive", "max_requests": 9}}}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ray_up.render(load_config(None, LAUNCHED | {"fleet": {"hosts": ["head"]}}))
    monkeypatch.setenv("WARMPOD_SECRETS_DIR", str(tmp_path / ".warmpod/default/secrets"))
    assert "WARMPOD_TENANTS\n" in (tmp_path / ".warmpod/default/head-only").read_text()
    return tmp_path / ".warmpod/default/secrets/WARMPOD_TENANTS"


def tenants():
    reread = read_again(Origin(LAUNCHED, in_fleet=True)).config.tenants
    assert load_on_head(LAUNCHED).tenants == reread
    return {name: (each.keys, each.request_class, each.max_requests) for name, each in reread.items()}


def test_a_reload_adds_changes_and_removes_tenants(file):
    assert tenants() == {"chat": (["a key"], "interactive", 9)}
    file.write_text(file.read_text().replace("interactive", "Batch") + "new: another key\n")
    assert tenants() == {"chat": (["a key"], "batch", 9), "new": (["another key"], "standard", None)}
    file.write_text("{}")
    assert tenants() == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("chat: {keys: k, clas: batch}", "did you mean `class`"),
        ("chat: {keys: k, class: urgent}", "'interactive', 'standard' or 'batch'"),
        ("chat: {class: batch}", "tenants.chat.keys: Field required"),
        ("", "or `{}` for no tenants"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(file, text, cause):
    file.write_text(text)
    with pytest.raises(WarmpodError, match="WARMPOD_TENANTS") as error:
        tenants()
    assert cause in str(error.value)
