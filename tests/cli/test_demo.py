import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.prompts import tokens
from tests.support.ray_nodes import existing_ray
from tests.support.real import ROOT, WARMPOD, Command, real_cluster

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
