import asyncio
import os
import shutil

import pytest

from cluster.cli.logs import print_log
from cluster.cli.remote import Remote
from cluster.pod.supervisor import log_files
from cluster.pod.supervisor.log_files import LogWriter, read_log
from tests.service.router.conftest import fleet  # noqa: F401
from tests.support.disks import small_disk
from tests.support.fake import settled

FILE_BYTES = 1000
FOLDER_BYTES = FILE_BYTES * log_files.FILES_PER_FOLDER
LINES = [b"%099d\n" % number for number in range(100)]


@pytest.fixture
def small_bounds(monkeypatch):
    monkeypatch.setattr(log_files, "MAX_FOLDER_BYTES", FOLDER_BYTES)


def write(path, lines, aliases=()):
    writer = LogWriter(path, aliases)
    for line in lines:
        writer.append(line)
    return writer


@pytest.mark.parametrize("name", ["a.log", "a-rank.log"])
def test_a_reader_that_keeps_up_gets_every_byte_once_across_rotations(tmp_path, small_bounds, name):
    writer, seen = LogWriter(tmp_path / "a.log", ["a-rank.log"]), b""
    for number, line in enumerate(LINES, 1):
        writer.append(line)
        while number % 4 == 0 and (part := read_log(str(tmp_path / name), len(seen))).data:
            assert part.offset == len(seen)
            seen += part.data
    assert seen == b"".join(LINES)
    assert sorted(os.listdir(tmp_path)) == ["a-rank.log", "a.log", "a.log.1"]
    assert all(file.stat().st_size <= FILE_BYTES + 100 for file in tmp_path.iterdir())


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_log_goes_on_after_an_operator_has_removed_it(tmp_path, remove):
    writer = write(tmp_path / "a.log", LINES[:2])
    remove(writer.path)
    writer.append(b"more\n")
    assert read_log(str(writer.path), 0) == (200, b"more\n")


def test_the_oldest_logs_leave_a_full_folder_and_nobody_elses_files_do(tmp_path, small_bounds):
    write(tmp_path / "pod-0.log", LINES[:5], ["pod-0-rank.log"])
    shutil.copy(tmp_path / "pod-0.log", tmp_path / "kept.log")
    (tmp_path / "app-202601.log").write_bytes(bytes(2 * FOLDER_BYTES))
    (tmp_path / "link.log").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.log")
    for number in range(1, 40):
        write(tmp_path / f"pod-{number}.log", LINES[:19])
    ours = {file.name: file.lstat().st_size for file in tmp_path.glob("pod-*")}
    assert FOLDER_BYTES / 2 < sum(ours.values()) <= FOLDER_BYTES + 100
    assert "pod-39.log" in ours and not ours.keys() & {"pod-0.log", "pod-0-rank.log", "pod-1.log.1"}
    assert set(os.listdir(tmp_path)) - ours.keys() == {"kept.log", "app-202601.log", "link.log", "pipe.log"}


def test_pods_that_fail_again_and_again_leave_a_bounded_number_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_FILES", 5)
    for number in range(9):
        write(tmp_path / f"pod-{number}.log", LINES[:1])
    assert len(os.listdir(tmp_path)) == 5


def test_logs_do_not_fill_a_small_disk():
    with small_disk() as folder:
        for number in range(60):
            write(folder / f"pod-{number}.log", [bytes(4000)] * 10)
        assert shutil.disk_usage(folder).free > 300_000


async def test_the_command_prints_what_is_left_of_a_rotated_log_once(fleet, tmp_path, small_bounds, capfdbinary):  # noqa: F811
    await fleet.add_pod("a")
    http = await fleet.add_router(log_dir=str(tmp_path))
    await settled(http)
    write(tmp_path / "a.log", LINES)
    capfdbinary.readouterr()
    await asyncio.to_thread(print_log, Remote(str(http.base_url), None), "a", follow=False)
    printed = capfdbinary.readouterr()
    assert printed.out == b"".join(LINES[80:]) and b"8,000 older bytes" in printed.err
