"""Adds our rules to the file that Serve has just written for HAProxy. It is run with HAProxy's own arguments.

A request goes from Serve's frontend to our script, and from there through that frontend again to a router. Serve's own
ways to ask a router hold a whole body in one buffer, and cannot move a request whose pod fails.
"""

import os
import re
import resource
import shlex
import sys
from pathlib import Path

from cluster.errors import WarmpodError
from cluster.protocol.held_streams import CARRIED_ROUTES, PROXY_HEADER, PROXY_VERSION

SCRIPT = Path(__file__).with_name("carry.lua")
MOST_BODY_BYTES = 16 << 20  # a larger one goes straight to a router, which can refuse it by its length alone
# A carried stream has its client, its router, its pod, and both ends of our two sockets.
FILES_PER_STREAM, OTHER_FILES = 7, 500
CORES_PER_THREAD = 2  # threads that wait for a core cost more than they carry

LIMITS = """\
    maxconn {connections}
    nosplice
    maxpipes 1
    # These two would count the script's running time over a whole stream, and by the clock on the wall.
    tune.lua.service-timeout 0
    tune.lua.burst-timeout 0
    lua-load-per-thread {script} {folder}/ask.sock"""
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
    http-request set-log-level silent if from_script"""
CHOICE = f"""\
    acl carried_route path {" ".join(CARRIED_ROUTES)}
    acl carried_length req.hdr_val(content-length) le {MOST_BODY_BYTES}
    use_backend warmpod_carrier if METH_POST carried_route carried_length !from_script
"""


def with_carrying(config: str, cores: int, most_files: int) -> str:
    folder = Path(_find(config, r"stats socket (\S+) .*")[1]).parent
    threads = _find(config, r"nbthread (\d+)")
    config = _replace(threads, f"    nbthread {min(int(threads[1]), max(cores // CORES_PER_THREAD, 1))}")
    limit = _find(config, r"maxconn (\d+)")
    clients = min(int(limit[1]), (most_files - OTHER_FILES) // FILES_PER_STREAM)
    connections = clients * FILES_PER_STREAM // 2  # HAProxy makes room for two files a connection
    config = _replace(limit, LIMITS.format(connections=connections, script=shlex.quote(str(SCRIPT)), folder=folder))

    before, title, frontend = config.partition("frontend http_frontend\n")
    listener = _find(frontend, r"bind (\S+)")
    frontend = _replace(listener, LISTENERS.format(address=listener[1], clients=clients, folder=folder))
    first_choice = _find(frontend, r"(?:use|default)_backend .*")
    frontend = _replace(first_choice, CHOICE + first_choice[0])
    return before + CARRIER.format(folder=folder) + title + frontend


def _find(config: str, line: str) -> re.Match[str]:
    if not (found := re.search(rf"^ +{line}$", config, re.MULTILINE)):
        raise WarmpodError(f"Serve's file for HAProxy has no line like `{line}`, so the routers will relay streams")
    return found


def _replace(found: re.Match[str], lines: str) -> str:
    return found.string[: found.start()] + lines + found.string[found.end() :]


if __name__ == "__main__":
    file = Path(sys.argv[sys.argv.index("-f") + 1])  # Serve knows its processes by this path, so the file keeps it
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    file.write_text(with_carrying(file.read_text(), len(os.sched_getaffinity(0)), most_files))
