"""Each mistake gives one message that names it, a non-zero exit, and no process left."""

import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from cluster.launch.processes import free_port
from tests.support.client import wait_for
from tests.support.real import START_S, Command


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    return tmp_path / "model"


def refusal(folder, *arguments, **environment):
    command = Command(folder, *arguments, environment={"XDG_STATE_HOME": str(folder)} | environment)
    assert command.finish() == 1
    assert "Traceback" not in command.output
    [message] = [line for line in command.output.splitlines() if line.startswith("warmpod: ")]
    return message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--pods", "0"], "pods: Input should be greater than or equal to 1"),
        (["--pods", "4000"], "Too little memory: 4000 pod(s)"),
        (["--", "--kv-cache-memory-bytes", "900T"], "Too little memory"),
        (["--", "--port", "1"], "--port cannot be passed to vLLM"),
        (["--", "-tp", "two"], "--tensor-parallel-size must be a positive whole number, not two"),
        (["--host", "0.0.0.0"], "would serve the network with no key"),
        (["--redis", "localhost"], "redis: must be a URL"),
        (["--ray", "auto"], "With --ray, also give --redis"),
    ],
)
def test_a_wrong_setting(tmp_path, model, arguments, cause):
    assert cause in refusal(tmp_path, "serve", model, "--port", free_port(), *arguments)


def test_a_missing_model(tmp_path):
    assert "/no/such/model does not exist" in refusal(tmp_path, "serve", "/no/such/model")
    assert "has no config.json" in refusal(tmp_path, "serve", tmp_path)
    assert "nobody/nothing is not a folder here" in refusal(tmp_path, "serve", "nobody/nothing", HF_HUB_OFFLINE="1")
    assert "Give a model" in refusal(tmp_path, "serve")


def test_a_busy_port(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"127.0.0.1:{port}: the port is in use" in refusal(tmp_path, "serve", model, "--port", port)


def test_too_few_devices(tmp_path, model):
    (tmp_path / "c.yaml").write_text(f"model: {model}\nport: {free_port()}\ndevice: cuda\npods: 2\nvllm_flags: -tp 2")
    message = refusal(tmp_path, "serve", "--config", "c.yaml", CUDA_VISIBLE_DEVICES="")
    assert "Too few devices: the pods need 4 GPU(s), and 0 were found" in message


def test_a_wrong_config_key(tmp_path, model):
    (tmp_path / "c.yaml").write_text(f"model: {model}\nrouter: 2")
    assert "c.yaml: unknown key `router` (did you mean `routers`?)" in refusal(tmp_path, "serve", "--config", "c.yaml")


def test_a_redis_that_refuses_us_is_named_without_its_password(tmp_path, model, redis_server):
    address = redis_server.url.partition("@")[2]
    message = refusal(tmp_path, "serve", model, "--redis", f"redis://:hunter2@{address}")
    assert f"Cannot reach Redis at {address}" in message and "hunter2" not in message


def test_status_of_a_cluster_that_is_not_there(tmp_path):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        assert f"No warmpod cluster answers at {url}" in refusal(tmp_path, "status", "--url", url)


@pytest.mark.engine
@pytest.mark.long
def test_a_wrong_vllm_flag(tmp_path, tiny_model):
    message = refusal(tmp_path, "serve", tiny_model("gdn"), "--port", free_port(), "--", "--max-modle-len", "5")
    assert "unrecognized arguments: --max-modle-len" in message


@pytest.mark.engine
@pytest.mark.long
def test_an_engine_that_dies_at_start_shows_its_own_error(tmp_path, tiny_model):
    flags = ["--kv-cache-memory-bytes", "1M"]
    message = refusal(tmp_path, "serve", tiny_model("gdn"), "--port", free_port(), "--", *flags)
    assert "did not start: ValueError" in message and "KV cache" in message


@pytest.mark.engine
@pytest.mark.long
def test_damaged_weights(tmp_path, tiny_model):
    broken = Path(shutil.copytree(tiny_model("gdn"), tmp_path / "broken"))
    (broken / "model.safetensors").write_bytes(b"not weights")
    assert "SafetensorError" in refusal(tmp_path, "serve", broken, "--port", free_port())


@pytest.mark.engine
@pytest.mark.parametrize("moment", ["Starting Ray", pytest.param("0 of 1 pods", marks=pytest.mark.long)])
def test_stopping_during_start_up_leaves_no_process(tmp_path, tiny_model, moment):
    arguments = ["serve", tiny_model("gdn"), "--port", free_port()]
    command = Command(tmp_path, *arguments, environment={"XDG_STATE_HOME": str(tmp_path)})
    wait_for(lambda: moment in command.output and len(command.processes()) > 3, START_S)
    assert command.finish(signal.SIGTERM) != 0
    assert "Traceback" not in command.output


@pytest.mark.engine
def test_an_unforeseen_error_during_start_up_is_printed_and_leaves_no_file(tmp_path, tiny_model):
    script = "from cluster.cli import main; from cluster.launch import ray_cluster as r; r.deploy = lambda *_: 1 / 0"
    script += "; from cluster.launch import local; local.MAX_TEMP_DIR_LENGTH = 24"  # no HAProxy starts here
    arguments = ["-c", f"{script}; main.main()", "serve", tiny_model("gdn"), "--port", free_port()]
    with tempfile.TemporaryDirectory(dir="/tmp") as short_folder:
        environment = {"XDG_STATE_HOME": str(tmp_path), "TMPDIR": short_folder}
        command = Command(tmp_path, *arguments, program=sys.executable, environment=environment)
        assert command.finish() == 1
        assert "ZeroDivisionError" in command.output
        assert list(Path(short_folder).glob("warmpod-*")) == []
