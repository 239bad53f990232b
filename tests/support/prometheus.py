"""A real Prometheus with the shipped config, board and alerts."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import yaml

from cluster.launch.processes import free_port
from tests.support.programs import program
from tests.support.real import ROOT

SHIPPED = ROOT / "deploy" / "monitoring"


def shipped_queries():
    """An alert's comes without its threshold, so that a healthy cluster gives data too."""
    panels = json.loads((SHIPPED / "grafana.json").read_text())["panels"]
    rules = yaml.safe_load((SHIPPED / "alerts.yaml").read_text())["groups"][0]["rules"]
    board = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    return board + [re.sub(r" (>|==) [\d.]+$", "", rule["expr"]) for rule in rules]


@contextmanager
def prometheus(folder, url, job=None):
    """`job` holds changes to the shipped scrape job."""
    shutil.copy(SHIPPED / "alerts.yaml", folder)
    config = (SHIPPED / "prometheus.yaml").read_text().replace("127.0.0.1:8000", url.removeprefix("http://"))
    config = yaml.safe_load(config.replace("15s", "2s"))
    config["scrape_configs"][0] |= job or {}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "view-key").write_text("view")
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--web.listen-address={address}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    server = subprocess.Popen([program("prometheus"), *flags, "--log.level=warn"], cwd=folder)

    def values(query):
        assert server.poll() is None
        with suppress(httpx.TransportError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
            assert reply.status_code != 400, reply.text
            results = reply.json()["data"]["result"] if reply.is_success else []
            return [float(each["value"][1]) for each in results if each["value"][1] != "NaN"]

    try:
        yield values
    finally:
        server.kill()
        server.wait()
