"""Ray and Serve are real, and the nodes only declare their devices. A script stands in for each engine."""

import json
import sys

import pytest

from tests.support.client import wait_for
from tests.support.ray_nodes import existing_ray
from tests.support.real import START_S

pytestmark = pytest.mark.long

STAND_IN = f"""#!{sys.executable}
import json, os, pathlib, socket, sys
spec = json.loads(pathlib.Path(os.environ["WARMPOD_SPEC"]).read_text())
with open(f"{{os.environ['LAUNCHES']}}/{{spec['info']['id']}}.json", "w") as file:
    json.dump({{"spec": spec, "environment": dict(os.environ)}}, file)
listener = socket.create_server((spec["info"]["node"], int(sys.argv[sys.argv.index("--port") + 1])))
while connection := listener.accept()[0]:
    connection.recv(9999)
    connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
    connection.close()
"""
VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "910b": "ASCEND_RT_VISIBLE_DEVICES", "310p": "ASCEND_RT_VISIBLE_DEVICES"}


def test_each_pod_lands_on_its_node_with_its_devices_and_flags(tmp_path):
    (launches := tmp_path / "launches").mkdir()
    (tmp_path / "python").write_text(STAND_IN)
    (tmp_path / "python").chmod(0o755)
    devices = {"cpu": {}, "cuda": {"num_gpus": 4}, "910b": {"resources": {"NPU": 2}}, "310p": {"resources": {"NPU": 4}}}
    nodes = [
        {"num_cpus": 0, "labels": {"warmpod/device": name}, "env_vars": {"NODE": name}} | declared
        for name, declared in devices.items()
    ]
    groups = [
        {"name": "gpu", "device": "cuda", "pods": 2, "vllm_flags": "-tp 2"},
        {"name": "large", "device": "910b", "pods": 2},
        {"name": "small", "device": "310p", "pods": 1, "vllm_flags": "-tp 2"},
    ]
    with existing_ray(tmp_path, nodes, {"WARMPOD_PYTHON": str(tmp_path / "python"), "LAUNCHES": str(launches)}) as ray:
        ray.deploy(model="org/model", pod_groups=groups, tier="host")
        wait_for(lambda: sum(bool(file.stat().st_size) for file in launches.iterdir()) == 5, START_S, 0.5)
        launched = [json.loads(file.read_text()) for file in sorted(launches.iterdir())]
    seen = {device: [] for device in VISIBLE}
    for spec, environment in ((each["spec"], each["environment"]) for each in launched):
        device = spec["info"]["device"]
        assert environment["NODE"] == device
        seen[device].append(sorted(environment[VISIBLE[device]].split(",")))
        assert ("float16" in spec["flags"]) == (not spec["fine_unit"]) == (device == "310p")
        assert ("mp" in spec["flags"]) == (device != "910b")
    assert sorted(seen["910b"]) == [["0"], ["1"]]
    assert sorted(seen["cuda"][0] + seen["cuda"][1]) == ["0", "1", "2", "3"] and list(map(len, seen["310p"])) == [2]
