"""Our rules in the file that Serve writes for HAProxy. tests/router/test_carrying.py runs them."""

import subprocess

import pytest

from cluster.launch.proxy.haproxy_file import with_carrying
from cluster.launch.proxy.launcher import BINARY_VARIABLE, write_launcher

SERVES_FILE = """global
    stats socket /tmp/admin.sock mode 666
    maxconn 4096
    nbthread 4
frontend http_frontend
    bind 127.0.0.1:8000
    default_backend default_backend
"""


@pytest.mark.parametrize(("cores", "files", "threads", "clients"), [(2, 1200, 1, 100), (64, 524288, 4, 4096)])
def test_threads_and_clients_fit_the_node_within_serves_own_settings(cores, files, threads, clients):
    lines = [line.strip() for line in with_carrying(SERVES_FILE, cores, files).splitlines()]
    assert {f"nbthread {threads}", f"bind 127.0.0.1:8000 maxconn {clients}"} <= set(lines)


def test_haproxy_gets_a_file_unchanged_that_our_rules_do_not_fit(tmp_path):
    (file := tmp_path / "haproxy.cfg").write_text("global\n")
    launcher = write_launcher(tmp_path)[BINARY_VARIABLE]
    run = subprocess.run([launcher, "-v", "-f", file], capture_output=True, text=True, check=True)
    assert run.stdout.startswith("HAProxy version")
    assert "the routers will relay streams" in run.stderr
    assert file.read_text() == "global\n"
