import signal
import sys

from tests.support.client import wait_for
from tests.support.real import Command

# As in the demo, one folder is inside the other's block. Each child leaves the session, and loses its parent.
PROGRAM = """
import subprocess, time
from cluster.launch.janitor import folder_with_janitor

with folder_with_janitor("outer-", "."):
    subprocess.run(["setsid", "--fork", "sleep", "600"])
    with folder_with_janitor("inner-", ".") as folder:
        subprocess.run(["setsid", "--fork", "sleep", "600"])
        (folder / "file").touch()
        time.sleep(600)
"""


def test_a_killed_command_leaves_no_process_and_no_folder(tmp_path):
    command = Command(tmp_path, "-c", PROGRAM, program=sys.executable)
    try:
        wait_for(lambda: list(tmp_path.glob("inner-*/file")))
        assert len(command.processes()) == 5
        command.process.kill()
        wait_for(lambda: not command.processes())
    finally:
        command.finish(signal.SIGKILL if command.process.poll() is None else None)
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []
