"""Our rules in the file that Serve writes for HAProxy. test_carrying.py and test_endpoint.py run them."""

import os
import subprocess

import pytest

from cluster.launch.proxy.haproxy_file import with_our_rules
from cluster.launch.proxy.launcher import BINARY_VARIABLE, launcher_variables, write_launcher

SERVES_FILE = """global
    stats socket /tmp/admin.sock mode 666
    maxconn 4096
    nbthread 4
    tune.bufsize 16384
defaults
    errorfile 503 /tmp/500.http
frontend http_frontend
    bind 127.0.0.1:8000
    default_backend default_backend
backend default_backend
    http-request return status 404 content-type text/plain
"""


@pytest.mark.parametrize(
    ("cores", "files", "threads", "clients", "carried"),
    [(2, 1300, 1, 200, 80), (4, 20_000, 2, 4875, 1950), (64, 524_288, 4, 32768, 32768)],
)
def test_threads_and_clients_fit_the_node(cores, files, threads, clients, carried):
    lines = {line.strip() for line in with_our_rules(SERVES_FILE, cores, files).splitlines()}
    assert {f"nbthread {threads}", f"bind 127.0.0.1:8000 maxconn {clients}"} <= lines
    assert f"acl can_carry be_conn(warmpod_carrier) lt {carried}" in lines


def test_a_launcher_that_is_written_again_does_not_start_itself(tmp_path, monkeypatch):
    monkeypatch.setenv(BINARY_VARIABLE, str(write_launcher(tmp_path)))
    assert str(tmp_path) not in write_launcher(tmp_path).read_text()


def test_ray_gets_the_launcher_unless_it_cannot_run_or_the_operator_has_named_a_program(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv(BINARY_VARIABLE, raising=False)
    assert launcher_variables(tmp_path) == {BINARY_VARIABLE: str(tmp_path / "warmpod-haproxy")}
    with monkeypatch.context() as mounted_noexec:
        mounted_noexec.setattr(os, "access", lambda path, mode: not str(path).startswith(str(tmp_path)))
        assert launcher_variables(tmp_path) == {}
    assert "the routers will relay streams" in capsys.readouterr().err
    monkeypatch.setenv(BINARY_VARIABLE, "/usr/sbin/haproxy")
    assert launcher_variables(tmp_path) == {}


def test_haproxy_gets_a_file_unchanged_that_our_rules_do_not_fit(tmp_path):
    (file := tmp_path / "haproxy.cfg").write_text("global\n")
    launcher = write_launcher(tmp_path)
    run = subprocess.run([launcher, "-v", "-f", file], capture_output=True, text=True, check=True)
    assert run.stdout.startswith("HAProxy version")
    assert "the routers will relay streams" in run.stderr
    assert file.read_text() == "global\n"
