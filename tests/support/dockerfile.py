"""Reads the Dockerfiles, and follows their install steps with no container engine."""

import os
import re
import subprocess
import sys

from packaging.version import Version

from tests.support.real import ROOT

IMAGES = ROOT / "deploy/images"
PREFIX = "/opt/warmpod"
ASCEND = ["910b", "310p"]


def instructions(image):
    """As pairs of a word, such as RUN, and the rest."""
    text = re.sub(r"(?m)^#.*\n", "", (IMAGES / f"{image}.Dockerfile").read_text()).replace("\\\n", " ")
    return [tuple(line.split(" ", 1)) for line in text.splitlines() if line]


def values(image, word):
    return [rest for each, rest in instructions(image) if each == word]


def build_arguments(image):
    return dict(each.split("=", 1) for each in values(image, "ARG"))


def base_of(image):
    [base] = values(image, "FROM")
    return build_arguments(image)["BASE"] if base == "$BASE" else base


def plugin_of(image):
    return Version(re.search(r":v([^-]+)", base_of(image))[1])


def pip_steps(image, folder, packages, **given):
    """Runs the steps that lead to `pip install`, on a base that has `packages`. Returns the arguments of each call."""
    prefix, programs, calls = folder / "warmpod", folder / "bin", folder / "calls"
    for each in (prefix, programs):
        each.mkdir()
    for name, script in {"pip": f'echo "${{@:2}}" >>{calls}', "python3": f'exec {sys.executable} -S "$@"'}.items():
        (programs / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (programs / name).chmod(0o755)
    environment = {"PATH": f"{programs}:{os.defpath}", "PYTHONPATH": str(packages)} | build_arguments(image) | given
    for word, rest in instructions(image):
        step = rest.replace(PREFIX, str(prefix))
        if word == "COPY" and PREFIX in rest:
            source, target = step.split()
            os.symlink(ROOT / source, target)
        elif word == "RUN" and re.search("pip install|constraints", rest):
            subprocess.run(["bash", "-ec", step], env=environment, cwd=folder, check=True)
    return [call.split() for call in calls.read_text().splitlines()]
