"""What `ray up` sends to the nodes: the operator's own copy of warmpod, its pins, local files, and the secrets."""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
import time
from importlib import metadata
from pathlib import Path

from distlib.wheel import Wheel

from cluster.config import credentials
from cluster.config.flags import flag_names, map_files
from cluster.config.settings import Config, Group
from cluster.errors import WarmpodError
from cluster.launch.manifests.common import needed_secrets, ray_version

LAUNCH = Path(__file__).parents[1]
PACKAGES = ("actors", "cluster")
CLUSTER_EXTRA = re.compile(r"extra == .cluster.")
HEAD_ONLY = ".warmpod-head-only"
PINS = ("cpu.txt", "cpu-vllm-*.txt", "gpu.txt", "uv.txt")  # setup.sh chooses among them on each node


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def write_node_files(folder: Path) -> str:
    """Returns a digest of its contents."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    pins = [file for pattern in PINS for file in (LAUNCH / "requirements").glob(pattern)]
    for file in (LAUNCH / "setup.sh", *pins):
        shutil.copy(file, folder)
    needs = [
        need for need in metadata.requires("warmpod") or () if "extra ==" not in need or CLUSTER_EXTRA.search(need)
    ]
    needs = [need.partition(";")[0].strip() for need in needs]
    (folder / "base.txt").write_text("\n".join([*needs, f"ray=={ray_version()}", ""]))
    write_wheel(folder)
    return digest([file.read_bytes() for file in sorted(folder.iterdir())])


class _RepeatableWheel(Wheel):  # type: ignore[misc]
    """The same code gives the same bytes, so a second `ray up` finds nothing to restart."""

    def build_zip(self, pathname: str, archive_paths: list[tuple[str, str]]) -> None:
        stamp = time.mktime((2000, 1, 1, 0, 0, 0, 0, 0, -1))  # a zip file holds local times
        for _, file in archive_paths:
            os.chmod(file, 0o644)
            os.utime(file, (stamp, stamp))
        super().build_zip(pathname, archive_paths)


def write_wheel(folder: Path) -> None:
    """From the installed copy, which need not come with a checkout."""
    installed = metadata.distribution("warmpod")
    with tempfile.TemporaryDirectory() as staging:
        for package in PACKAGES:
            shutil.copytree(LAUNCH.parents[1] / package, Path(staging, package))
        info = Path(staging, f"warmpod-{installed.version}.dist-info")
        (info / "licenses").mkdir(parents=True)
        for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
            (info / name).write_text(installed.read_text(name) or "", encoding="utf-8")
        wheel = _RepeatableWheel(str(folder / f"warmpod-{installed.version}-py3-none-any.whl"))
        wheel.build({"purelib": staging}, tags={"pyver": ["py3"]})


def write_secrets(folder: Path, config: Config, given: dict[str, str]) -> str:
    """What is neither given nor there from an earlier run is made anew. Returns a digest of them all."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    made = (credentials.CLUSTER_SECRET, credentials.API_KEY, credentials.ADMIN_KEY, credentials.VIEW_KEY)
    needed = needed_secrets(config) + ([] if config.allow_no_key else [credentials.VIEW_KEY])
    for name in dict.fromkeys([*needed, *given, credentials.HF_TOKEN]):
        file = folder / name
        value = given.get(name) or credentials.find(name)
        if not (value or file.exists()) and name in needed:
            value = secrets.token_hex(24) if name in made else credentials.require(name)
        if value:
            file.touch(mode=0o600)
            file.write_text(value)
    # The cluster's secret is among them, so the digest is of no help in guessing a weak key.
    return digest([file.read_bytes() for file in sorted(folder.iterdir()) if file.name != HEAD_ONLY])


def write_head_only(file: Path, secrets_folder: Path, for_workers: list[str]) -> None:
    """Lists the secrets that the head must not pass on, as patterns for rsync.

    Ray's head sends its workers every mount. But rsync skips what a file in the sender's folder lists, and this one is
    mounted into the nodes' folder of secrets.
    """
    if not Path("~/ray_bootstrap_config.yaml").expanduser().exists():  # an operator on a worker must send all of them
        (secrets_folder / HEAD_ONLY).unlink(missing_ok=True)
    names = {"WARMPOD_*_KEY", "WARMPOD_TENANT_KEY_*", *(each.name for each in secrets_folder.iterdir())}
    file.write_text("".join(f"{name}\n" for name in sorted(names.difference(for_workers))))


class Files:
    """The local folders and files that the settings name, and their places on the nodes."""

    def __init__(self, remote_folder: str) -> None:
        self.mounts: dict[str, str] = {}
        self._remote_folder = remote_folder

    def send(self, group: Group) -> Group:
        """Returns the group as the nodes will see it. Its revision changes when one of its files does."""
        stamps: list[object] = []

        def place(text: str) -> str:
            if not os.path.exists(os.path.expanduser(text)):
                return text
            path = Path(text).expanduser().resolve()
            remote = f"{self._remote_folder}/{digest(str(path))}"
            self.mounts[remote] = str(path)
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if file.is_symlink():
                    raise WarmpodError(f"{file} is a link, which `ray up` would send without its target: copy it")
                stamps.append((file.name, file.stat().st_size, file.stat().st_mtime_ns))
            return remote

        sent = {"model": place(group.model)}
        named = sent["model"] == group.model or "--served-model-name" in flag_names(group.flags)
        model_flags = [*map_files(group.model_flags, place), *([] if named else ["--served-model-name", group.model])]
        flags = {"model_flags": model_flags, "vllm_flags": map_files(group.vllm_flags, place)}
        return group.model_copy(update=sent | flags | {"revision": digest(group.revision, stamps)})
