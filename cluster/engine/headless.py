"""What a pod's process does on each node but the first: it runs workers, as `vllm serve --headless` does.

In a data-parallel pod, it runs the engine cores of this node's ranks too.
"""

import os
from argparse import Namespace
from typing import NoReturn

from vllm.entrypoints.cli.serve import run_headless

from cluster.protocol.heartbeat import HEARTBEAT_VARIABLE


def run_workers(args: Namespace) -> NoReturn:
    args.api_server_count = 0
    del os.environ[
        HEARTBEAT_VARIABLE
    ]  # no server here says how far it has read, so an engine would wait for it in vain
    run_headless(args)  # it returns when a worker or an engine core has died
    os._exit(1)
