"""A spawned process runs in the spare that was forked earlier."""

import subprocess
import sys

PROGRAM = """
import multiprocessing, os, sys
from cluster.compat.spare_interpreter import fork_spare

def work(pipe):
    import colorsys
    pipe.send((getattr(colorsys, "mark", None), os.environ.get("LATER"), os.environ.get("EARLIER")))
    sys.exit(7)

if __name__ == "__main__":
    import colorsys
    colorsys.mark, os.environ["EARLIER"] = "forked", "set"
    fork_spare(not_for_spare=[])
    del os.environ["EARLIER"]
    os.environ |= {"LATER": "set", "LD_PRELOAD": sys.argv[1]}
    context = multiprocessing.get_context("spawn")
    for _ in range(2):
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(theirs,))
        process.start()
        said = ours.recv()
        process.join()
        print(*said, process.exitcode)
"""


def run(folder, preload):
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, folder / "program.py", preload]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()


def test_the_first_spawn_has_the_imports_of_the_fork_and_the_variables_and_files_of_its_own_time(tmp_path):
    assert run(tmp_path, "") == ["forked set None 7", "None set None 7"]


def test_a_spawn_that_is_to_get_another_allocator_is_a_new_program(tmp_path):
    assert run(tmp_path, "/missing/libtcmalloc.so") == ["None set None 7"] * 2
