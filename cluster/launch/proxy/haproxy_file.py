"""Adds our rules to the file that Serve has just written for HAProxy. It is run with HAProxy's own arguments.

A request goes from Serve's frontend to our script, and from there through that frontend again to a router. Serve's own
ways to ask a router hold a whole body in one buffer, and cannot move a request whose pod fails.
"""

import json
import os
import re
import resource
import shlex
import sys
from pathlib import Path

from cluster.errors import WarmpodError
from cluster.protocol.stream_handoff import CARRIED_ROUTES, PROXY_HEADER, PROXY_VERSION

CARRY_SCRIPT = shlex.quote(str(Path(__file__).with_name("carry.lua")))
REFUSE_SCRIPT = shlex.quote(str(Path(__file__).with_name("refuse.lua")))
MAX_BODY_BYTES = 16 << 20  # a larger one goes straight to a router, which can refuse it by its length alone
MAX_HEADER_BYTES = 64 << 10
# HAProxy 2.8 answers a head that it cannot parse or hold with a fixed HTML page (h1_send_error in mux_h1.c). So it can
# hold more than the limit, and a rule refuses the excess.
BUFFER_BYTES = 2 * MAX_HEADER_BYTES
MAX_HEADER_LINES = 1024
CORES_PER_THREAD = 2  # threads that wait for a core cost more than they carry

CLIENTS_VARIABLE = "RAY_SERVE_HAPROXY_MAXCONN"
MAX_CLIENTS = 32768  # at one full buffer each, unfinished headers can take 4 GiB
FILES_PER_CLIENT = 2  # its own connection, and one to a router
FILES_PER_CARRIED = 5  # and for a carried stream, one to its pod and both ends of our two sockets
OTHER_FILES = 500
HEADERS_S = 5
KEEP_ALIVE_S = 900  # longer than load balancers keep an idle connection, so that they close it first


def _error(status: int, message: str, kind: str) -> str:
    """In a form that the clients of both OpenAI's and Anthropic's API can read."""
    body = {"type": "error", "error": {"message": message, "type": kind, "param": None, "code": status}}
    return f"status {status} content-type application/json string '{json.dumps(body)}'"


NO_ROUTER = _error(503, "No router is ready. Try again shortly.", "api_error") + " hdr retry-after 2"
NO_BODY = _error(400, "This request takes no body.", "invalid_request_error")
LARGE_HEADERS = _error(431, "The headers are larger than the limit of 64 KiB.", "invalid_request_error")
# In place of HAProxy's HTML pages, and of Serve's plain 500.
OWN_ERRORS = [
    _error(400, "The request is not valid HTTP, or it broke off.", "invalid_request_error"),
    _error(408, "The rest of the request did not come in time.", "invalid_request_error"),
    _error(500, "The proxy failed.", "api_error"),
    _error(502, "The router failed before it answered. Try again.", "api_error"),
    NO_ROUTER,
    _error(504, "The router did not answer in time.", "api_error"),
]
BUFFERS = f"""\
    tune.bufsize {BUFFER_BYTES}
    tune.http.maxhdr {MAX_HEADER_LINES}
    # A thread keeps as many free buffers at hand as it would of the default size.
    tune.memory.hot-size {32 * BUFFER_BYTES}"""
LIMITS = """\
    maxconn {connections}
    nosplice
    maxpipes 1
    # These two would count the script's running time over a whole stream, and by the clock on the wall.
    tune.lua.service-timeout 0
    tune.lua.burst-timeout 0
    lua-load-per-thread {carry} {folder}/ask.sock
    lua-load-per-thread {refuse}"""
