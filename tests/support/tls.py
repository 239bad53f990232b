"""A certificate for loopback, and a Redis that takes TLS with it."""

import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from cluster.launch.processes import free_port
from cluster.launch.redis_server import ensure_redis, start_redis


def write_pem(folder):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    pem = folder / "test.pem"
    if not pem.exists():
        pem.write_bytes(subprocess.check_output(["openssl", *request.split()], stderr=subprocess.DEVNULL))
    return pem


@contextmanager
def tls_redis(folder):
    pem, port = write_pem(folder), free_port()
    files = [f"tls-{name}-file {pem}" for name in ("cert", "key")]
    url, server = start_redis(ensure_redis(print), folder, f"tls-port {port}", "tls-auth-clients no", *files)
    try:
        tls_url = f"{url.replace('redis:', 'rediss:').rpartition(':')[0]}:{port}?ssl_ca_certs={pem}"
        yield SimpleNamespace(url=url, tls_url=tls_url)
    finally:
        server.kill()
        server.wait()
