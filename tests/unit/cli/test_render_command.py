"""What `warmpod deploy render` says beside its file."""

import yaml
from typer.testing import CliRunner

from cluster.cli.main import app

FLAG = "--no-enable-prefix-caching"


def test_a_flag_that_turns_off_routing_is_rendered_with_a_warning(tmp_path):
    (tmp_path / "c.yaml").write_text("model: m\nvllm_flags:\n  enable-prefix-caching: false")
    options = ["--config", str(tmp_path / "c.yaml"), "--target", "serve", "--allow-flag", FLAG]
    run = CliRunner().invoke(app, ["deploy", "render", *options])
    assert f"{FLAG} turns off routing by prefix" in run.stderr
    assert yaml.safe_load(run.stdout)["applications"][1]["args"]["models"][0]["vllm_flags"] == [FLAG]