# As a service of the frontend itself, the script would not learn of a client that leaves before its answer begins.
CARRIER = """\
backend warmpod_carrier
    option http-server-close
    server script unix@{folder}/lua.sock
listen warmpod_script
    mode tcp
    no log
    bind unix@{folder}/lua.sock mode 600
    timeout client 24h
    timeout server-fin 1ms
    tcp-request content use-service lua.warmpod_carry
"""
LISTENERS = f"""\
    bind {{address}} maxconn {{clients}}
    bind unix@{{folder}}/ask.sock mode 600 name warmpod
    acl from_script so_name warmpod
    http-request del-header {PROXY_HEADER}
    http-request set-header {PROXY_HEADER} {PROXY_VERSION} if from_script
    http-request set-log-level silent if from_script
"""
# Only routers know the keys. So these rules bound how long any connection keeps its place, unless it is being served.
IDLE_CLIENTS = f"""\
    timeout http-request {HEADERS_S}s
    option http-ignore-probes
    timeout http-keep-alive {KEEP_ALIVE_S}s
    acl half_full dst_conn gt {{half_of_clients}}
    acl no_key status 401
    http-after-response set-header connection close if no_key || half_full
    # HTTP/2 would ignore that header.
    option disable-h2-upgrade
"""
HEADER_LIMIT = f"""\
    http-request deny {LARGE_HEADERS} if !from_script {{ req.hdrs,length gt {MAX_HEADER_BYTES} }}
"""
UNWANTED_BODIES = f"""\
    acl has_body req.hdr_val(content-length) gt 0
    acl has_body req.hdr(transfer-encoding) -m found
    # These can succeed with no key, and before their body has come.
    acl takes_no_body method GET HEAD OPTIONS
    acl takes_no_body path,url_dec -m beg /-/
    http-request deny {NO_BODY} if has_body takes_no_body
    # Any other request with no key gets one of these refusals, or an error of Serve's that is not JSON.
    http-request set-var(txn.has_body) bool(true) if has_body !from_script
    http-request set-var(txn.body_bytes) req.hdr_val(content-length)
    acl had_body var(txn.has_body) -m bool
    acl refusal status 401 404 405 503
    acl failure status ge 300
    acl json res.hdr(content-type) -m beg application/json
    acl from_pod res.hdr(x-warmpod-pod) -m found
    acl refused var(txn.refused) -m bool
    http-response set-var(txn.refused) bool(true) if had_body !from_pod refusal || had_body !from_pod failure !json
    # A POST to /ping succeeds with no key, so its connection is closed like a refused one.
    acl ping var(txn.ping) -m bool
    http-request set-var(txn.ping) bool(true) if {{ path,url_dec -m str /ping }}
    http-response set-var(txn.refused) bool(true) if had_body ping
    http-response wait-for-body time {HEADERS_S}s if refused
    http-response lua.warmpod_refuse if refused"""
CHOICE = f"""\
    acl carried_route path {" ".join(f"{route} {route}/" for route in CARRIED_ROUTES)}
    acl carried_length req.hdr_val(content-length) le {MAX_BODY_BYTES}
    acl can_carry be_conn(warmpod_carrier) lt {{carried}}
    use_backend warmpod_carrier if METH_POST carried_route carried_length can_carry !from_script
"""


def with_our_rules(config: str, cores: int, max_files: int, max_clients: int = MAX_CLIENTS) -> str:
    folder = Path(_find(config, r"stats socket (\S+) .*")[1]).parent
    threads = _find(config, r"nbthread (\d+)")
    config = _replace(threads, f"    nbthread {min(int(threads[1]), max(cores // CORES_PER_THREAD, 1))}")
    clients, carried = share_files(max_files, max_clients)
    connections = (clients * FILES_PER_CLIENT + carried * FILES_PER_CARRIED) // 2  # HAProxy counts two files for each
    limits = LIMITS.format(connections=connections, carry=CARRY_SCRIPT, refuse=REFUSE_SCRIPT, folder=folder)
    config = _replace(_find(config, r"maxconn \d+"), limits)
    config = _replace(_find(config, r"tune.bufsize \d+"), BUFFERS)
    own_errors = "\n".join(f"    http-error {error}" for error in OWN_ERRORS)
    config = _replace(_find(config, r"errorfile .*(?:\n +errorfile .*)*"), own_errors)
    # Serve would answer 404 when it has no route.
    config = _replace(_find(config, r"http-request return status 404 .*"), f"    http-request return {NO_ROUTER}")

    before, title, frontend = config.partition("frontend http_frontend\n")
    listener = _find(frontend, r"bind (\S+)")
    listeners = LISTENERS.format(address=listener[1], clients=clients, folder=folder)
    idle_clients = IDLE_CLIENTS.format(half_of_clients=clients // 2)
    frontend = _replace(listener, listeners + idle_clients + HEADER_LIMIT + UNWANTED_BODIES)
    first_choice = _find(frontend, r"(?:use|default)_backend .*")
    frontend = _replace(first_choice, CHOICE.format(carried=carried) + first_choice[0])
    return before + CARRIER.format(folder=folder) + title + frontend


def share_files(max_files: int, max_clients: int) -> tuple[int, int]:
    """Returns how many clients fit, and for how many of them a stream can be carried. Clients get half at most."""
    files = max_files - OTHER_FILES
    clients = min(max_clients, files // 2 // FILES_PER_CLIENT)
    carried = min(clients, (files - clients * FILES_PER_CLIENT) // FILES_PER_CARRIED)
    return clients, carried


def _find(config: str, line: str) -> re.Match[str]:
    if not (found := re.search(rf"^ +{line}$", config, re.MULTILINE)):
        raise WarmpodError(f"Serve's file for HAProxy has no line like `{line}`, so the routers will relay streams")
    return found


def _replace(found: re.Match[str], lines: str) -> str:
    return found.string[: found.start()] + lines + found.string[found.end() :]


if __name__ == "__main__":
    file = Path(sys.argv[sys.argv.index("-f") + 1])  # Serve knows its processes by this path, so the file keeps it
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    max_clients = int(os.environ.get(CLIENTS_VARIABLE, MAX_CLIENTS))
    file.write_text(with_our_rules(file.read_text(), len(os.sched_getaffinity(0)), max_files, max_clients))
