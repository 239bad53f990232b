"""Reads files of pins, and writes the metadata of packages that are not there."""

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.real import ROOT

PINS = ROOT / "deploy/requirements"
PYTHON = "3.12"  # of every image


def versions(text, python=PYTHON, processor="x86_64"):
    """The pins in a requirements file that apply to one platform."""
    platform = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": processor}
    pins = [Requirement(line.rstrip("\\ ")) for line in text.splitlines() if line[:1].isalnum()]
    applied = [pin for pin in pins if not pin.marker or pin.marker.evaluate(platform)]
    return {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in applied}


def write_lines(file, lines):
    file.write_text("".join(f"{line}\n" for line in lines))
    return file


def write_package(site, name, version, needs=()):
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir(parents=True)
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    write_lines(folder / "METADATA", [*fields, *(f"Requires-Dist: {need}" for need in needs)])
