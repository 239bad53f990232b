"""A store's location: a folder's path, or the URLs of one or more Redis servers with commas between them."""

import re
from urllib.parse import parse_qs, urlsplit

REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
# A password or a folder's name may hold a comma too.
_BETWEEN_URLS = re.compile(r"\s*,\s*(?=\w+://|\$\{)")


def store_urls(location: str | None) -> list[str]:
    """Each is a URL or a `${NAME}` that stands for one. A folder has none."""
    return _BETWEEN_URLS.split(location) if location and re.match(r"(?!file:)\w+://|\$\{", location) else []


def server_name(url: str) -> str:
    """It has no password, so it can be shown, and keys stay where they are when the password changes."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        address = parts.path
        database = ""
    else:
        address = parts.netloc.rpartition("@")[2].lower()
        database = parts.path.strip("/")
        address += "" if re.search(r":[^\]]+$", address) else ":6379"
    database = parse_qs(parts.query).get("db", [database])[0]
    return address if database in ("", "0") else f"{address}/{database}"


def check_servers(urls: list[str]) -> None:
    """Raises `ValueError`, with a message that shows no password."""
    names = [server_name(url) for url in urls if url.startswith(REDIS_SCHEMES)]
    if any("," in name and not name.startswith("/") for name in names):
        raise ValueError("tier: give each server as a whole URL, as in redis://a:6379,redis://b:6379")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"tier: the server {name} is given twice")
