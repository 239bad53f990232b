"""A batch job's output, in OpenAI's format. It is also the record of what is done."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import DecodeError, Raw, Struct, json

from cluster.cli.batch.requests import BadLine, BatchRequest, CustomId
from cluster.errors import WarmpodError

ROW_START = b'{"id":"batch_req_'


class _Response(Struct):
    status_code: int
    request_id: str | None
    body: Raw


class _Row(Struct):
    id: str
    custom_id: CustomId | None
    response: _Response | None
    error: dict[str, Any] | None


class Answers:
    """Call `drop_errors` before the first row is added, and `close` after the last."""

    def __init__(self, path: Path) -> None:
        self.answered: dict[CustomId | None, str] = {}  # by earlier runs: each one's `BatchRequest.id`
        self.errors = 0
        self.first_error = ""
        self._path = path.resolve()
        if self._path.exists() and not self._path.is_file():
            raise WarmpodError(f"--output must be a file, and {path} is not")
        self._file = self._open_locked(self._path)
        self._is_clean = True
        for text, row in self._rows():
            if row and not row.error:
                self.answered[row.custom_id] = row.id
            self._is_clean &= bool(row and not row.error and text.endswith(b"\n"))

    def has(self, request: BatchRequest) -> bool:
        if self.answered.get(request.custom_id, request.id) != request.id:
            raise WarmpodError(
                f"{self._path} has an answer for the custom_id of line {request.line}, but to another request. "
                "Name another --output, or delete that row."
            )
        return request.custom_id in self.answered

    def drop_errors(self) -> None:
        """Their requests are tried again. A row that was cut off goes too."""
        if self._is_clean:
            return
        partial = self._path.with_name(f"{self._path.name}.partial")
        cleaned = self._open_locked(partial)
        cleaned.truncate(0)
        shutil.copymode(self._path, partial)
        cleaned.writelines(text.rstrip() + b"\n" for text, row in self._rows() if row and not row.error)
        cleaned.flush()
        os.fsync(cleaned.fileno())
        partial.replace(self._path)
        self._file.close()
        self._file = cleaned

    def add(self, request: BatchRequest, status: int, request_id: str | None, content: bytes) -> None:
        try:
            body = json.decode(content)
        except DecodeError:
            body = content.decode(errors="replace")
        error = None if status == 200 else {"code": f"http_{status}", "message": f"Line {request.line}: {_cause(body)}"}
        self._write(_Row(request.id, request.custom_id, _Response(status, request_id, Raw(json.encode(body))), error))

    def add_bad_line(self, bad: BadLine) -> None:
        error = {"code": "invalid_request", "message": f"Line {bad.line}: {bad.cause}.", "line": bad.line}
        self._write(_Row(f"batch_req_line_{bad.line}", bad.custom_id, None, error))

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _write(self, row: _Row) -> None:
        if row.error:
            self.errors += 1
            self.first_error = self.first_error or row.error["message"]
        self._file.write(json.encode(row) + b"\n")
        self._file.flush()

    def _rows(self) -> Iterator[tuple[bytes, _Row | None]]:
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            try:
                yield text, json.decode(text, type=_Row)
            except (DecodeError, UnicodeDecodeError):
                was_cut_off = not text.endswith(b"\n") and text[: len(ROW_START)] == ROW_START[: len(text)]
                if text.strip(b" \t\r\n\0") and not was_cut_off:  # a machine that lost power can leave zeros
                    message = f"Line {number} of {self._path} is not a batch's answer. Name another --output."
                    raise WarmpodError(message) from None
                yield text, None

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise WarmpodError(f"Another `warmpod batch` is writing to {self._path}") from None
        return file


def _cause(body: Any) -> str:
    try:
        return str(body["error"]["message"])
    except (LookupError, TypeError):
        return "the cluster did not answer it"
