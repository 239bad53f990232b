import resource
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.errors import WarmpodError
from cluster.router.records.ledger import Ledger, RunningSum, parse_days

ALL_DAYS = parse_days(None, None)


def running_sum(source, requests, day="2026-12-01", tenant="one"):
    return RunningSum(source, day, tenant, "chat", (requests, 10 * requests, 5 * requests, 2 * requests))


def requests_by_day(ledger, days=ALL_DAYS, tenant=None):
    return {(day, name): counts[0] for (day, name, _), counts in ledger.by_day(days, tenant).items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "usage.sqlite3"


@contextmanager
def full_disk():
    """No file of this process can be written past its first byte."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 9), st.booleans()), min_size=1, max_size=6))
def test_writes_count_once_in_any_order_with_any_repeats_and_restarts(tmp_path_factory, writes):
    path = str(tmp_path_factory.mktemp("ledger") / "usage")
    ledger, latest = Ledger(path), {}
    for source, requests, restarts in writes:
        ledger = Ledger(path) if restarts else ledger
        assert ledger.save([running_sum(source, requests)]) is None
        latest[source] = max(requests, latest.get(source, 0))
    wanted = running_sum("", sum(latest.values())).counts
    assert Ledger(path).totals() == {("one", "chat"): wanted}
    assert Ledger(path).by_day(ALL_DAYS, None) == {("2026-12-01", "one", "chat"): wanted}


def test_two_ledgers_can_share_a_file(path):
    def count_to_20(source):
        ledger = Ledger(str(path))
        for requests in range(1, 21):
            while ledger.save([running_sum(source, requests), running_sum("both", requests)]):
                pass

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(count_to_20, "ab"))
    assert Ledger(str(path)).totals()["one", "chat"][0] == 60


@pytest.mark.parametrize("is_written", [True, False])
def test_days_include_both_ends_and_a_tenant_gets_its_own(path, is_written):
    if not is_written:
        path.parent.touch()
    ledger = Ledger(str(path))
    ledger.save([running_sum(f"{day}", day, f"2026-12-0{day}") for day in (1, 2, 3, 4)])
    ledger.save([running_sum("2", 7, "2026-12-02", "two")])
    days = parse_days("2026-12-02", "2026-12-03")
    assert requests_by_day(ledger, days, "one") == {("2026-12-02", "one"): 2, ("2026-12-03", "one"): 3}
    assert requests_by_day(ledger, parse_days(None, "2026-12-02"), "two") == {("2026-12-02", "two"): 7}
    assert len(requests_by_day(ledger)) == 5


def test_a_source_keeps_its_first_day(path):
    for day, requests in (("2026-12-01", 3), ("2026-12-02", 4)):
        Ledger(str(path)).save([running_sum("redis", requests, day)])
    assert requests_by_day(Ledger(str(path))) == {("2026-12-01", "one"): 4}


@pytest.mark.parametrize("stored", [0, 2])
def test_with_a_full_disk_answers_are_whole_and_all_is_written_once_there_is_room(path, stored):
    ledger = Ledger(str(path))
    if stored:
        ledger.save([running_sum("a", stored)])
    with full_disk():
        problem = ledger.save([running_sum("a", 5), running_sum("b", 1)])
        found = ledger.totals()["one", "chat"][0], requests_by_day(ledger)
    assert str(path) in problem and found == (6, {("2026-12-01", "one"): 6})
    assert ledger.save([]) is None
    assert Ledger(str(path)).totals()["one", "chat"][0] == 6


def test_only_its_owner_can_read_the_file(path):
    Ledger(str(path)).save([])
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("fault", "words"), [("later", "format is version 2"), ("damaged", "not a database")])
def test_a_file_that_is_not_understood_is_named_and_left_as_it_is(path, fault, words):
    Ledger(str(path)).save([running_sum("a", 1)])
    if fault == "later":
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        path.write_bytes(b"something else" * 100)
    ledger, before = Ledger(str(path)), path.read_bytes()
    assert words in ledger.save([running_sum("a", 2)])
    with pytest.raises(WarmpodError, match=words):
        ledger.by_day(ALL_DAYS, None)
    assert path.read_bytes() == before
