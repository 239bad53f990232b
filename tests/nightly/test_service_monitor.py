"""The ServiceMonitor's scrape, on a real Prometheus. The test stands in for its operator and for pod discovery."""

import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.support.client import wait_for
from tests.support.kuberay_files import rendered
from tests.support.prometheus import prometheus

pytestmark = pytest.mark.long


class Router(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write(b'warmpod_pod_scraped{pod="engine"} 1\n')


def as_relabel_config(relabeling):
    config = {re.sub("[A-Z]", r"_\g<0>", field).lower(): value for field, value in relabeling.items()}
    if "replacement" in config:  # here the Service has no name in DNS, so the namespace holds its whole address
        config["replacement"] = config["replacement"].replace("warmpod-default.$1.svc", "$1")
    return config


def discovered(router):
    """With the labels that generateServiceMonitorConfig gives each of a Service's pods."""
    labels = {"__meta_kubernetes_namespace": "127.0.0.1", "pod": f"routers-{router}", "container": "ray"}
    return {"targets": [f"127.0.0.1:{router}"], "labels": labels}


def test_two_routers_are_scraped_as_one_and_the_pod_label_stays_ours(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Router) as endpoint:
        Thread(target=endpoint.serve_forever, daemon=True).start()
        file = rendered(f"port: {endpoint.server_port}", "{service_monitor: true}")
        [scrape] = file.of_kind("ServiceMonitor")[0]["spec"]["endpoints"]
        job = {
            "honor_labels": scrape["honorLabels"],
            "relabel_configs": list(map(as_relabel_config, scrape["relabelings"])),
            "static_configs": [discovered(1), discovered(2)],
        }
        with prometheus(tmp_path, f"http://127.0.0.1:{endpoint.server_port}", job) as values:
            wait_for(lambda: max(values("count_over_time(up[5m])") or [0]) >= 3, 120, 0.5)
            assert values("up") == [1]
            assert values('warmpod_pod_scraped{pod="engine", exported_pod=""}') == [1]
        endpoint.shutdown()
