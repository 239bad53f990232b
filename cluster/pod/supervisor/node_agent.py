"""Runs a pod's workers on one of its further nodes. The pod's first node calls it, and may repeat any call."""

import asyncio
import subprocess
import tempfile
from pathlib import Path

from msgspec import Struct

from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.child import give_way, has_stopped_process, kill_group, start_child
from cluster.pod.supervisor.pod_log import PodLog
from cluster.protocol.heartbeat import HEARTBEAT_VARIABLE
from cluster.protocol.reports import PIN_PROBLEM_FILE, RANK_FILE

QUIET_S = 1.0
POLL_S = 0.05


class FollowerNews(Struct, kw_only=True):
    log: bytes  # whole lines, until the process has ended
    log_offset: int  # of the byte after those
    log_problem: str | None
    files: dict[str, bytes]  # what its workers have left for the scheduler, by path within the pod's folder
    pid: int
    exit_code: int | None
    stopped: bool  # one of its processes
    leaving: bool  # its node is about to be taken away


class Follower:
    def __init__(self, environment: dict[str, str], log_dir: Path) -> None:
        self._environment = environment
        self._log_dir = log_dir
        self._process: subprocess.Popen[bytes] | None = None
        self._log: PodLog | None = None
        self.leaving = False

    async def launch(self, spec: PodSpec) -> None:
        self._end()
        self._log = self._log or PodLog(self._log_dir / f"{spec.info.id}.node{spec.node_rank}.log")
        self._log.forget()  # the pod's own log has the lines of an earlier try
        self._folder = tempfile.TemporaryDirectory(prefix="pod-", dir=self._environment.get("VLLM_RPC_BASE_PATH"))
        own_files = {"VLLM_RPC_BASE_PATH": self._folder.name, HEARTBEAT_VARIABLE: f"{self._folder.name}/heartbeat"}
        self._process = start_child(spec, self._environment | own_files, self._log.pipe_path)
        self._must_give_way = spec.info.device == "cpu"

    async def news(self, log_offset: int, known_files: list[str], serving: bool) -> FollowerNews:
        """Answers as soon as the process ends, and otherwise after a second."""
        assert self._process
        if serving and self._must_give_way:
            self._must_give_way = False
            give_way(self._process.pid)
        for _ in range(int(QUIET_S / POLL_S)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(POLL_S)
        return self._read(log_offset, known_files)

    async def stop(self, log_offset: int) -> FollowerNews:
        """Its last news. That has an exit code only if the process had ended by itself."""
        news = self._read(log_offset, known_files=[])
        self._end()
        return news

    def _end(self) -> None:
        if self._process:
            kill_group(self._process.pid)
            self._folder.cleanup()

    def _read(self, log_offset: int, known_files: list[str]) -> FollowerNews:
        assert self._process and self._log
        exit_code = self._process.poll()
        self._log.retry()
        log_offset, log = self._log.recent(log_offset)
        if exit_code is None:
            log = log[: log.rfind(b"\n") + 1]
        folder = Path(self._folder.name)
        paths = [*folder.rglob(RANK_FILE.format("*")), *folder.rglob(PIN_PROBLEM_FILE)]
        by_name = {str(path.relative_to(folder)): path for path in paths}
        return FollowerNews(
            log=log,
            log_offset=log_offset + len(log),
            log_problem=self._log.problem,
            files={name: path.read_bytes() for name, path in by_name.items() if name not in known_files},
            pid=self._process.pid,
            exit_code=exit_code,
            stopped=has_stopped_process(self._process.pid),
            leaving=self.leaving,
        )
