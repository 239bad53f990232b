"""A real Kubernetes API server on loopback. It has no nodes, so no pod ever runs."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from cluster.launch.processes import die_with_parent, free_port
from tests.support.client import wait_for
from tests.support.programs import program
from tests.support.real import ROOT

PROGRAMS = ROOT / ".tools" / "kubernetes"
PACKAGES = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"]
START_S = 180
# Each repository, and the variable that can name a clone of it on this machine.
KUBERAY = ("https://github.com/ray-project/kuberay", "WARMPOD_TEST_KUBERAY_CLONE")
PROMETHEUS_OPERATOR = ("https://github.com/prometheus-operator/prometheus-operator", "WARMPOD_TEST_PROMETHEUS_CLONE")


@cache
def upstream_files(repository, tag, *paths):
    """No package holds these projects' current CRDs, so they come from git."""
    url, variable = repository

    def git(*arguments):
        unattended = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        return subprocess.run(["git", *arguments], check=True, capture_output=True, env=unattended, timeout=120).stdout

    with tempfile.TemporaryDirectory() as folder:
        if clone := os.environ.get(variable):
            return [git("-C", clone, "show", f"{tag}:{path}").decode() for path in paths]
        try:
            git("clone", "--bare", "--depth=1", "--filter=blob:none", f"--branch={tag}", url, folder)
            return [git("-C", folder, "show", f"{tag}:{path}").decode() for path in paths]
        except (OSError, subprocess.SubprocessError):
            pytest.skip(f"git cannot fetch {tag} of {url}. Set {variable} to a clone that has this tag.")


def _programs():
    if not (PROGRAMS / "bin" / "kube-apiserver").exists():
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if not conda:
            pytest.skip("The API server comes from conda-forge, which needs micromamba, mamba or conda.")
        create = [conda, "create", "-y", "-q", "-p", PROGRAMS, "--override-channels", "-c", "conda-forge"]
        if subprocess.run([*create, *PACKAGES]).returncode:
            pytest.skip(f"{conda} could not install {', '.join(PACKAGES)} from conda-forge.")
    return PROGRAMS / "bin"


class KubeApi:
    def __init__(self, folder, processes):
        self._folder, self._processes = folder, processes
        # With a home and a config of its own, kubectl cannot reach a cluster of the user's.
        self.environment = {"PATH": f"{_programs()}:/usr/bin:/bin", "HOME": str(folder)}
        self.environment["KUBECONFIG"] = str(folder / "kubeconfig")

    def run(self, *command, text=None):
        return subprocess.run(command, input=text, env=self.environment, capture_output=True, text=True)

    def kubectl(self, *arguments, text=None):
        done = self.run("kubectl", *arguments, text=text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, document, *options):
        """Returns the finished command. An unknown field or a warning makes it fail."""
        text = document if isinstance(document, str) else json.dumps(document)
        return self.run("kubectl", "apply", "--validate=strict", "--warnings-as-errors", *options, "-f-", text=text)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def install(self, definitions):
        self.kubectl("create", "-f-", text="\n---\n".join(definitions))

        def established():
            conditions = [each.get("status", {}).get("conditions") or [] for each in self.get("crd")["items"]]
            return all(("Established", "True") in [(c["type"], c["status"]) for c in each] for each in conditions)

        wait_for(established, START_S, 0.5)

    def start(self, name, *flags):
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [name, *flags],
                env=self.environment,
                cwd=self._folder,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        self._processes.callback(process.wait)
        self._processes.callback(process.kill)
        return process


@contextmanager
def kube_api(folder):
    etcd, etcd_peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "accounts.key", "2048"], check=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    with ExitStack() as processes:
        api = KubeApi(folder, processes)
        api.start(
            "etcd",
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={etcd_peer}"),
            *(f"--initial-advertise-peer-urls={etcd_peer}", f"--initial-cluster=default={etcd_peer}"),
        )
        server = api.start(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=."),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--token-auth-file=tokens.csv"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *("--service-account-issuer=https://127.0.0.1", "--service-cluster-ip-range=10.0.0.0/24"),
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the namespaces' default accounts
        )

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            return api.run("kubectl", "get", "--raw=/readyz").returncode == 0

        wait_for(is_ready, START_S, 1)
        yield api
