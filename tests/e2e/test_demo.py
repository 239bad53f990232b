import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cluster.launch.janitor import MARK
from cluster.launch.preflight import check_port
from cluster.launch.processes import free_port
from tests.support.client import wait_for
from tests.support.passing import name_of
from tests.support.prompts import tokens
from tests.support.ray_nodes import existing_ray
from tests.support.real import ROOT, START_S, WARMPOD, Command, real_cluster

pytestmark = pytest.mark.engine


def check_demo(folder, program):
    demo = Command(folder, "demo", program=program, environment={"XDG_STATE_HOME": str(folder)})
    assert demo.finish() == 0, demo.output
    rows = re.findall(r"^pod-\w+ +ready +0 +([\d.]+)% +(\d+)/(\d+)", demo.output, re.MULTILINE)
    assert len(rows) == 2
    for rate, hit, query in rows:
        assert float(rate) == round(100 * int(hit) / int(query), 2) > 50


def test_the_demo_prints_a_row_with_hits_for_each_pod(tmp_path):
    check_demo(tmp_path, WARMPOD)


@pytest.mark.long
def test_the_demo_ends_well_when_process_1_has_started_it(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    namespaces = ["--pid", "--fork", "--mount-proc", "--kill-child"]
    script = f"mount --bind temporary /var/tmp && {shlex.quote(WARMPOD)} demo; exit $?"
    environment = {"TMPDIR": "/var/tmp", "XDG_STATE_HOME": str(tmp_path)}
    demo = Command(tmp_path, *namespaces, "sh", "-c", script, program="unshare", environment=environment)
    assert demo.finish() == 0, demo.output
    assert list(temporary.glob("warmpod-*")) == []


@pytest.mark.long
def test_a_killed_cluster_leaves_no_process_no_port_and_no_folder(tmp_path):
    port = free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as too_long_for_haproxy:
        environment = {"TMPDIR": too_long_for_haproxy, "XDG_STATE_HOME": str(tmp_path)}
        demo = Command(tmp_path, "demo", "--keep", "--port", port, environment=environment)
        try:
            wait_for(lambda: "Ready:" in demo.output or demo.process.poll() is not None, START_S)
            assert "Ready:" in demo.output, demo.output
            [raylet] = [process for process in demo.processes() if name_of(process) == "raylet"]
            folders = [Path(raylet.environ()[MARK]), *Path(too_long_for_haproxy).glob("warmpod-demo-*")]
            demo.process.kill()
            wait_for(lambda: not demo.processes())
        finally:
            demo.process.kill()
            demo.finish()
        check_port("127.0.0.1", port)
        assert [folder.exists() for folder in folders] == [False, False]


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_install_line_gives_a_working_demo_outside_the_checkout(tmp_path, source):
    uv = shutil.which("uv", path=f"{sys.prefix}/bin")
    if source == "wheel":
        subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        location = next(tmp_path.glob("*.whl")).as_uri()
    else:
        location = f"git+{ROOT.as_uri()}"
    [line] = [line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("uv tool install")]
    places = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin"), "SOURCE": location}
    install = Command(tmp_path, "-c", shlex.quote(uv) + line.removeprefix("uv"), program="bash", environment=places)
    assert install.finish() == 0, install.output
    check_demo(tmp_path, tmp_path / "bin" / "warmpod")
    shutil.rmtree(tmp_path / "tools")


@pytest.mark.long
def test_serve_runs_on_a_ray_cluster_that_it_did_not_start(tmp_path, tiny_model):
    with existing_ray(tmp_path, [{"num_cpus": 0}]):
        variables = json.loads((tmp_path / "ray.json").read_text())
        del variables["WARMPOD_TEST_RUN"]
        addresses = {"ray": variables["RAY_ADDRESS"], "redis": variables["WARMPOD_REDIS_URL"]}
        with real_cluster(tmp_path, tiny_model("gdn"), environment=variables, **addresses) as cluster:
            assert [cluster.complete(tokens(840, 0)).cached for _ in range(2)] == [0, 832]
