"""Packs a check of real pods for a GPU machine that has PyTorch and Triton, and no network, vLLM or Ray."""

import argparse
import subprocess
import sys
from pathlib import Path

from cluster.errors import WarmpodError
from scripts.gpu_check.pack import pack

parser = argparse.ArgumentParser("python -m scripts.gpu_check", description=__doc__)
parser.add_argument("--pack", type=Path, required=True, metavar="FILE", help="the archive to write, a .tar.xz")
try:
    pack(parser.parse_args().pack)
except (WarmpodError, OSError, subprocess.CalledProcessError) as error:
    sys.exit(str(error))
