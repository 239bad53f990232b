"""Secrets stay out of launch files. Each is an environment variable, or a file of that name in a folder."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from cluster.errors import WarmpodError

FOLDER_VARIABLE = "WARMPOD_SECRETS_DIR"
CLUSTER_SECRET = "WARMPOD_SECRET"
API_KEY = "WARMPOD_API_KEY"
ADMIN_KEY = "WARMPOD_ADMIN_KEY"
HF_TOKEN = "HF_TOKEN"
VIEW_KEY = "WARMPOD_VIEW_KEY"
REDIS_URL = "WARMPOD_REDIS_URL"
TENANTS = "WARMPOD_TENANTS"  # in a fleet, it takes the place of the launch file's `tenants`
REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")


def file_of(name: str) -> Path | None:
    folder = os.environ.get(FOLDER_VARIABLE)
    return file if folder and (file := Path(folder, name)).exists() else None


def find(name: str) -> str | None:
    if file := file_of(name):
        return file.read_text().strip() or None
    return os.environ.get(name) or None


def require(name: str) -> str:
    if value := find(name):
        return value
    raise WarmpodError(f"{name} is not set. It must be in the environment of every Ray node.")


def expand_whole(text: str) -> str:
    return require(whole[1]) if (whole := REFERENCE.fullmatch(text)) else text


def expand(url: str) -> str:
    """Fills in each `${NAME}`: the whole URL, or a password in it."""
    if REFERENCE.fullmatch(url):
        return expand_whole(url)
    return REFERENCE.sub(lambda reference: quote(require(reference[1]), safe=""), url)
