"""One run of `warmpod trace`."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from math import isclose
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from msgspec import json

from cluster.cli.tracing.answers import Answers
from cluster.cli.tracing.tracer import Tracer
from cluster.errors import WarmpodError, say
from cluster.sim.files import json_files, open_bytes
from cluster.sim.request_logs import BadLine, LoggedRequest, read_log
from cluster.sim.trace_lines import SPACING_S

PROGRESS_EVERY_S = 2
LENGTH_TOLERANCE = 0.1


def trace_logs(paths: list[Path], model: str, flags: list[str], output: Path | None) -> None:
    logs = [file for path in paths for file in json_files(path)]
    _check_files(logs, output)
    say(f"Importing vLLM, and loading the tokenizer of {model}")
    try:
        with TemporaryFile() as spool:  # a line waits there until later turns have shown its answer's length
            with redirect_stdout(sys.stderr):  # vLLM and a model's own code print
                answers = asyncio.run(_Run(Tracer(model, flags), spool).trace(logs))
            spool.seek(0)
            with _writing(output) as file:
                for line, answer_tokens in zip(spool, answers.lengths(), strict=True):
                    file.write(b'{"output_length":%d,%b' % (answer_tokens, line.removeprefix(b"{")))
    except OSError as error:
        raise WarmpodError(f"Cannot write {error.filename or 'the trace'}: {error.strerror}") from error


def _check_files(logs: list[Path], output: Path | None) -> None:
    """Before the minutes that a large log takes."""
    for log in logs:
        if not log.exists():
            raise WarmpodError(f"Cannot read {log}: there is no such file")
        if output and output.exists() and output.samefile(log):
            raise WarmpodError(f"--output would overwrite the log {log}")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise WarmpodError(f"--output must be a file in a folder that exists, not {output}")


@contextmanager
def _writing(output: Path | None) -> Iterator[IO[bytes]]:
    if output is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with open_bytes(output, "wb") as file:
        yield file


class _Run:
    def __init__(self, tracer: Tracer, spool: IO[bytes]) -> None:
        self._tracer = tracer
        self._spool = spool
        self._requests = 0
        self._prompt_tokens = 0
        self._left_out = 0
        self._miscounted = 0  # requests whose prompt has another length in the log
        self._has_clock = False
        self._reported_at = 0.0

    async def trace(self, logs: list[Path]) -> Answers:
        await self._tracer.load()
        self._reported_at = time.monotonic()
        answers = Answers(self._tracer.count_tokens)
        for log in logs:
            try:
                await self._trace_log(log, answers)
            except WarmpodError as error:  # such as a packed file that is cut short
                self._leave_out(f"the rest of {log}", str(error))
        if not self._requests:
            raise WarmpodError("The log has no request that can be traced. It needs a JSON object on each line")
        self._say_summary(answers)
        return answers

    async def _trace_log(self, log: Path, answers: Answers) -> None:
        for where, logged in read_log(log, self._leave_out):
            try:
                at_ms = self._at_ms(logged)
                lines = await self._tracer.lines(logged)
            except BadLine as error:
                self._leave_out(where, str(error))
                continue
            answers.add(logged, len(lines))
            self._requests += 1
            prompt_tokens = sum(line["input_length"] for line in lines)
            self._prompt_tokens += prompt_tokens
            if logged.prompt_tokens and not isclose(logged.prompt_tokens, prompt_tokens, rel_tol=LENGTH_TOLERANCE):
                self._miscounted += 1
            for line in lines:
                self._write({"timestamp": at_ms, "duration_ms": logged.duration_ms} | line)
            if time.monotonic() - self._reported_at > PROGRESS_EVERY_S:
                self._reported_at = time.monotonic()
                say(f"Tracing {where}")

    def _write(self, line: dict[str, object]) -> None:
        self._spool.write(json.encode({name: value for name, value in line.items() if value is not None}) + b"\n")

    def _at_ms(self, logged: LoggedRequest) -> int:
        if not self._requests:
            self._has_clock = logged.at_ms is not None
        if self._has_clock != (logged.at_ms is not None):
            raise BadLine("either it or the first request has no time, and the other has one")
        return self._requests * SPACING_S * 1000 if logged.at_ms is None else logged.at_ms

    def _leave_out(self, where: str, fault: str) -> None:
        self._left_out += 1
        printable = "".join(character if character.isprintable() else "?" for character in fault)
        say(f"Left out {where}: {printable}")

    def _say_summary(self, answers: Answers) -> None:
        traced = f"{self._requests:,} requests with {self._prompt_tokens:,} prompt tokens"
        say(f"Traced {traced}, and left out {self._left_out:,}.")
        if self._miscounted:
            say(
                f"For {self._miscounted:,} requests, the log's prompt_tokens differ by over {LENGTH_TOLERANCE:.0%}. "
                "They were served with another tokenizer or template, or the log lacks a part of them."
            )
        if not self._has_clock:
            say(f"The log has no times, so the requests are {SPACING_S} s apart. Give `simulate` your --rate.")
        if answers.found or answers.unknown:
            say(
                f"The log lacks the lengths of answers. {answers.found:,} were counted in their chats' next turns, and "
                f"{answers.unknown:,} are taken to be {answers.usual_tokens:,} tokens, or their request's limit."
            )
        if len(self._tracer.models) > 1:
            names = ", ".join(f"{name!r} as {label}" for name, label in self._tracer.models.items())
            say(f"The log has several models, which share no prefix: {names}.")
