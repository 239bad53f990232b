"""The tenants' usage by day, in one SQLite file.

Each row is a running sum that only one source adds to, and a write keeps the larger figure. So a write can be repeated,
come late, or come from a second process, and nothing counts twice.
"""

import operator
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path
from typing import NamedTuple

from cluster.errors import WarmpodError

FORMAT_VERSION = 1  # the file's `user_version`
LOCK_WAIT_S = 2
# `totals` spares status a scan of all the days.
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS sums (
    source TEXT, day TEXT, tenant TEXT, model TEXT,
    requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    PRIMARY KEY (source, tenant, model)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS sums_by_day ON sums (day);
CREATE TABLE IF NOT EXISTS totals (
    tenant TEXT, model TEXT,
    requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    PRIMARY KEY (tenant, model)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_ADD = """
ON CONFLICT ({}) DO UPDATE SET
    requests = requests + excluded.requests,
    prompt_tokens = prompt_tokens + excluded.prompt_tokens,
    cached_tokens = cached_tokens + excluded.cached_tokens,
    output_tokens = output_tokens + excluded.output_tokens
"""
ADD_TO_SUMS = "INSERT INTO sums VALUES (?, ?, ?, ?, ?, ?, ?, ?)" + _ADD.format("source, tenant, model")
ADD_TO_TOTALS = "INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?)" + _ADD.format("tenant, model")
FIND_SUM = """
SELECT day, requests, prompt_tokens, cached_tokens, output_tokens FROM sums
WHERE source = ? AND tenant = ? AND model = ?
"""
SUM_DAYS = """
SELECT day, tenant, model, sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(output_tokens) FROM sums
WHERE day BETWEEN :first AND :last AND (:tenant IS NULL OR tenant = :tenant) GROUP BY day, tenant, model
"""

Counts = tuple[int, ...]  # `USAGE_FIELDS`
NOTHING: Counts = (0, 0, 0, 0)


class RunningSum(NamedTuple):
    source: str  # all of its sums are of one day, the first that the ledger was told
    day: str
    tenant: str
    model: str
    counts: Counts


class Days(NamedTuple):
    """Both ends are included."""

    first: str
    last: str


def parse_days(first: str | None, last: str | None) -> Days:
    days = Days(_parse_day("from", first, date.min), _parse_day("to", last, date.max))
    if days.first > days.last:
        raise WarmpodError(f"`from` ({first}) is after `to` ({last}).")
    return days


def _parse_day(name: str, text: str | None, default: date) -> str:
    if text is None:
        return default.isoformat()
    if not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        raise WarmpodError(f"`{name}` must be a day such as 2026-12-31, not {text[:40]!r}.")
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError as error:
        raise WarmpodError(f"`{name}` is no day of the calendar: {text} ({error}).") from error


def add_counts(ours: Counts, more: Counts) -> Counts:
    return tuple(map(operator.add, ours, more))


def ledger_path(state_dir: str, cluster: str) -> str:
    return f"{state_dir}/{cluster}.usage.sqlite3"


class Ledger:
    """What it cannot write, it keeps in memory and includes in its answers. Reads raise `WarmpodError`."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        self._unwritten: dict[tuple[str, str, str], RunningSum] = {}
        self._has_written = False
        self._lock = threading.Lock()

    @property
    def holds_unwritten(self) -> bool:
        return bool(self._unwritten)

    def save(self, sums: list[RunningSum]) -> str | None:
        """Returns the problem, unless all that it was ever given is on disk."""
        with self._lock:
            for each in sums:
                key = each.source, each.tenant, each.model
                known = self._unwritten.get(key, each)
                self._unwritten[key] = known._replace(counts=tuple(map(max, known.counts, each.counts)))
            if self._has_written and not self._unwritten:
                return None
            try:
                self._write()
            except (OSError, sqlite3.Error) as error:
                return f"Usage cannot be written to {self._path}, and is kept in memory until it can: {error}."
            self._unwritten.clear()
            self._has_written = True
            return None

    def totals(self) -> dict[tuple[str, str], Counts]:
        """Of all days, by tenant and model."""
        with self._reading() as db:
            found = {(tenant, model): tuple(counts) for tenant, model, *counts in db.execute("SELECT * FROM totals")}
            for each in self._gains(db):
                key = each.tenant, each.model
                found[key] = add_counts(found.get(key, NOTHING), each.counts)
        return found

    def by_day(self, days: Days, tenant: str | None) -> dict[tuple[str, str, str], Counts]:
        """By day, tenant and model. Without a tenant, it has them all."""
        with self._reading() as db:
            rows = db.execute(SUM_DAYS, days._asdict() | {"tenant": tenant})
            found = {(day, name, model): tuple(counts) for day, name, model, *counts in rows}
            for each in self._gains(db):
                if days.first <= each.day <= days.last and tenant in (None, each.tenant):
                    key = each.day, each.tenant, each.model
                    found[key] = add_counts(found.get(key, NOTHING), each.counts)
        return found

    def _write(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(0o600)
        with closing(_connect(self._path)) as db:
            if not _has_tables(db):
                db.executescript(SCHEMA)
            db.execute("BEGIN IMMEDIATE")
            for each in self._gains(db):
                db.execute(ADD_TO_SUMS, (each.source, each.day, each.tenant, each.model, *each.counts))
                db.execute(ADD_TO_TOTALS, (each.tenant, each.model, *each.counts))
            db.execute("COMMIT")

    def _gains(self, db: sqlite3.Connection) -> Iterator[RunningSum]:
        """What each unwritten sum has over the file's."""
        for key, each in self._unwritten.items():
            day, *stored = db.execute(FIND_SUM, key).fetchone() or (each.day, *NOTHING)
            gain = tuple(max(ours - theirs, 0) for ours, theirs in zip(each.counts, stored, strict=True))
            if any(gain):
                yield each._replace(day=day, counts=gain)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, closing(self._open_to_read()) as db:
                db.execute("BEGIN")
                yield db
        except (OSError, sqlite3.Error) as error:
            raise WarmpodError(f"Usage cannot be read from {self._path}: {error}.") from error

    def _open_to_read(self) -> sqlite3.Connection:
        """A file that could not be made yet reads as an empty one."""
        if self._path.exists():
            db = _connect(self._path)
            if _has_tables(db):
                return db
            db.close()
        db = _connect(":memory:")
        db.executescript(SCHEMA)
        return db


def _connect(path: Path | str) -> sqlite3.Connection:
    """It keeps the default journal, since a write-ahead log does not work on a network volume."""
    return sqlite3.connect(path, timeout=LOCK_WAIT_S, isolation_level=None)


def _has_tables(db: sqlite3.Connection) -> bool:
    [version] = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise sqlite3.DatabaseError(f"its format is version {version}, and this warmpod knows {FORMAT_VERSION}")
    return bool(version)
