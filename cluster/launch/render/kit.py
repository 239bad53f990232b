"""What `ray up` sends to the nodes: the operator's own copy of warmpod, its pins, local files, and the secrets."""

import base64
import hashlib
import os
import secrets
import shutil
import zipfile
from importlib import metadata
from pathlib import Path

from cluster import credentials
from cluster.config import Config, Group
from cluster.errors import WarmpodError
from cluster.flags import flag_names, map_files
from cluster.launch.render.common import needed_secrets, ray_version

LAUNCH = Path(__file__).parents[1]
PACKAGES = ("actors", "cluster")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def write_kit(folder: Path) -> str:
    """Returns a digest of its contents."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in (LAUNCH / "setup.sh", *(LAUNCH / "requirements" / f"{name}.txt" for name in ("cpu", "gpu", "uv"))):
        shutil.copy(file, folder)
    needs = [need for need in metadata.requires("warmpod") or () if "extra ==" not in need]
    (folder / "base.txt").write_text("\n".join([*needs, f"ray=={ray_version()}", ""]))
    write_wheel(folder)
    return digest([file.read_bytes() for file in sorted(folder.iterdir())])


def write_wheel(folder: Path) -> None:
    """From the installed copy, which need not come with a checkout. The same code gives the same bytes."""
    installed, root = metadata.distribution("warmpod"), LAUNCH.parents[1]
    sources = [file for package in PACKAGES for file in (root / package).rglob("*") if file.is_file()]
    sources += (LAUNCH / "requirements").glob("*.txt")  # in a checkout, behind a link
    files = {str(file.relative_to(root)): file.read_bytes() for file in sorted(sources) if file.suffix != ".pyc"}
    info = f"warmpod-{installed.version}.dist-info"
    for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    sums = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=") for name, data in files.items()}
    record = [f"{name},sha256={sums[name].decode()},{len(data)}" for name, data in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    with zipfile.ZipFile(folder / f"warmpod-{installed.version}-py3-none-any.whl", "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def write_secrets(folder: Path, config: Config, given: dict[str, str]) -> str:
    """What is neither given nor there from an earlier run is made anew. Returns a digest of them all."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    made = (credentials.CLUSTER_SECRET, credentials.API_KEY, credentials.ADMIN_KEY)
    needed = needed_secrets(config)
    for name in dict.fromkeys([*needed, *given, credentials.HF_TOKEN]):
        file, value = folder / name, given.get(name) or credentials.find(name)
        if not (value or file.exists()) and name in needed:
            value = secrets.token_hex(24) if name in made else credentials.require(name)
        if value:
            file.touch(mode=0o600)
            file.write_text(value)
    # The cluster's secret is among them, so the digest is of no help in guessing a weak key.
    return digest([file.read_bytes() for file in sorted(folder.iterdir())])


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
