"""Saves a CPU engine's core from importing vLLM again, which takes as long as the rest of its start.

vLLM spawns the core, since a process with threads cannot be forked. So we fork a spare before there are any, and give
it the work of the first spawn (multiprocessing/popen_spawn_posix.py).
"""

import fcntl
import multiprocessing.util
import os
import pickle
import socket
import sys
from collections.abc import Collection, Sequence
from typing import NoReturn

from cluster.config.patching import replace_name

SPAWN_FLAG = "--multiprocessing-fork"  # it follows the code that a spawned interpreter is to run
MAX_FILES = 250  # in one message; Linux takes 253


def fork_spare(not_for_spare: Collection[int]) -> None:
    """Call it from a program's top level, once vLLM is imported and before it has run anything."""
    ours, theirs = socket.socketpair()
    preloaded = os.environ.get("LD_PRELOAD", "")
    if not (spare := os.fork()):
        ours.close()
        for file in not_for_spare:
            os.close(file)
        _wait_for_work(theirs)
    theirs.close()

    def spawn_in_spare(program: bytes, arguments: Sequence[str], files: Sequence[int]) -> int:
        if arguments[-1] != SPAWN_FLAG:
            return int(spawn(program, arguments, files))
        multiprocessing.util.spawnv_passfds = spawn
        with ours:
            # Some builds bring a faster allocator, which only a new program can take (platforms/cpu.py).
            if "tcmalloc" in os.environ.get("LD_PRELOAD", "") and "tcmalloc" not in preloaded:
                return int(spawn(program, arguments, files))
            socket.send_fds(ours, [b"\0"], files)
            ours.sendall(pickle.dumps((arguments[-2], files, dict(os.environ))))
        return spare

    spawn = replace_name(multiprocessing.util, "spawnv_passfds", spawn_in_spare)


def _wait_for_work(parent: socket.socket) -> NoReturn:
    with parent, parent.makefile("rb") as orders:
        has_work, received, _, _ = socket.recv_fds(parent, 1, MAX_FILES)
        if not has_work:
            os._exit(0)
        code, numbers, environment = pickle.load(orders)
    # Only what differs, since setproctitle finds a process's title by the first of its original variables.
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())
    _renumber(received, numbers)
    sys.argv = ["-c", SPAWN_FLAG]
    exec(code, {})
    sys.exit(1)  # not reached, since that code ends the process


def _renumber(received: list[int], numbers: Sequence[int]) -> None:
    """The work names its files by their numbers in the parent."""
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(*numbers, *received) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
